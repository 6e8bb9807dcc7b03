"""How the checkpoint's settings read. An absent value is the default of its class in transformers."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt, model_validator

from foveal.architecture import Activation, DecoderConfig, Experts
from foveal.families.family import Blueprint
from foveal.families.qwen3_vl.inputs import StampedInputs
from foveal.families.qwen_tower.config import DEPTH_NAMES, Areas, TowerSettings, VideoSettings, input_fields
from foveal.families.qwen_tower.qwen_config import Settings, ThreeAxisSettings
from foveal.manifest import Count

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.graph.builder import Graph


class VisionSettings(TowerSettings):
    patch_bias = True
    mlp_names = ("linear_fc1", "linear_fc2")
    merger_names = ("norm", "linear_fc1", "linear_fc2")

    depth: Count = Field(27, validation_alias=DEPTH_NAMES)
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    out_hidden_size: PositiveInt = 3584
    hidden_act: Activation = "gelu_pytorch_tanh"
    patch_size: PositiveInt = 16
    num_position_embeddings: PositiveInt = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)

    @property
    def widths(self) -> tuple[int, int, int]:
        return self.hidden_size, self.intermediate_size, self.out_hidden_size

    @model_validator(mode="after")
    def _consistent(self) -> "VisionSettings":
        taps = self.deepstack_visual_indexes
        if list(taps) != [index for index in range(self.depth) if index in taps]:
            raise ValueError(f"deepstack_visual_indexes must be rising blocks of the {self.depth}")
        if math.isqrt(self.num_position_embeddings) ** 2 != self.num_position_embeddings:
            raise ValueError("num_position_embeddings must be a square")
        return self


class DenseSettings(ThreeAxisSettings):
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

    def axes(self) -> tuple[int, ...]:
        """Time, row and column by turns. Time takes over the turns of a section that has run out."""
        pairs = range(self.head_size // 2)
        return tuple(pair % 3 if pair < 3 * self.sections[pair % 3] else 0 for pair in pairs)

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


class WholeVideoSettings(VideoSettings):
    """Its areas are for all of a video's frames together."""

    size: Areas | None = Areas(shortest_edge=128 * 32 * 32, longest_edge=768 * 32 * 32)
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    patch_size: PositiveInt = 16
    max_video_tokens: PositiveInt = 768

    @model_validator(mode="after")
    def _by_size_alone(self) -> "WholeVideoSettings":
        self.min_pixels = self.max_pixels = None  # a picture's limits, which this processor ignores
        return self


def read(checkpoint: "Checkpoint") -> Blueprint:
    config = checkpoint.json("config.json")
    mixture = config["model_type"] == "qwen3_vl_moe"
    kind: type[Settings[Any, VisionSettings]]
    kind = Settings[MixtureSettings, VisionSettings] if mixture else Settings[DenseSettings, VisionSettings]
    settings = checkpoint.parse(kind, config, "config.json")
    tower = settings.vision_config

    def build(g: "Graph") -> None:
        from foveal.families.qwen3_vl.model import vision  # needed only to compile

        vision(g, tower)

    inputs = StampedInputs(**input_fields(checkpoint, tower, WholeVideoSettings))
    return settings.blueprint(inputs, build, additions=len(tower.deepstack_visual_indexes))
