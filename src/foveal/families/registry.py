"""The known families."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from foveal.errors import ModelError, explain
from foveal.families import (
    hyperclovax,
    idefics3,
    llama,
    qwen2,
    qwen2_5_vl,
    qwen2_vl,
    qwen3_5,
    qwen3_vl,
    qwen_vl,
    retrievers,
    videochat_flash,
)
from foveal.families.family import Family
from foveal.manifest import MANIFEST, Manifest
from foveal.progress import log
from foveal.prompt.inputs import Inputs

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        hyperclovax.FAMILY,
        idefics3.FAMILY,
        llama.FAMILY,
        qwen2.FAMILY,
        qwen2_vl.FAMILY,
        qwen2_5_vl.FAMILY,
        qwen3_vl.FAMILY,
        qwen3_5.FAMILY,
        qwen3_5.TEXT_FAMILY,
        qwen_vl.FAMILY,
        videochat_flash.FAMILY,
    )
}


def family_of(checkpoint: "Checkpoint") -> Family:
    """The family that reads a checkpoint. For a retriever, it is the family of its backbone."""
    config = checkpoint.json("config.json")
    if config.get("model_type") == retrievers.WRAPPER:
        return _wrapped_family(checkpoint, config.get(retrievers.BACKBONE_CONFIG))
    for family in FAMILIES.values():
        if config.get("model_type") in family.model_types:
            return retrievers.with_retrievers(family)
    known = sorted([retrievers.WRAPPER, *(name for each in FAMILIES.values() for name in each.model_types)])
    owner = f"{checkpoint.base.name}, the base of {checkpoint.name}," if checkpoint.base else checkpoint.name
    raise ModelError(
        f"{owner} has model_type {config.get('model_type')!r}, an architecture that Foveal "
        f"does not know. The known ones are: {', '.join(known)}."
    )


def _wrapped_family(checkpoint: "Checkpoint", backbone: object) -> Family:
    kind = backbone.get("model_type", "qwen2_vl") if isinstance(backbone, dict) else None
    for family in FAMILIES.values():
        if kind in family.model_types and family.retriever and family.retriever.in_transformers:
            return replace(family, read=retrievers.wrapped(family, family.retriever))
    raise ModelError(
        f"Cannot compile {checkpoint.name}: in config.json, {retrievers.BACKBONE_CONFIG} has model_type "
        f"{kind!r}. Foveal runs ColQwen2 and ColQwen2.5."
    )


def inputs_of(folder: Path, manifest: Manifest) -> Inputs | None:
    family = FAMILIES.get(manifest.family)
    if family is None:
        raise ModelError(
            f"{folder} holds a {manifest.family} model, which this Foveal lacks. Upgrade Foveal."
        )
    if manifest.edition < family.correct_from_edition.get(manifest.target, 0):
        log.warning(
            "%s comes from an earlier Foveal, and sees media wrongly on %s. Export it again.",
            folder,
            manifest.target,
        )
    try:
        return None if family.inputs is None else family.inputs.model_validate(manifest.inputs)
    except ValidationError as error:
        raise ModelError(f"{folder / MANIFEST} is damaged: {explain(error)}. Export it again.") from error
