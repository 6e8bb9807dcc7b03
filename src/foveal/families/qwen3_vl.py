"""Qwen3-VL, dense and mixture-of-experts: DeepStack, interleaved M-RoPE, and a video's time as text.

ColQwen3 and Qwen3-VL-Embedding have the same backbone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image
from pydantic import Field, PositiveInt

from foveal.architecture import DecoderConfig
from foveal.families.family import Blueprint, Family, ReferenceForm
from foveal.families.pooled import is_pooled, pooled
from foveal.families.qwen3_settings import EXPERT_COUNT, ExpertSettings
from foveal.families.qwen_tower.qwen3_config import InterleavedSettings, VisionSettings, blueprint_of
from foveal.families.qwen_tower.qwen_config import COLQWEN, Settings
from foveal.families.qwen_tower.stamped_inputs import StampedInputs
from foveal.families.retrievers import check_causal, is_projected
from foveal.manifest import Count
from foveal.media.outline import Size
from foveal.media.resizing import resized
from foveal.media.videos import Video, spread
from foveal.prompt.inputs import Framing, Layout

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.families.genai import GenaiVision

# colpali-engine had dropped the prefix of a query before it gained this model.
_COLQWEN3 = replace(COLQWEN, query_prefix="", width=320, in_transformers=False)
# Qwen3-VL-Embedding's settings are in its authors' code, which overrides the processor's files.
_INSTRUCTION, _EMBEDDING_CONTEXT = "Represent the user's input.", 32_768
_PICTURE_TOKENS, _FRAME_TOKENS, _LISTED_FRAME_TOKENS = (4, 1800), (128, 768), (4, 16_384)
_FILE_TOKENS, _LIST_TOKENS = 0.9 * 128_000, 7680  # of a whole video, from a file or from a list of frames
_LIST_FPS = 2.0


class DenseSettings(InterleavedSettings):
    default_theta = 500_000.0
    default_sections = (24, 20, 20)

    vocab_size: PositiveInt = 151_936
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 22_016
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: PositiveInt | None = 32
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 128_000
    attention_bias: bool = False

    def decoder(self) -> DecoderConfig:
        biased = self.attention_bias
        return replace(self._decoder(qkv_bias=biased, output_bias=biased, mlp_bias=False), head_norms=True)


class MixtureSettings(DenseSettings, ExpertSettings):
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 5632
    num_hidden_layers: Count = 24
    num_attention_heads: Count = 16
    num_key_value_heads: PositiveInt | None = 16
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu"] = "silu"
    num_experts: PositiveInt = Field(60, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1408
    norm_topk_prob: bool = True

    def decoder(self) -> DecoderConfig:
        return self.with_experts(super().decoder())


class Qwen3Inputs(StampedInputs):
    """With `as_embedder`, media are sampled and sized as by qwen-vl-utils in Qwen3-VL-Embedding's code."""

    as_embedder: bool = False

    def lay_out_video(self, video: Video, framing: Framing) -> Layout:
        if not self.as_embedder or video.rate:
            return super().lay_out_video(video, framing)
        frames = self._listed_frames(video, framing.max_frames or self.video.max_frames)
        shorter = self.model_copy(update={"video": self.video.model_copy(update={"token_cap": _LIST_TOKENS})})
        timing = {"fps": framing.fps or _LIST_FPS, "max_frames": frames.count}
        return StampedInputs.lay_out_video(shorter, frames, framing.model_copy(update=timing))

    def choose_frames(self, count: int, rate: float, fps: float, most: int) -> Sequence[int]:
        chosen = super().choose_frames(count, rate, fps, most)
        whole_groups = len(chosen) - len(chosen) % self.frames
        return spread(count, whole_groups) if self.as_embedder and whole_groups else chosen

    def frame_size(self, size: Size, count: int, framing: Framing) -> Size:
        if not self.as_embedder:
            return super().frame_size(size, count, framing)
        least, most = self.video.min_pixels, self.video.max_pixels  # of one frame
        share = (self.video.token_cap or _FILE_TOKENS) * self.unit**2 / count * self.frames
        return self.fit(size, framing, least, self.ceiling(framing, max(min(most, share), int(least * 1.05))))

    def fit(self, size: Size, framing: Framing, least: int, most: float, count: int = 1) -> Size:
        if self.as_embedder:  # a side that would round to no token gets one
            across, down = (max(1, round(side / self.unit)) * self.unit for side in size)
            fitted = super().fit(size, framing, least, most)  # it also refuses a medium that is too thin
            return (across, down) if (framing.min_pixels or least) <= across * down <= most else fitted
        return super().fit(size, framing, least, most, count)

    def _listed_frames(self, video: Video, most: int) -> Video:
        """Up to `most` frames, in whole groups. Each is first resized to a multiple of two visual tokens."""
        chosen = np.linspace(0, video.count - 1, min(video.count, most), dtype=int).tolist()
        coarse = self.model_copy(update={"merge": 2 * self.merge})
        least, largest = (tokens * coarse.unit**2 for tokens in _LISTED_FRAME_TOKENS)
        size = coarse.fit(video.size, Framing(), least, largest)

        def decode(wanted: Sequence[int]) -> Iterator[Image.Image]:
            frames = video.decode([chosen[min(index, len(chosen) - 1)] for index in wanted])
            return (resized(frame, size, Image.Resampling.BICUBIC) for frame in frames)

        count, digest = len(chosen) + -len(chosen) % self.frames, video.digest + repr(chosen).encode()
        return replace(video, size=size, digest=digest, count=count, decode=decode)

    def of_embedder(self) -> "Qwen3Inputs":
        def sized(tokens: tuple[int, int]) -> dict[str, Any]:
            least, most = (each * self.unit**2 for each in tokens)
            return {"min_pixels": least, "max_pixels": most, "resample": Image.Resampling.BICUBIC}

        sampling = {"fps": 1.0, "min_frames": 4, "max_frames": 64, "token_cap": None}
        image = self.image.model_copy(update=sized(_PICTURE_TOKENS))
        video = self.video.model_copy(update=sized(_FRAME_TOKENS) | sampling)
        return self.model_copy(update={"as_embedder": True, "image": image, "video": video})


