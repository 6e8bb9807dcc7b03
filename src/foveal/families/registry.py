"""The known families."""

from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from foveal.errors import ModelError, explain
from foveal.families import retrievers
from foveal.families.family import CHAT_PAGE_FORM, Family, PageForm
from foveal.manifest import MANIFEST, Manifest
from foveal.progress import log
from foveal.prompt.inputs import Inputs
from foveal.prompt.tokenizer import Tokenizer

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint

# Each family's name, and where it is defined. Loading a folder imports only its own family.
_DEFINITIONS = {
    "gemma3": ("gemma3", "FAMILY"),
    "gemma3_text": ("gemma_text", "GEMMA3_TEXT"),
    "gemma4": ("gemma4", "FAMILY"),
    "gemma4_text": ("gemma_text", "GEMMA4_TEXT"),
    "glm_ocr": ("glm_ocr", "FAMILY"),
    "hyperclovax_vision_v2": ("hyperclovax", "FAMILY"),
    "idefics3": ("idefics3", "FAMILY"),
    "lighton_ocr": ("lighton_ocr", "FAMILY"),  # before mistral3, whose model_type it is published with
    "llama": ("llama", "FAMILY"),
    "mistral3": ("mistral3", "FAMILY"),
    "qwen2": ("qwen2", "FAMILY"),
    "qwen2_vl": ("qwen2_vl", "FAMILY"),
    "qwen2_5_vl": ("qwen2_5_vl", "FAMILY"),
    "qwen3": ("qwen3", "FAMILY"),
    "qwen3_vl": ("qwen3_vl", "FAMILY"),
    "qwen3_5": ("qwen3_5", "FAMILY"),
    "qwen3_5_text": ("qwen3_5", "TEXT_FAMILY"),
    "qwen_vl": ("qwen_vl", "FAMILY"),
    "videochat_flash": ("videochat_flash", "FAMILY"),
}


def _family(name: str) -> Family:
    module, attribute = _DEFINITIONS[name]
    family: Family = getattr(import_module(f"foveal.families.{module}"), attribute)
    assert family.name == name, "a folder finds its family by this name"
    return family


def _families() -> Iterator[Family]:
    return map(_family, _DEFINITIONS)


def family_of(checkpoint: "Checkpoint") -> Family:
    """The family that reads a checkpoint. For a retriever, it is the family of its backbone."""
    config = checkpoint.json("config.json")
    if config.get("model_type") == retrievers.WRAPPER:
        return _wrapped_family(checkpoint, config.get(retrievers.BACKBONE_CONFIG))
    for family in _families():
        is_named = any(each in str(config.get("architectures")) for each in family.architectures)
        if is_named or config.get("model_type") in family.model_types:
            return retrievers.with_retrievers(family)
    known = sorted([retrievers.WRAPPER, *(name for each in _families() for name in each.model_types)])
    owner = f"{checkpoint.base.name}, the base of {checkpoint.name}," if checkpoint.base else checkpoint.name
    raise ModelError(
        f"{owner} has model_type {config.get('model_type')!r}, an architecture that Foveal "
        f"does not know. The table of families in docs/models.md lists the models that it runs. "
        f"Their types are: {', '.join(known)}."
    )


def _wrapped_family(checkpoint: "Checkpoint", backbone: object) -> Family:
    kind = backbone.get("model_type", "qwen2_vl") if isinstance(backbone, dict) else None
    for family in _families():
        if kind in family.model_types and family.retriever and family.retriever.in_transformers:
            return replace(family, read=retrievers.wrapped(family, family.retriever))
    raise ModelError(
        f"Cannot compile {checkpoint.name}: in config.json, {retrievers.BACKBONE_CONFIG} has model_type "
        f"{kind!r}. Foveal runs ColQwen2 and ColQwen2.5."
    )


def page_form_of(manifest: Manifest, tokenizer: Tokenizer) -> PageForm:
    own = _family(manifest.family).page_form
    return (own(tokenizer) if own else None) or CHAT_PAGE_FORM


def inputs_of(folder: Path, manifest: Manifest) -> Inputs | None:
    if manifest.family not in _DEFINITIONS:
        raise ModelError(
            f"{folder} holds a {manifest.family} model, which this version of Foveal does not support. "
            "Upgrade Foveal."
        )
    family = _family(manifest.family)
    if manifest.edition < family.correct_from_edition.get(manifest.target, 0):
        log.warning(
            "%s was exported by an earlier Foveal, and processes images and videos wrongly on %s. Export "
            "it again.",
            folder,
            manifest.target,
        )
    try:
        return None if family.inputs is None else family.inputs.model_validate(manifest.inputs)
    except ValidationError as error:
        raise ModelError(f"{folder / MANIFEST} is damaged: {explain(error)}. Export it again.") from error
