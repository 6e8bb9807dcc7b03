"""How the checkpoint's settings read. The tower's sizes are fixed in the authors' code."""

import json
import re
from dataclasses import replace
from itertools import pairwise, product
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, field_validator, model_validator

from foveal.architecture import Drop, TowerConfig
from foveal.families.family import Blueprint, TextForm, Vision
from foveal.families.text_settings import TEXT_MODEL_NAMES, Qwen2Settings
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


class Compression(BaseModel):
    llm_compress_type: Literal["uniform", "attention", "uniform0_attention", "uniform1_attention"] = (
        "attention"
    )
    llm_compress_layer_list: tuple[PositiveInt, ...] = (8, 16, 24)
    llm_image_token_ratio_list: tuple[Annotated[float, Field(ge=0)], ...] = (1.0, 0.5, 0.25, 0.125)

    @model_validator(mode="after")
    def _consistent(self) -> "Compression":
        layers, ratios = self.llm_compress_layer_list, self.llm_image_token_ratio_list
        if any(first >= second for first, second in pairwise(layers)):
            raise ValueError("llm_compress_layer_list must rise")
        if len(ratios) <= len(layers) or ratios[0] != 1 or list(ratios) != sorted(ratios, reverse=True):
            raise ValueError(
                "llm_image_token_ratio_list must be 1, then a falling share for each listed layer"
            )
        return self

    def drops(self) -> tuple[Drop, ...]:
        layers, shares = self.llm_compress_layer_list, self.llm_image_token_ratio_list[1:]
        even = {"uniform": len(layers), "attention": 0, "uniform0_attention": 1, "uniform1_attention": 2}
        return tuple(
            Drop(layer=layer, share=shares[stage], by_attention=stage >= even[self.llm_compress_type])
            for stage, layer in enumerate(layers)
        )


# What the authors set in their usage example when they turn it on.
_RECOMMENDED = Compression(
    llm_compress_type="uniform0_attention",
    llm_compress_layer_list=(4, 18),
    llm_image_token_ratio_list=(1, 0.75, 0.25),
)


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
            raise ValueError("of this family's towers Foveal knows internvideo2 alone")
        return name

    @field_validator("image_grid_pinpoints", mode="before")
    @classmethod
    def _in_pixels(cls, stated: Any) -> Any:
        """Text is a range of tiles, such as "(1x1),...,(6x6)", or a list that was written out."""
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
    stated = checkpoint.parse(Compression, config, "config.json").drops() if settings.mm_llm_compress else ()

    def build(g: "Graph") -> None:
        from foveal.families.videochat_flash.model import vision  # needed only to compile

        vision(g, settings.tower(), settings.hidden_size)

    return Blueprint(
        replace(settings.decoder(), drops=stated),
        TEXT_MODEL_NAMES,
        Vision(settings.inputs(), settings.tower(), build, dict.fromkeys((1, CLIP), TOKENS_A_SIDE**2)),
        text=TextForm(_TEMPLATE, ("<|im_end|>",)),
        reference=None,
        hico=stated or _RECOMMENDED.drops(),
    )
