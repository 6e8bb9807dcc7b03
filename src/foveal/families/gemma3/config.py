"""Reads the checkpoint's settings. An absent value takes the default of its class in transformers."""

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal

from PIL.Image import Resampling
from pydantic import PositiveInt, field_validator, model_validator

from foveal.architecture import Naming
from foveal.errors import ModelError
from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.families.family import Blueprint, TextForm, Vision
from foveal.families.gemma3.inputs import MarkedInputs
from foveal.families.gemma_text import Gemma3TextSettings, decoder_names, gemma_tokenizer
from foveal.families.processor_settings import ColourSettings
from foveal.families.siglip.config import SiglipSettings
from foveal.families.text_settings import Section

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.graph.builder import Graph

TOWER, PROJECTOR = "model.vision_tower", "model.multi_modal_projector"
_NAMING = Naming(
    prefixes={
        "language_model.model.": "model.language_model.",
        "language_model.lm_head.": "lm_head.",
        "language_model.": "model.language_model.",
        "vision_tower.vision_model.": f"{TOWER}.",
        "vision_tower.": f"{TOWER}.",
        f"{TOWER}.vision_model.": f"{TOWER}.",
        "multi_modal_projector.": f"{PROJECTOR}.",
    },
    skipped=("vision_tower.head.", "vision_model.head."),  # SigLIP's pooled vector is never used
)


class VisionSettings(SiglipSettings):
    model_type: Literal["siglip_vision_model"] = "siglip_vision_model"


class Settings(CheckpointSettings):
    text_config: Section[Gemma3TextSettings]
    vision_config: Section[VisionSettings]
    mm_tokens_per_image: PositiveInt = 256
    tie_word_embeddings: bool | None = True

    @property
    def pool(self) -> int:
        """The side of a visual token, in patches."""
        return self.vision_config.patches_across // math.isqrt(self.mm_tokens_per_image)

    @model_validator(mode="after")
    def _runnable(self) -> "Settings":
        across, tokens = self.vision_config.patches_across, self.mm_tokens_per_image
        if not across or tokens * self.pool**2 != across**2:
            raise ValueError(
                f"mm_tokens_per_image is {tokens}, but {across}x{across} patches cannot be pooled into that "
                "many equal squares"
            )
        if self.text_config.final_logit_softcapping:
            raise ValueError(
                "final_logit_softcapping is set, which transformers would ignore and vLLM would apply"
            )
        return self


class Square(CheckpointSettings):
    height: PositiveInt
    width: PositiveInt


class ProcessorSettings(ColourSettings):
    resample: Resampling = Resampling.BILINEAR
    size: Square = Square(height=224, width=224)
    do_resize: Literal[True] = True
    do_pan_and_scan: bool | None = None

    @field_validator("do_pan_and_scan")
    @classmethod
    def _one_view(cls, stated: bool | None) -> bool | None:
        if stated:
            raise ValueError("Foveal does not cut images into crops; set it to false")
        return stated


def read(checkpoint: "Checkpoint") -> Blueprint:
    settings = checkpoint.settings(Settings)
    decoder = replace(settings.text_config.decoder(), tied_head=bool(settings.tie_word_embeddings))

    def build_vision(g: "Graph") -> None:
        from foveal.families.gemma3.model import vision  # slow to import, and needed only to compile

        vision(g, settings)

    inputs = _inputs(checkpoint, settings)
    vision = Vision(inputs, settings.vision_config.tower(), build_vision, {1: inputs.picture_tokens})
    text = TextForm(tokenizer=partial(gemma_tokenizer, checkpoint))
    return Blueprint(decoder, decoder_names("model.language_model"), vision, _NAMING, text=text)


def _inputs(checkpoint: "Checkpoint", settings: Settings) -> MarkedInputs:
    processor = checkpoint.parse(
        ProcessorSettings, checkpoint.processor("image"), "the image processor's config"
    )
    tower, size, tokens = settings.vision_config, processor.size, settings.mm_tokens_per_image
    stated_tokens = checkpoint.json("processor_config.json").get("image_seq_length", tokens)
    if (size.width, size.height, stated_tokens) != (tower.image_size, tower.image_size, tokens):
        raise ModelError(
            f"Cannot compile {checkpoint.name}: its processor makes images of {size.width}x{size.height} "
            f"pixels and {stated_tokens} tokens (size and image_seq_length), "
            f"but its vision encoder takes squares of {tower.image_size} pixels and gives {tokens} tokens."
        )
    return MarkedInputs(
        side=tower.image_size, patch=tower.patch_size, picture_tokens=tokens, colours=processor.colours()
    )
