"""The settings that Qwen3-VL and Qwen3.5 share. An absent one takes transformers' default."""

import math
from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from foveal.architecture import Activation
from foveal.families.family import Blueprint
from foveal.families.qwen_tower.config import DEPTH_NAMES, Areas, TowerSettings, VideoSettings, input_fields
from foveal.families.qwen_tower.qwen_config import Settings, ThreeAxisSettings
from foveal.families.qwen_tower.stamped_inputs import StampedInputs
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
            raise ValueError(f"deepstack_visual_indexes must be increasing and below the depth, {self.depth}")
        if math.isqrt(self.num_position_embeddings) ** 2 != self.num_position_embeddings:
            raise ValueError("num_position_embeddings must be a square")
        return self


class InterleavedSettings(ThreeAxisSettings):
    def axes(self) -> tuple[int, ...]:
        """Time, row and column alternate. Time takes the place of a section that has run out."""
        pairs = range(self.rotary_channels // 2)
        return tuple(pair % 3 if pair < 3 * self.sections[pair % 3] else 0 for pair in pairs)


class WholeVideoSettings(VideoSettings):
    """Its pixel limits apply to all of a video's frames together."""

    size: Areas | None = Areas(shortest_edge=128 * 32 * 32, longest_edge=768 * 32 * 32)
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    patch_size: PositiveInt = 16
    max_video_tokens: PositiveInt = 768

    @model_validator(mode="after")
    def _by_size_alone(self) -> "WholeVideoSettings":
        self.min_pixels = self.max_pixels = None  # a picture's limits, which this processor ignores
        return self


def blueprint_of(checkpoint: "Checkpoint", settings: Settings[Any, Any]) -> Blueprint:
    tower: VisionSettings = settings.vision_config

    def build(g: "Graph") -> None:
        from foveal.families.qwen_tower.qwen3_model import vision  # needed only to compile

        vision(g, tower)

    inputs = StampedInputs(**input_fields(checkpoint, tower, WholeVideoSettings))
    return settings.blueprint(inputs, build, additions=len(tower.deepstack_visual_indexes))
