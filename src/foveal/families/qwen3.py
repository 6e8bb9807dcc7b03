"""Text-only Qwen3 checkpoints, dense and mixture-of-experts."""

from typing import TYPE_CHECKING, Literal

from pydantic import Field, PositiveInt

from foveal.architecture import DecoderConfig
from foveal.families.family import Blueprint, Family
from foveal.families.qwen3_settings import EXPERT_COUNT, ExpertSettings, Qwen3Settings
from foveal.families.text_settings import TEXT_MODEL_NAMES
from foveal.manifest import Count

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint


class MixtureSettings(Qwen3Settings, ExpertSettings):
    model_type: Literal["qwen3_moe"] = "qwen3_moe"  # type: ignore[assignment]
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 6144
    num_hidden_layers: Count = 24
    num_key_value_heads: PositiveInt | None = 4
    head_dim: Count | None = None
    hidden_act: Literal["silu"] = "silu"
    num_experts: Count = Field(128, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False

    def decoder(self) -> DecoderConfig:
        return self.with_experts(super().decoder())


def read(checkpoint: "Checkpoint") -> Blueprint:
    is_mixture = checkpoint.json("config.json")["model_type"] == "qwen3_moe"
    settings = checkpoint.settings(MixtureSettings if is_mixture else Qwen3Settings)
    return Blueprint(settings.decoder(), TEXT_MODEL_NAMES)


FAMILY = Family("qwen3", ("qwen3", "qwen3_moe"), read, genai_text_type="qwen3")
