"""The decoders of Gemma 3 and Gemma 4, alone or behind a vision encoder."""

from typing import TYPE_CHECKING

from foveal.families.family import Blueprint, Family
from foveal.families.gemma_text.config import (
    Gemma3TextSettings,
    Gemma4TextSettings,
    UnifiedTextSettings,
    decoder_names,
)

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint

__all__ = ["Gemma3TextSettings", "Gemma4TextSettings", "UnifiedTextSettings", "decoder_names"]

_SETTINGS: dict[str, type[Gemma3TextSettings | Gemma4TextSettings]] = {
    "gemma3_text": Gemma3TextSettings,
    "gemma4_text": Gemma4TextSettings,
    "gemma4_unified_text": UnifiedTextSettings,
}


def read(checkpoint: "Checkpoint") -> Blueprint:
    settings = checkpoint.settings(_SETTINGS[checkpoint.json("config.json")["model_type"]])
    return Blueprint(settings.decoder(sees=False), decoder_names("model"))


GEMMA3_TEXT = Family("gemma3_text", ("gemma3_text",), read)
GEMMA4_TEXT = Family("gemma4_text", ("gemma4_text", "gemma4_unified_text"), read)
