"""HyperCLOVAX Vision V2: Qwen2.5-VL's tower, one more linear layer, and a Llama decoder with multipliers."""

from foveal.families.family import Family
from foveal.families.hyperclovax.config import MODEL_TYPE, read
from foveal.families.hyperclovax.inputs import MimeInputs

FAMILY = Family(MODEL_TYPE, (MODEL_TYPE, "vlm"), read, MimeInputs, genai_text_type="llama")
