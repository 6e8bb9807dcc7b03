"""First-generation Qwen-VL: a ViT over one square view, a resampler, and a decoder with NTK and logn."""

from foveal.families.family import Family
from foveal.families.qwen_vl.config import read
from foveal.families.qwen_vl.inputs import SquareInputs

FAMILY = Family("qwen_vl", ("qwen",), read, SquareInputs)
