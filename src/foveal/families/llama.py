"""Text-only Llama checkpoints."""

from typing import TYPE_CHECKING

from foveal.families.family import Blueprint, Family
from foveal.families.text_settings import TEXT_MODEL_NAMES, LlamaSettings

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint


def read(checkpoint: "Checkpoint") -> Blueprint:
    settings = checkpoint.settings(LlamaSettings)
    return Blueprint(settings.decoder(), TEXT_MODEL_NAMES)


FAMILY = Family("llama", ("llama",), read, genai_text_type="llama")
