"""Reads the checkpoint's settings. An absent value takes the default of its class in transformers."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from pydantic import PositiveFloat, model_validator

from foveal.architecture import DecoderConfig, DecoderNames, Multipliers, Naming
from foveal.errors import ModelError
from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.families.family import Blueprint, ReferenceForm, Vision
from foveal.families.hyperclovax.inputs import MimeInputs
from foveal.families.qwen_tower.config import WindowedTowerSettings, input_fields
from foveal.families.text_settings import LlamaSettings, Section
from foveal.prompt.template import ChatTemplate

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.graph.builder import Graph

MODEL_TYPE = "hyperclovax_vision_v2"
_FIRST_ARCHITECTURE = "HCXVisionV2ForCausalLM"  # published with the generic model_type "vlm"
_LLAMA = "LlamaForCausalLM"
_NAMES = DecoderNames(body="model.language_model", head="lm_head")
_NAMING = Naming(
    {
        "model.mm_projector.": "model.projector.",
        "model.vision_projector.": "model.projector.",
        "model.language_model.model.": "model.language_model.",
        "model.language_model.lm_head.": "lm_head.",
    },
    skipped=("discrete_vision_model",),  # the image tokenizer of the Omni model
)


class DecoderSettings(LlamaSettings):
    """As in vLLM, a `llama` decoder ignores the multipliers and `use_post_norm`, and reads `logit_scale`."""

    model_type: Literal["hyperclovax", "llama"] = "hyperclovax"  # type: ignore[assignment]
    architectures: list[str] | str | None = None
    logit_scale: PositiveFloat = 1.0
    is_causal: Literal[True] = True
    layer_types: list[Literal["full_attention"]] | None = None
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat | None = None
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0
    # The authors' default is off and transformers' is on, so None follows the stored tensors.
    use_post_norm: bool | None = None

    @model_validator(mode="after")
    def _unambiguous(self) -> "DecoderSettings":
        """vLLM chooses the decoder by `architectures`, and transformers by `model_type`."""
        if self.model_type == "llama" and self.architectures and _LLAMA not in self.architectures:
            raise ValueError(
                f"model_type is llama, so architectures must name {_LLAMA}, and not {self.architectures}"
            )
        return self

    def decoder(self) -> DecoderConfig:
        # The published configs tie the head at one level and not at another, so the tensors decide.
        plain = replace(super().decoder(), tied_head=None)
        if self.model_type == "llama":
            return replace(plain, multipliers=Multipliers(logits=self.logit_scale))
        multipliers = Multipliers(
            embedding=self.embedding_multiplier,
            attention=self.attention_multiplier,
            residual=self.residual_multiplier,
            logits=self.logits_scaling,
        )
        return replace(plain, multipliers=multipliers, post_norms=self.use_post_norm)


class Settings(CheckpointSettings):
    text_config: Section[DecoderSettings]
    vision_config: Section[WindowedTowerSettings]
    tie_word_embeddings: bool = True


def read(checkpoint: "Checkpoint") -> Blueprint:
    config = checkpoint.json("config.json")
    if config["model_type"] != MODEL_TYPE and _FIRST_ARCHITECTURE not in str(config.get("architectures")):
        raise ModelError(
            f"{checkpoint.name} has model_type 'vlm' and architectures {config.get('architectures')}, "
            "an architecture that Foveal does not know. For that model_type it supports "
            f"{_FIRST_ARCHITECTURE}."
        )
    settings = checkpoint.parse(Settings, config, "config.json")
    decoder = settings.text_config.decoder()
    if not settings.tie_word_embeddings and not settings.text_config.tie_word_embeddings:
        decoder = replace(decoder, tied_head=False)

    def build(g: "Graph") -> None:
        from foveal.families.hyperclovax.model import vision  # needed only to compile

        vision(g, settings)

    inputs = MimeInputs(
        **input_fields(checkpoint, settings.vision_config), by_url=_takes_only_urls(checkpoint)
    )
    vision = Vision(inputs, settings.vision_config.blocks(), build, joined=inputs.merge**2)
    return Blueprint(decoder, _NAMES, vision, _NAMING, _reference(config, settings.text_config, inputs))


def _takes_only_urls(checkpoint: "Checkpoint") -> bool:
    """The first published template silently drops a part of type image."""
    from foveal.checkpoint.text import read_chat_template, read_special_tokens  # needed only to compile

    template = ChatTemplate(read_chat_template(checkpoint) or "", read_special_tokens(checkpoint))
    text = template.render([{"role": "user", "content": [{"type": "image"}]}])
    return MimeInputs.placeholders["image"] not in text


def _reference(config: dict[str, Any], decoder: DecoderSettings, inputs: MimeInputs) -> ReferenceForm:
    text = config.get("text_config") or {}
    if decoder.model_type == "llama":  # transformers multiplies the logits of any decoder by this setting
        text = text | {"logits_scaling": decoder.logit_scale}
    elif config["model_type"] != MODEL_TYPE:
        text = {"use_post_norm": False} | text
    config = config | {"model_type": MODEL_TYPE, "text_config": text}
    return ReferenceForm(
        config=config, renames={r"^model\.mm_projector": "model.projector"}, own_parts=inputs.by_url
    )
