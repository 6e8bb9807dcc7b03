"""Reads the checkpoint's settings. An absent value takes the default of its class in transformers."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from PIL.Image import Resampling
from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from foveal.architecture import DecoderNames
from foveal.errors import ModelError
from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.families.family import Blueprint, Vision
from foveal.families.idefics3.inputs import FrameSettings, TiledInputs
from foveal.families.processor_settings import ColourSettings
from foveal.families.siglip.config import SiglipSettings
from foveal.families.text_settings import LlamaSettings, Section

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.graph.builder import Graph


class VisionSettings(SiglipSettings):
    hidden_size: PositiveInt = 1152
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 32


class Settings(CheckpointSettings):
    text_config: LlamaSettings = Field(default=None, validate_default=True)
    vision_config: Section[VisionSettings]
    scale_factor: PositiveInt = 2
    tie_word_embeddings: bool | None = None

    @field_validator("text_config", mode="before")
    @classmethod
    def _default_decoder(cls, stated: Any) -> Any:
        """transformers uses this epsilon, in place of Llama's, only if the whole section is absent."""
        return {"rms_norm_eps": 1e-5} if stated is None else stated


class Edge(CheckpointSettings):
    longest_edge: PositiveInt


class ProcessorSettings(ColourSettings):
    size: Edge = Edge(longest_edge=1456)
    max_image_size: Edge = Edge(longest_edge=364)
    do_resize: bool = True
    do_image_splitting: bool = True
    resample: Resampling = Resampling.LANCZOS


class VideoSampling(CheckpointSettings):
    fps: PositiveFloat
    max_frames: PositiveInt
    video_size: Edge | None = None


class VideoProcessorSettings(ColourSettings):
    size: Edge | None = None
    resample: Resampling = Resampling.LANCZOS
    fps: PositiveFloat | None = None
    num_frames: PositiveInt | None = None
    video_sampling: VideoSampling | None = None

    def frames(self) -> FrameSettings:
        """The published files state both sizes, and transformers uses the one for pictures."""
        sampling = self.video_sampling
        size = self.size or (sampling and sampling.video_size) or ProcessorSettings().size
        rate = {"fps": self.fps, "max_frames": self.num_frames} if sampling is None else sampling.model_dump()
        stated = {name: value for name, value in rate.items() if value}
        return FrameSettings(longest_edge=size.longest_edge, colours=self.colours(), **stated)


def read(checkpoint: "Checkpoint") -> Blueprint:
    settings = checkpoint.settings(Settings)
    decoder = settings.text_config.decoder()
    if settings.tie_word_embeddings:
        decoder = replace(decoder, tied_head=True)

    def build_vision(g: "Graph") -> None:
        from foveal.families.idefics3.model import vision  # slow to import, and needed only to compile

        vision(g, settings)

    names = DecoderNames(body="model.text_model", head="lm_head")
    inputs = _inputs(checkpoint, settings)
    vision = Vision(inputs, settings.vision_config.tower(), build_vision, {1: inputs.tile_tokens})
    return Blueprint(decoder, names, vision)


def _inputs(checkpoint: "Checkpoint", settings: Settings) -> TiledInputs:
    outer = checkpoint.json("processor_config.json")
    processor = checkpoint.parse(
        ProcessorSettings, checkpoint.processor("image"), "the image processor's config"
    )
    video = checkpoint.parse(
        VideoProcessorSettings, checkpoint.processor("video"), "the video processor's config"
    )

    side, patches = settings.vision_config.image_size, settings.vision_config.patches_across
    tokens = (patches // settings.scale_factor) ** 2
    theirs = (processor.max_image_size.longest_edge, outer.get("image_seq_len", tokens))
    if theirs != (side, tokens) or patches % settings.scale_factor:
        raise ModelError(
            f"Cannot compile {checkpoint.name}: its processor makes tiles of {theirs[0]} pixels and "
            f"{theirs[1]} tokens (max_image_size and image_seq_len), "
            f"but its vision encoder takes {side} pixels and gives {tokens} tokens."
        )
    return TiledInputs(
        tile=side,
        tile_tokens=tokens,
        longest_edge=processor.size.longest_edge if processor.do_resize else None,
        split=processor.do_image_splitting,
        tile_patches=patches**2,
        video=video.frames(),
        **processor.colours().model_dump(),
    )
