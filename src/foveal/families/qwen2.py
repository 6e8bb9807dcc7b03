"""Text-only Qwen2 checkpoints."""

from typing import TYPE_CHECKING

from foveal.families.family import Blueprint, Family
from foveal.families.text_settings import TEXT_MODEL_NAMES, Qwen2Settings

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint


def read(checkpoint: "Checkpoint") -> Blueprint:
    settings = checkpoint.settings(Qwen2Settings)
    return Blueprint(settings.decoder(), TEXT_MODEL_NAMES)


FAMILY = Family("qwen2", ("qwen2",), read)
