"""Reads the checkpoint's settings. An absent value takes the default in the authors' code."""

import math
from typing import TYPE_CHECKING, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from foveal.architecture import DecoderConfig, DecoderNames, Rope, TowerConfig
from foveal.errors import ModelError
from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.families.family import Blueprint, Vision
from foveal.families.qwen_vl.inputs import SquareInputs
from foveal.families.rope_settings import plain_frequencies
from foveal.manifest import Count

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.graph.builder import Graph

_NAMES = DecoderNames(
    body="transformer",
    head="lm_head",
    embeddings="wte",
    layers="h",
    norm="ln_f",
    attention_norm="ln_1",
    attention="attn",
    mlp_norm="ln_2",
    fused_qkv="c_attn",
    output="c_proj",
    mlp=("w2", "w1", "c_proj"),
)


class VisualSettings(CheckpointSettings):
    image_size: Count
    patch_size: Count
    width: PositiveInt
    layers: Count
    heads: PositiveInt
    mlp_ratio: PositiveFloat
    output_dim: int = Field(512, ge=128)
    n_queries: PositiveInt = 256
    image_start_id: PositiveInt

    @property
    def tokens(self) -> int:
        return math.isqrt(self.n_queries) ** 2

    def tower(self) -> TowerConfig:
        return TowerConfig(
            width=self.width,
            mlp_width=int(self.width * self.mlp_ratio),
            layers=self.layers,
            heads=self.heads,
            activation="gelu",
            norm_eps=1e-6,
        )


class Settings(CheckpointSettings):
    vocab_size: PositiveInt = 151_936
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 22_016  # the gate and up projections together
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    kv_channels: Count = Field(128, multiple_of=8)
    layer_norm_epsilon: PositiveFloat = 1e-6
    max_position_embeddings: PositiveInt = 8192
    seq_length: int = Field(gt=1)  # the length that the model was trained on
    rotary_emb_base: PositiveFloat = 10_000
    rotary_pct: float = Field(1, ge=1, le=1)
    use_dynamic_ntk: bool = True
    use_logn_attn: bool = True
    scale_attn_weights: Literal[True] = True
    no_bias: bool = True
    tie_word_embeddings: bool = False
    visual: VisualSettings

    @model_validator(mode="after")
    def _one_width(self) -> "Settings":
        if not self.hidden_size == self.num_attention_heads * self.kv_channels == self.visual.output_dim:
            raise ValueError(
                "hidden_size must equal visual.output_dim, and num_attention_heads times kv_channels"
            )
        return self

    def decoder(self) -> DecoderConfig:
        return DecoderConfig(
            vocabulary=self.vocab_size,
            width=self.hidden_size,
            mlp_width=self.intermediate_size // 2,
            layers=self.num_hidden_layers,
            heads=self.num_attention_heads,
            kv_heads=self.num_attention_heads,
            head_size=self.kv_channels,
            context=self.max_position_embeddings,
            activation="silu",
            norm_eps=self.layer_norm_epsilon,
            rope=self._rope(),
            tied_head=self.tie_word_embeddings,
            qkv_bias=True,
            output_bias=not self.no_bias,
            mlp_bias=not self.no_bias,
        )

    def _rope(self) -> Rope:
        """Each doubling of the prompt past `seq_length` raises the base: alpha is 3, 7, 15 and so on."""
        size, trained = self.kv_channels, self.seq_length

        def frequencies(alpha: int) -> tuple[float, ...]:
            return tuple(
                plain_frequencies(self.rotary_emb_base * alpha ** (size / (size - 2)), size).tolist()
            )

        doublings = (
            math.ceil(math.log2(self.max_position_embeddings / trained)) if self.use_dynamic_ntk else 0
        )
        return Rope(
            frequencies=frequencies(1),
            axes=(0,) * (size // 2),
            longer={trained << step: frequencies((4 << step) - 1) for step in range(doublings)},
            logn=trained if self.use_logn_attn else None,
        )


def read(checkpoint: "Checkpoint") -> Blueprint:
    from foveal.families.qwen_vl.text import text_form  # needed only to compile

    config = checkpoint.json("config.json")
    if "visual" not in config:
        raise ModelError(
            f"{checkpoint.name} is a first-generation Qwen with no vision encoder, an architecture that "
            "Foveal does not know. From that generation it supports Qwen-VL."
        )
    settings = checkpoint.parse(Settings, config, "config.json")
    visual = settings.visual

    def build(g: "Graph") -> None:
        from foveal.families.qwen_vl.model import vision

        vision(g, visual)

    inputs = SquareInputs(side=visual.image_size, patch=visual.patch_size, picture_tokens=visual.tokens)
    return Blueprint(
        settings.decoder(),
        _NAMES,
        Vision(inputs, visual.tower(), build, {1: visual.tokens}),
        text=text_form(checkpoint, visual.image_start_id),
        reference=None,
    )
