"""`foveal verify` as a function that returns the report."""

from foveal.verify import report


def verify(model, reference=None, precision=None):
    choices = dict.fromkeys(["device", "threads", "revision", "token"]) | {"offline": True}
    return report.verify(
        choices | {"model": str(model), "hico": None, "precision": precision}, reference and str(reference)
    )