def read(checkpoint: "Checkpoint") -> Blueprint:
    config = checkpoint.json("config.json")
    mixture = config["model_type"] == "qwen3_vl_moe"
    kind: type[Settings[Any, VisionSettings]]
    kind = Settings[MixtureSettings, VisionSettings] if mixture else Settings[DenseSettings, VisionSettings]
    blueprint = blueprint_of(checkpoint, checkpoint.parse(kind, config, "config.json"))
    assert blueprint.vision is not None
    vision, inputs = blueprint.vision, Qwen3Inputs(**dict(blueprint.vision.inputs))
    # A projection comes first, since ColQwen3 can be trained from the embedding model.
    if not is_pooled(checkpoint, _INSTRUCTION) or is_projected(checkpoint, _COLQWEN3):
        return replace(blueprint, vision=replace(vision, inputs=inputs))
    check_causal(checkpoint)
    inputs = inputs.of_embedder()
    backbone = replace(
        blueprint,
        decoder=replace(blueprint.decoder, context=min(blueprint.decoder.context, _EMBEDDING_CONTEXT)),
        vision=replace(vision, inputs=inputs),
        reference=ReferenceForm(
            image_options=inputs.image.model_dump(include={"min_pixels", "max_pixels", "resample"})
        ),
    )
    return pooled(checkpoint, backbone, _INSTRUCTION)


def genai(inputs: StampedInputs) -> "GenaiVision":
    from foveal.families.qwen_tower.genai import vision  # needed only to compile

    return vision(inputs, "qwen3_vl")


FAMILY = Family(
    "qwen3_vl",
    ("qwen3_vl", "qwen3_vl_moe"),
    read,
    Qwen3Inputs,
    correct_from_edition={"cuda": 3},
    genai=genai,
    genai_text_type="qwen3",
    retriever=_COLQWEN3,
)
