"""Qwen2-VL: full attention in the tower, and a video's time counted in pairs of frames."""

from typing import TYPE_CHECKING

from pydantic import PositiveFloat, PositiveInt

from foveal.architecture import Activation
from foveal.families.family import Blueprint, Family
from foveal.families.qwen_tower.config import TowerSettings, input_fields
from foveal.families.qwen_tower.inputs import CappedInputs
from foveal.families.qwen_tower.qwen_config import COLQWEN, Qwen2VlTextSettings, Settings

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.families.genai import GenaiVision


class VisionSettings(TowerSettings):
    mlp_names = ("fc1", "fc2")

    embed_dim: PositiveInt = 1280
    mlp_ratio: PositiveFloat = 4
    hidden_size: PositiveInt = 3584  # of the output
    hidden_act: Activation = "quick_gelu"

    @property
    def widths(self) -> tuple[int, int, int]:
        return self.embed_dim, int(self.embed_dim * self.mlp_ratio), self.hidden_size


def read(checkpoint: "Checkpoint") -> Blueprint:
    kind = Settings[Qwen2VlTextSettings, VisionSettings]
    settings = checkpoint.settings(kind)
    return settings.blueprint(CappedInputs(**input_fields(checkpoint, settings.vision_config)))


def genai(inputs: CappedInputs) -> "GenaiVision":
    from foveal.families.qwen_tower.genai import vision  # needed only to compile

    return vision(inputs, "qwen2_5_vl", tokens_per_second=1)  # that runtime refuses the type qwen2_vl


FAMILY = Family("qwen2_vl", ("qwen2_vl",), read, CappedInputs, genai=genai, retriever=COLQWEN)
