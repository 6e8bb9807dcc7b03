"""Qwen3-VL, dense and mixture-of-experts: DeepStack, interleaved M-RoPE, and a video's time as text."""

from typing import TYPE_CHECKING

from foveal.families.family import Family
from foveal.families.qwen3_vl.config import read
from foveal.families.qwen3_vl.inputs import StampedInputs

if TYPE_CHECKING:
    from foveal.families.genai import GenaiVision


def genai(inputs: StampedInputs) -> "GenaiVision":
    from foveal.families.qwen_tower.genai import vision  # needed only to compile

    return vision(inputs, "qwen3_vl")


FAMILY = Family(
    "qwen3_vl",
    ("qwen3_vl", "qwen3_vl_moe"),
    read,
    StampedInputs,
    mended={"cuda": 3},
    genai=genai,
    genai_text_type="qwen3",
)
