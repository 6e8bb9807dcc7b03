"""Checks from a model's settings that it can do a job, before weights are downloaded or extras asked for."""

from typing import NamedTuple

from foveal.api.loading import located
from foveal.api.model import Model, frontend_of
from foveal.api.settings import LoadSettings
from foveal.errors import ModelError
from foveal.families.registry import family_of
from foveal.manifest import is_folder, read_manifest
from foveal.options import DEFAULT_PAGE_MODEL
from foveal.paths import user_path


class _Abilities(NamedTuple):
    name: str
    sees: bool
    retrieves: bool


def check_reads_pages(model: Model | LoadSettings) -> None:
    name, sees, retrieves = _abilities(model)
    if retrieves or not sees:
        fault = (
            "is a retriever, and writes no text"
            if retrieves
            else "reads only text, so it cannot read a page image"
        )
        raise ModelError(f"{name} {fault}. Choose a vision-language model, such as {DEFAULT_PAGE_MODEL}.")


def check_retrieves(model: Model | LoadSettings) -> None:
    name, _, retrieves = _abilities(model)
    if not retrieves:
        raise ModelError(
            f"{name} writes answers, and gives no vectors to search with. Choose a retriever, such as "
            "vidore/colSmol-256M, or leave the model out to index the pages' text."
        )


def _abilities(model: Model | LoadSettings) -> _Abilities:
    if isinstance(model, Model):
        manifest = frontend_of(model).manifest
    elif is_folder(folder := user_path(model.model)):
        manifest = read_manifest(folder)
    else:
        checkpoint = located(model)
        blueprint = family_of(checkpoint).read(checkpoint)
        return _Abilities(checkpoint.name, blueprint.vision is not None, blueprint.retrieval is not None)
    return _Abilities(manifest.source, manifest.sees, manifest.retrieval is not None)
