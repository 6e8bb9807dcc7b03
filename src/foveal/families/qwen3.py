"""Text-only Qwen3 checkpoints, dense and mixture-of-experts."""

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from foveal.architecture import DecoderConfig, Experts
from foveal.families.family import Blueprint, Family
from foveal.families.qwen3_settings import Qwen3Settings
from foveal.families.text_settings import TEXT_MODEL_NAMES
from foveal.manifest import Count

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint


class MixtureSettings(Qwen3Settings):
    model_type: Literal["qwen3_moe"] = "qwen3_moe"  # type: ignore[assignment]
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 6144
    num_hidden_layers: Count = 24
    num_key_value_heads: PositiveInt | None = 4
    head_dim: Count | None = None
    hidden_act: Literal["silu"] = "silu"
    num_experts: Count = Field(128, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    norm_topk_prob: bool = False

    @model_validator(mode="after")
    def _routable(self) -> "MixtureSettings":
        if not self.norm_topk_prob:
            raise ValueError("norm_topk_prob must be true, as the chosen experts' weights must add up to 1")
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(f"num_experts_per_tok is more than num_experts, {self.num_experts}")
        return self

    def decoder(self) -> DecoderConfig:
        step = self.decoder_sparse_step
        experts = Experts(
            count=self.num_experts,
            chosen=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            layers=frozenset(range(step - 1, self.num_hidden_layers, step)) - set(self.mlp_only_layers or ()),
        )
        return replace(super().decoder(), experts=experts)


def read(checkpoint: "Checkpoint") -> Blueprint:
    is_mixture = checkpoint.json("config.json")["model_type"] == "qwen3_moe"
    settings = checkpoint.settings(MixtureSettings if is_mixture else Qwen3Settings)
    return Blueprint(settings.decoder(), TEXT_MODEL_NAMES)


FAMILY = Family("qwen3", ("qwen3", "qwen3_moe"), read, genai_text_type="qwen3")
