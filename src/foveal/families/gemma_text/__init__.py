"""The decoders of Gemma 3 and Gemma 4, alone or behind a vision encoder."""

from functools import partial
from typing import TYPE_CHECKING

from foveal.families.family import Blueprint, Family, TextForm
from foveal.families.gemma_text.config import (
    Gemma3TextSettings,
    Gemma4TextSettings,
    UnifiedTextSettings,
    decoder_names,
)
from foveal.families.gemma_text.text import gemma_tokenizer

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint

__all__ = [
    "Gemma3TextSettings",
    "Gemma4TextSettings",
    "UnifiedTextSettings",
    "decoder_names",
    "gemma_tokenizer",
]

_SETTINGS: dict[str, type[Gemma3TextSettings | Gemma4TextSettings]] = {
    "gemma3_text": Gemma3TextSettings,
    "gemma4_text": Gemma4TextSettings,
    "gemma4_unified_text": UnifiedTextSettings,
}


def read(checkpoint: "Checkpoint") -> Blueprint:
    settings = checkpoint.settings(_SETTINGS[checkpoint.json("config.json")["model_type"]])
    text = TextForm(tokenizer=partial(gemma_tokenizer, checkpoint))
    return Blueprint(settings.decoder(sees=False), decoder_names("model"), text=text)


GEMMA3_TEXT = Family("gemma3_text", ("gemma3_text",), read)
GEMMA4_TEXT = Family("gemma4_text", ("gemma4_text", "gemma4_unified_text"), read)
