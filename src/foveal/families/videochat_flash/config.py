"""Reads the checkpoint's settings. The tower's sizes are fixed in the authors' code."""

import json
import re
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from foveal.architecture import TowerConfig
from foveal.families.family import Blueprint, TextForm, Vision
from foveal.families.text_settings import TEXT_MODEL_NAMES, Qwen2Settings
from foveal.families.videochat_flash.hico import RECOMMENDED, Compression
from foveal.families.videochat_flash.inputs import CLIP, PLACEHOLDER, SIDE, TOKENS_A_SIDE, ClipInputs

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.graph.builder import Graph

MODEL_TYPE = "videochat_flash_qwen"

_FULL_DEPTH = 40
_HEADS = 16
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

Side = Annotated[int, Field(gt=0, le=64 * SIDE, multiple_of=SIDE)]


class Settings(Qwen2Settings):
    mm_vision_tower: str
    mm_hidden_size: int = Field(1408, gt=0, multiple_of=_HEADS)
    mm_vision_select_layer: int = Field(-2, ge=-_FULL_DEPTH, lt=0)
    mm_projector_type: Literal["tome16_mlp_hd64"] = "tome16_mlp_hd64"
    mm_local_num_frames: Literal[4] = 4
    vision_encode_type: Literal["video_image"] = "video_image"
    mm_patch_merge_type: Literal["flat", "spatial", "spatial_nopad"] = "flat"
    mm_newline_position: Literal["nothing"] = "nothing"
    mm_use_im_start_end: Literal[False] = False
    frame_aspect_ratio: Literal["square"] = "square"
    image_aspect_ratio: Literal["square", "anyres_nopad"] = "square"
    image_grid_pinpoints: list[tuple[Side, Side]] | None = None
    mm_llm_compress: bool = False

    @field_validator("mm_vision_tower")
    @classmethod
    def _internvideo2(cls, name: str) -> str:
        if "internvideo2" not in name:
            raise ValueError("Foveal supports only the internvideo2 vision encoder for this family")
        return name

    @field_validator("image_grid_pinpoints", mode="before")
    @classmethod
    def _in_pixels(cls, stated: Any) -> Any:
        """A string is either a range of tiles, such as "(1x1),...,(6x6)", or a list that was written out."""
        if not isinstance(stated, str):
            return stated
        if not (ends := re.findall(r"\((\d\d?)x(\d\d?)\)", stated)):
            return json.loads(stated.replace("(", "[").replace(")", "]"))
        ranges = (range(int(first), int(last) + 1) for first, last in zip(ends[0], ends[-1], strict=True))
        return [(columns * SIDE, rows * SIDE) for columns, rows in product(*ranges)]

    @model_validator(mode="after")
    def _has_grids(self) -> "Settings":
        if self.image_aspect_ratio != "square" and not self.image_grid_pinpoints:
            raise ValueError(f"image_aspect_ratio {self.image_aspect_ratio} needs image_grid_pinpoints")
        return self

    def tower(self) -> TowerConfig:
        return TowerConfig(
            width=self.mm_hidden_size,
            mlp_width=int(self.mm_hidden_size * (48 / 11)),
            layers=_FULL_DEPTH + self.mm_vision_select_layer + 1,
            heads=_HEADS,
            activation="gelu",
            norm_eps=1e-6,
        )

    def inputs(self) -> ClipInputs:
        canvases = self.image_grid_pinpoints if self.image_aspect_ratio != "square" else None
        return ClipInputs(
            grids=tuple((width // SIDE, height // SIDE) for width, height in canvases or ()),
            stitched=self.mm_patch_merge_type != "flat",
        )


def read(checkpoint: "Checkpoint") -> Blueprint:
    config = checkpoint.json("config.json")
    settings = checkpoint.parse(Settings, config, "config.json")
    stated = checkpoint.parse(Compression, config, "config.json") if settings.mm_llm_compress else None

    def build(g: "Graph") -> None:
        from foveal.families.videochat_flash.model import vision  # needed only to compile

        vision(g, settings.tower(), settings.hidden_size)

    return Blueprint(
        settings.decoder(),
        TEXT_MODEL_NAMES,
        Vision(settings.inputs(), settings.tower(), build, dict.fromkeys((1, CLIP), TOKENS_A_SIDE**2)),
        text=TextForm(_TEMPLATE, ("<|im_end|>",)),
        reference=None,
        prefill=stated.strategy() if stated else None,
        optional_prefill=(stated or RECOMMENDED).strategy(),
    )
