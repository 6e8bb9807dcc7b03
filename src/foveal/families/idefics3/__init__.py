"""SmolVLM and Idefics3: a SigLIP tower over square tiles, and a Llama decoder."""

from foveal.families.family import Family
from foveal.families.idefics3.config import read
from foveal.families.idefics3.inputs import TiledInputs

FAMILY = Family("idefics3", ("idefics3", "smolvlm"), read, TiledInputs, genai_text_type="llama")
