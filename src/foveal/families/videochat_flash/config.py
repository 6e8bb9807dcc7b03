"""Reads the checkpoint's settings. The towers' sizes are fixed in the authors' code."""

import json
import re
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from foveal.architecture import TowerConfig
from foveal.families.family import Blueprint, TextForm, Vision
from foveal.families.text_settings import TEXT_MODEL_NAMES, Qwen2Settings
from foveal.families.videochat_flash.hico import RECOMMENDED, Compression
from foveal.families.videochat_flash.inputs import CLIP, PLACEHOLDER, TOKENS_A_SIDE, ClipInputs

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.graph.builder import Graph

MODEL_TYPE = "videochat_flash_qwen"

_HEADS = 16
_MOST_TILES_A_SIDE = 64
# The authors' chat loop ignores the tokenizer's template, which has another system text and no media.
_TEMPLATE = r"""
{%- if messages[0].role != 'system' %}
    {{- '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\n' }}
    {%- if message.content is string %}
        {{- message.content }}
    {%- else %}
        {%- for part in message.content %}
            {{- part.text if part.type == 'text' else 'PLACEHOLDER' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}
""".replace("PLACEHOLDER", PLACEHOLDER)


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """The sizes that the authors' code gives a vision encoder."""

    is_umt: bool
    side: int  # of a frame or a tile, in pixels
    patch: int
    width: int
    mlp_ratio: float
    depth: int  # before `mm_vision_select_layer` takes blocks off

    @property
    def patches(self) -> int:
        """Of one frame."""
        return (self.side // self.patch) ** 2


_UMT = Encoder(is_umt=True, side=224, patch=16, width=1024, mlp_ratio=4, depth=24)
# The first of these names that is a part of `mm_vision_tower` applies.
_ENCODERS = {
    "internvideo2": Encoder(is_umt=False, side=224, patch=14, width=1408, mlp_ratio=48 / 11, depth=40),
    "umt-hd": replace(_UMT, side=448),
    "umt": _UMT,
}


class Settings(Qwen2Settings):
    mm_vision_tower: str
    mm_hidden_size: int | None = Field(None, gt=0, multiple_of=_HEADS)
    mm_vision_select_layer: int = Field(-2, lt=0)
    mm_projector_type: Literal["tome16_mlp_hd64"] = "tome16_mlp_hd64"
    mm_local_num_frames: Literal[4] = 4
    vision_encode_type: Literal["video_image"] = "video_image"
    mm_patch_merge_type: Literal["flat", "spatial", "spatial_nopad"] = "flat"
    mm_newline_position: Literal["nothing"] = "nothing"
    mm_use_im_start_end: Literal[False] = False
    frame_aspect_ratio: Literal["square"] = "square"
    image_aspect_ratio: Literal["square", "anyres_nopad"] = "square"
    image_grid_pinpoints: list[tuple[PositiveInt, PositiveInt]] | None = None
    mm_llm_compress: bool = False

    @field_validator("mm_vision_tower")
    @classmethod
    def _known(cls, name: str) -> str:
        _encoder_named(name)
        return name

    @field_validator("image_grid_pinpoints", mode="before")
    @classmethod
    def _in_pixels(cls, stated: Any, info: ValidationInfo) -> Any:
        """A string is either a range of tiles, such as "(1x1),...,(6x6)", or a list that was written out."""
        if not isinstance(stated, str) or "mm_vision_tower" not in info.data:
            return stated
        if not (ends := re.findall(r"\((\d\d?)x(\d\d?)\)", stated)):
            return json.loads(stated.replace("(", "[").replace(")", "]"))
        ranges = (range(int(first), int(last) + 1) for first, last in zip(ends[0], ends[-1], strict=True))
        side = _encoder_named(info.data["mm_vision_tower"]).side
        return [(columns * side, rows * side) for columns, rows in product(*ranges)]

    @model_validator(mode="after")
    def _fits_the_encoder(self) -> "Settings":
        if self.image_aspect_ratio != "square" and not self.image_grid_pinpoints:
            raise ValueError(f"image_aspect_ratio {self.image_aspect_ratio} needs image_grid_pinpoints")
        side, depth = self.encoder.side, self.encoder.depth
        for canvas in self.image_grid_pinpoints or ():
            if any(pixels % side or pixels > _MOST_TILES_A_SIDE * side for pixels in canvas):
                raise ValueError(
                    f"image_grid_pinpoints has {list(canvas)}, but each side must be "
                    f"a whole number of tiles of {side} pixels, and at most {_MOST_TILES_A_SIDE}"
                )
        if self.mm_vision_select_layer < -depth:
            raise ValueError(
                f"mm_vision_select_layer is {self.mm_vision_select_layer}, "
                f"but {self.mm_vision_tower} has only {depth} blocks"
            )
        return self

    @property
    def encoder(self) -> Encoder:
        return _encoder_named(self.mm_vision_tower)

    def tower(self) -> TowerConfig:
        width = self.mm_hidden_size or self.encoder.width
        return TowerConfig(
            width=width,
            mlp_width=int(width * self.encoder.mlp_ratio),
            layers=self.encoder.depth + self.mm_vision_select_layer + 1,
            heads=_HEADS,
            activation="gelu",
            norm_eps=1e-6,
        )

    def inputs(self) -> ClipInputs:
        canvases = self.image_grid_pinpoints if self.image_aspect_ratio != "square" else None
        side = self.encoder.side
        return ClipInputs(
            grids=tuple((width // side, height // side) for width, height in canvases or ()),
            stitched=self.mm_patch_merge_type != "flat",
            side=side,
            patch=self.encoder.patch,
        )


def _encoder_named(name: str) -> Encoder:
    for known, encoder in _ENCODERS.items():
        if known in name:
            return encoder
    raise ValueError(f"Foveal supports these vision encoders for this family: {', '.join(_ENCODERS)}")


def read(checkpoint: "Checkpoint") -> Blueprint:
    config = checkpoint.json("config.json")
    settings = checkpoint.parse(Settings, config, "config.json")
    stated = checkpoint.parse(Compression, config, "config.json") if settings.mm_llm_compress else None

    def build(g: "Graph") -> None:
        from foveal.families.videochat_flash.model import vision  # needed only to compile

        vision(g, settings)

    return Blueprint(
        settings.decoder(),
        TEXT_MODEL_NAMES,
        Vision(settings.inputs(), settings.tower(), build, dict.fromkeys((1, CLIP), TOKENS_A_SIDE**2)),
        text=TextForm(_TEMPLATE, ("<|im_end|>",)),
        reference=None,
        prefill=stated.strategy() if stated else None,
        optional_prefill=(stated or RECOMMENDED).strategy(),
        oldest_format=1 if settings.encoder.side == _UMT.side else 5,
    )
