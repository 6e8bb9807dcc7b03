"""What batches and conversions run on: a loaded model, a Ray cluster, or a model loaded when it is needed."""

import os
from collections.abc import Callable, Mapping
from typing import TypeVar

from foveal.api.cluster import Cluster
from foveal.api.loading import prepared
from foveal.api.model import Model, frontend_of
from foveal.api.settings import LoadSettings
from foveal.errors import RequestError
from foveal.frontend.validation import checked
from foveal.manifest import Manifest, read_manifest

Result = TypeVar("Result")
Runner = Model | Cluster | None  # with None, this process loads the model


def loading_of(
    model: Model | str | os.PathLike[str], options: Mapping[str, object], **defaults: object
) -> LoadSettings:
    """A loaded model has its settings already, so it takes no `options`."""
    if not isinstance(model, Model):
        return checked(LoadSettings, {**defaults, **options, "model": model})
    if options:
        raise RequestError(
            f"Wrong option: {min(options)} is for loading, but the model is already loaded. Give it to "
            "foveal.load."
        )
    return model._settings


def call_with_manifest(
    runner: Runner, loading: LoadSettings, work: Callable[[Manifest, LoadSettings], Result]
) -> Result:
    """A checkpoint is compiled if it has not been yet, but no model is loaded."""
    if isinstance(runner, Model):
        return work(frontend_of(runner).manifest, loading)

    def from_folder(loading: LoadSettings) -> Result:
        return work(read_manifest(prepared(loading)), loading)

    return runner.call(from_folder) if runner else from_folder(loading)
