"""Qwen3-VL, dense and mixture-of-experts: DeepStack, interleaved M-RoPE, and a video's time as text."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from pydantic import AliasChoices, Field, PositiveInt

from foveal.architecture import DecoderConfig, Experts
from foveal.families.family import Blueprint, Family
from foveal.families.qwen_tower.qwen3_config import InterleavedSettings, VisionSettings, blueprint_of
from foveal.families.qwen_tower.qwen_config import Settings
from foveal.families.qwen_tower.stamped_inputs import StampedInputs
from foveal.manifest import Count

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.families.genai import GenaiVision


class DenseSettings(InterleavedSettings):
    default_theta = 500_000.0
    default_sections = (24, 20, 20)

    vocab_size: PositiveInt = 151_936
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 22_016
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: PositiveInt | None = 32
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 128_000
    attention_bias: bool = False

    def decoder(self) -> DecoderConfig:
        biased = self.attention_bias
        return replace(self._decoder(qkv_bias=biased, output_bias=biased, mlp_bias=False), head_norms=True)


class MixtureSettings(DenseSettings):
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 5632
    num_hidden_layers: Count = 24
    num_attention_heads: Count = 16
    num_key_value_heads: PositiveInt | None = 16
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu"] = "silu"
    num_experts: PositiveInt = Field(60, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1408
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    norm_topk_prob: Literal[True] = True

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
    config = checkpoint.json("config.json")
    mixture = config["model_type"] == "qwen3_vl_moe"
    kind: type[Settings[Any, VisionSettings]]
    kind = Settings[MixtureSettings, VisionSettings] if mixture else Settings[DenseSettings, VisionSettings]
    return blueprint_of(checkpoint, checkpoint.parse(kind, config, "config.json"))


def genai(inputs: StampedInputs) -> "GenaiVision":
    from foveal.families.qwen_tower.genai import vision  # needed only to compile

    return vision(inputs, "qwen3_vl")


FAMILY = Family(
    "qwen3_vl",
    ("qwen3_vl", "qwen3_vl_moe"),
    read,
    StampedInputs,
    correct_from_edition={"cuda": 3},
    genai=genai,
    genai_text_type="qwen3",
)
