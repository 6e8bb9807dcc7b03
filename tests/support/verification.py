"""`foveal verify` as a function that returns the report."""

from foveal.api.settings import LoadSettings
from foveal.verify import report


def verify(model, reference=None, precision=None):
    loading = LoadSettings(model=str(model), precision=precision, offline=True)
    return report.verify(loading, reference and str(reference))
