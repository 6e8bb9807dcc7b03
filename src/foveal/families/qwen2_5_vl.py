"""Qwen2.5-VL: window attention in the tower, and a video's time counted in seconds."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from pydantic import PositiveFloat

from foveal.families.family import Blueprint, Family
from foveal.families.qwen_tower.config import WindowedTowerSettings, input_fields
from foveal.families.qwen_tower.inputs import CappedInputs
from foveal.families.qwen_tower.qwen_config import COLQWEN, Qwen2VlTextSettings, Settings
from foveal.media.outline import Outline, Size

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.families.genai import GenaiVision


class TimedInputs(CappedInputs):
    tokens_per_second: PositiveFloat

    def box_space(self, outline: Outline) -> Size | None:
        """Boxes are in the pixels of the resized picture."""
        return outline.grid[2] * self.patch, outline.grid[1] * self.patch

    def time_blocks(self, outline: Outline) -> Sequence[Sequence[int]]:
        if outline.kind == "image":
            return [[0]]
        # This uses the actual sampled rate. As in the reference, it is in float32 and is truncated last.
        seconds = np.float32(self.frames * outline.duration / len(outline.times))
        step = np.float32(self.tokens_per_second) * seconds
        return [(np.arange(outline.grid[0], dtype=np.float32) * step).astype(np.int64).tolist()]


def read(checkpoint: "Checkpoint") -> Blueprint:
    kind = Settings[Qwen2VlTextSettings, WindowedTowerSettings]
    settings = checkpoint.settings(kind)
    tower = settings.vision_config
    return settings.blueprint(
        TimedInputs(**input_fields(checkpoint, tower), tokens_per_second=tower.tokens_per_second)
    )


def genai(inputs: TimedInputs) -> "GenaiVision":
    from foveal.families.qwen_tower.genai import vision  # needed only to compile

    return vision(inputs, "qwen2_5_vl", inputs.tokens_per_second)


FAMILY = Family("qwen2_5_vl", ("qwen2_5_vl",), read, TimedInputs, genai=genai, retriever=COLQWEN)
