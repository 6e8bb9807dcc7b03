"""A family's backbone with a projection in place of its vocabulary head, as ColPali's authors train them."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveInt

from foveal.architecture import Naming
from foveal.errors import ModelError
from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.families.family import Blueprint, Family, RetrieverForm
from foveal.manifest import RetrievalPrompts

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint

WRAPPER = "colqwen2"  # transformers' model_type, whichever backbone is inside
BACKBONE_CONFIG = "vlm_config"
_WRAPPED_PREFIX = "vlm."
_WRAPPED_PROJECTION = "embedding_proj_layer"
_QUERY_PADS = 10


class _WrapperSettings(CheckpointSettings):
    embedding_dim: PositiveInt = 128


class _Classes(CheckpointSettings):
    architectures: list[str] | None = None


class _EngineSettings(CheckpointSettings):
    dim: PositiveInt | None = None


class _Attention(CheckpointSettings):
    """How a retriever was trained to attend, in vLLM's word for it and in transformers'."""

    retrieval_attention_contract: Literal["causal", "bidirectional"] | None = None
    is_causal: bool | None = None
    text_config: "_Attention | None" = None


class _ProcessorSettings(CheckpointSettings):
    visual_prompt_prefix: str | None = None
    query_prefix: str | None = None


def is_projected(checkpoint: "Checkpoint", form: RetrieverForm) -> bool:
    """Whether the checkpoint is a retriever in colpali-engine's layout."""
    if any(each.startswith("Col") for each in checkpoint.settings(_Classes).architectures or ()):
        return True
    return f"{form.projection}.weight" in checkpoint.tensors_at_hand()


def check_causal(checkpoint: "Checkpoint", *, must_say: bool = False) -> None:
    """The wrong kind of attention raises no error, and only ranks worse. An adapter's base counts too."""
    configs = [each.settings(_Attention) for each in checkpoint.layers()]
    levels = [*configs, *(each.text_config for each in configs if each.text_config)]
    contracts = {each.retrieval_attention_contract for each in levels}
    if "bidirectional" in contracts or any(each.is_causal is False for each in levels):
        raise ModelError(
            f"{checkpoint.name} was trained with bidirectional attention, and Foveal runs retrievers only "
            "with causal attention. Choose another checkpoint."
        )
    if must_say and "causal" not in contracts:
        raise ModelError(
            f"{checkpoint.name} does not say whether it was trained with causal or bidirectional attention, "
            "and retrievers of its kind exist with both. If its authors used causal attention, add "
            '"retrieval_attention_contract": "causal" to config.json in a copy of it, or of its base.'
        )


def with_retrievers(family: Family) -> Family:
    """The family, extended to read colpali-engine's layout: the backbone with two more tensors."""
    if (form := family.retriever) is None:
        return family

    def read(checkpoint: "Checkpoint") -> Blueprint:
        blueprint = family.read(checkpoint)
        if not is_projected(checkpoint, form):
            return blueprint
        check_causal(checkpoint)
        own = _processor(checkpoint)
        prefix = form.query_prefix if own.query_prefix is None else own.query_prefix
        prompts = _prompts(form, own, prefix, form.pad * _QUERY_PADS + form.query_end)
        shape = checkpoint.tensors_at_hand().get(f"{form.projection}.weight")
        width = shape[0] if shape else checkpoint.settings(_EngineSettings).dim or form.width
        return _projected(checkpoint, blueprint, form.projection, width, prompts, blueprint.naming)

    return replace(family, read=read)


def wrapped(family: Family, form: RetrieverForm) -> Callable[["Checkpoint"], Blueprint]:
    """A `read` function for transformers' layout, which nests the backbone in a wrapper model."""

    def read(checkpoint: "Checkpoint") -> Blueprint:
        from foveal.checkpoint.text import read_special_tokens  # needed only to compile

        blueprint = family.read(replace(checkpoint, config_section=BACKBONE_CONFIG))
        settings = checkpoint.settings(_WrapperSettings)
        own, pad = _processor(checkpoint), read_special_tokens(checkpoint).get("pad_token", form.pad)
        prompts = _prompts(form, own, own.query_prefix or form.query_prefix, pad * _QUERY_PADS + "\n")
        inner = dict(blueprint.naming.prefixes) | {each: each for each in blueprint.naming.prefixes.values()}
        naming = Naming({_WRAPPED_PREFIX + theirs: ours for theirs, ours in inner.items()})
        return _projected(checkpoint, blueprint, _WRAPPED_PROJECTION, settings.embedding_dim, prompts, naming)

    return read


def _processor(checkpoint: "Checkpoint") -> _ProcessorSettings:
    return checkpoint.settings(_ProcessorSettings, "processor_config.json")


def _prompts(form: RetrieverForm, own: _ProcessorSettings, before: str, after: str) -> RetrievalPrompts:
    page = own.visual_prompt_prefix or form.page
    return RetrievalPrompts(page=page, before_query=before, after_query=after)


def _projected(
    checkpoint: "Checkpoint",
    blueprint: Blueprint,
    projection: str,
    width: int,
    prompts: RetrievalPrompts,
    naming: Naming,
) -> Blueprint:
    assert blueprint.vision is not None
    if prompts.page.count(slot := blueprint.vision.inputs.placeholder("image")) != 1:
        raise ModelError(
            f"Cannot compile {checkpoint.name}: in processor_config.json, visual_prompt_prefix must hold "
            f"{slot} once."
        )
    return replace(
        blueprint,
        names=replace(blueprint.names, head=projection),
        naming=replace(naming, skipped=(*naming.skipped, f"{blueprint.names.head}.")),
        vector_width=width,
        retrieval=prompts,
    )
