"""Mistral Small 3.1 and later, and Ministral 3: Pixtral's tower, with a marker after each row of a picture.

An absent setting takes the default of its class in transformers.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator

from foveal.architecture import DecoderConfig, Naming, QueryGrowth
from foveal.families.family import Blueprint, Family
from foveal.families.pixtral_tower.config import NAMES, Settings
from foveal.families.pixtral_tower.inputs import RowInputs
from foveal.families.text_settings import TextSettings
from foveal.manifest import Count

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint

_NAMING = Naming(
    {
        "vision_tower.": "model.vision_tower.",
        "multi_modal_projector.": "model.multi_modal_projector.",
        "language_model.model.": f"{NAMES.body}.",
        "language_model.lm_head.": f"{NAMES.head}.",
    }
)
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class MistralSettings(TextSettings):
    default_theta = 10_000.0

    model_type: Literal["mistral", "ministral3"] = "mistral"
    vocab_size: PositiveInt = 32_000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 14_336
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    sliding_window: PositiveInt | None = 4096
    is_causal: Literal[True] = True

    @model_validator(mode="after")
    def _attends_to_everything(self) -> "MistralSettings":
        if self.sliding_window and self.sliding_window < self.max_position_embeddings:
            raise ValueError(f"sliding_window is {self.sliding_window}, but it must be null in this family")
        return self

    def decoder(self) -> DecoderConfig:
        return self._decoder(qkv_bias=False, output_bias=False, mlp_bias=False)


class MinistralSettings(MistralSettings):
    """Its queries grow with their position, so that attention stays sharp in a long context."""

    vocab_size: PositiveInt = 131_072
    num_hidden_layers: Count = 34
    head_dim: Count | None = 128
    max_position_embeddings: PositiveInt = 262_144
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None

    def decoder(self) -> DecoderConfig:
        plain, stated = super().decoder(), self.rope_parameters
        if not stated.llama_4_scaling_beta:
            return plain
        growth = QueryGrowth(rate=stated.llama_4_scaling_beta, period=stated.original_max_position_embeddings)
        return replace(plain, rope=replace(plain.rope, growth=growth))


class Mistral3Settings(Settings):
    tower_name = "model.vision_tower"
    projector_name = "model.multi_modal_projector"
    absent_sections: ClassVar[dict[str, dict[str, Any]]] = {
        "vision_config": {"patch_size": 14},
        "text_config": {
            "vocab_size": 131_072,
            "hidden_size": 5120,
            "intermediate_size": 32_768,
            "num_hidden_layers": 40,
            "head_dim": 128,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e9,
            "sliding_window": None,
        },
    }

    text_config: MistralSettings

    @field_validator("text_config", mode="before")
    @classmethod
    def _of_its_type(cls, text: Any) -> Any:
        if not isinstance(text, dict) or text.get("model_type") != "ministral3":
            return text
        rope = text.get("rope_parameters") or _MINISTRAL_ROPE
        return MinistralSettings.model_validate(text | {"rope_parameters": rope})


def read(checkpoint: "Checkpoint") -> Blueprint:
    settings = checkpoint.settings(Mistral3Settings)
    processor, images = settings.processors(checkpoint)
    vision = settings.vision(
        images,
        step=settings.token_side,
        image_token=processor.image_token or "[IMG]",
        row_ends=(processor.image_break_token or "[IMG_BREAK]", processor.image_end_token or "[IMG_END]"),
    )
    return Blueprint(settings.decoder(), NAMES, vision, _NAMING)


FAMILY = Family("mistral3", ("mistral3",), read, RowInputs, genai_text_type="mistral")
