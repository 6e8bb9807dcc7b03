"""Reads the checkpoint's settings. An absent value takes the default of its class in transformers."""

from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from foveal.architecture import Activation, DecoderConfig, TowerConfig
from foveal.families.family import Blueprint
from foveal.families.glm_ocr.inputs import StillInputs
from foveal.families.qwen_tower.config import DEPTH_NAMES, Areas, ImageSettings, TowerSettings, input_fields
from foveal.families.qwen_tower.qwen_config import NAMES, NAMING, Settings, ThreeAxisSettings
from foveal.manifest import Count

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.graph.builder import Graph

_NAMES = replace(
    NAMES, post_norms=("post_self_attn_layernorm", "post_mlp_layernorm"), mlp=("gate_up_proj", "down_proj")
)


class DecoderSettings(ThreeAxisSettings):
    default_theta = 10_000.0
    default_sections = (8, 12, 12)

    vocab_size: PositiveInt = 59_392
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    num_hidden_layers: Count = 16
    num_attention_heads: Count = 16
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    rms_norm_eps: PositiveFloat = 1e-5
    num_nextn_predict_layers: int = Field(0, ge=0, le=16)  # these follow the others, and only draft tokens

    def decoder(self) -> DecoderConfig:
        plain = self._decoder(qkv_bias=False, output_bias=False, mlp_bias=False)
        return replace(plain, rotates_neighbours=True, post_norms=True)


class VisionSettings(TowerSettings):
    rms_norms = True
    patch_bias = True
    head_norms = ("attn.q_norm", "attn.k_norm")
    mlp_names = ("gate_proj", "up_proj", "down_proj")

    depth: Count = Field(24, validation_alias=DEPTH_NAMES)
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    out_hidden_size: PositiveInt = 1536
    hidden_act: Activation = "silu"
    attention_bias: bool = True  # it decides on the MLP's biases too
    rms_norm_eps: PositiveFloat = 1e-5

    @property
    def widths(self) -> tuple[int, int, int]:
        return self.hidden_size, self.intermediate_size, self.out_hidden_size

    @property
    def block_biases(self) -> bool:
        return self.attention_bias

    def blocks(self) -> TowerConfig:
        return replace(super().blocks(), norm_eps=self.rms_norm_eps)


class GlmImageSettings(ImageSettings):
    size: Areas | None = Areas(shortest_edge=112 * 112, longest_edge=28 * 28 * 15_000)

    @model_validator(mode="after")
    def _by_size_alone(self) -> "GlmImageSettings":
        self.min_pixels = self.max_pixels = None  # Qwen's settings, which this processor ignores
        return self


def read(checkpoint: "Checkpoint") -> Blueprint:
    settings = checkpoint.settings(Settings[DecoderSettings, VisionSettings])
    text, tower = settings.text_config, settings.vision_config

    def build(g: "Graph") -> None:
        from foveal.families.glm_ocr.model import vision  # needed only to compile

        vision(g, tower)

    inputs = StillInputs(**input_fields(checkpoint, tower, video=None, image=GlmImageSettings))
    drafting = range(text.num_hidden_layers, text.num_hidden_layers + text.num_nextn_predict_layers)
    naming = replace(NAMING, skipped=tuple(f"{_NAMES.layer(index)}." for index in drafting))
    return replace(settings.blueprint(inputs, build), names=_NAMES, naming=naming)
