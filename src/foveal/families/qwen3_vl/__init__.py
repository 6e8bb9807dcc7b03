"""Qwen3-VL, dense and mixture-of-experts: DeepStack, interleaved M-RoPE, and a video's time as text."""

from foveal.families.family import Family
from foveal.families.qwen3_vl.config import read
from foveal.families.qwen3_vl.inputs import StampedInputs

FAMILY = Family("qwen3_vl", ("qwen3_vl", "qwen3_vl_moe"), read, StampedInputs, mended={"cuda": 3})
