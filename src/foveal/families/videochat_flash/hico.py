"""HiCo, VideoChat-Flash's prefill strategy: it drops visual tokens between the decoder's layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, model_validator

from foveal.architecture import DecoderConfig, DecoderNames, Drop
from foveal.errors import ModelError
from foveal.families.prefill import ExtraGraph, PrefillStrategy
from foveal.manifest import ranking_file
from foveal.options import Target


@dataclass(frozen=True)
class HiCo(PrefillStrategy):
    drops: tuple[Drop, ...]

    def check(self, config: DecoderConfig, target: Target) -> None:
        if not self.drops:
            return
        if (last := self.drops[-1].layer) >= config.layers:
            raise ModelError(
                f"HiCo drops tokens before layer {last}, but the decoder has {config.layers}. "
                "In config.json, set mm_llm_compress and an llm_compress_layer_list that fits."
            )
        if target == "static":
            raise ModelError(
                "HiCo keeps a share of each prompt's visual tokens, so its shapes are not fixed. "
                "Add --no-hico, or choose another target."
            )
        if target == "genai":
            raise ModelError(
                "onnxruntime-genai cannot run this model with HiCo, as it has one KV length for all layers. "
                "Add --no-hico."
            )

    def declaration(self) -> dict[str, Any]:
        return {"drops": self.drops}

    def graphs(self, config: DecoderConfig, names: DecoderNames) -> Iterator[ExtraGraph]:
        from foveal.families.videochat_flash.ranking import ranking  # needed only to compile

        for drop in self.drops:
            if drop.by_attention:
                build = partial(ranking, config=config, names=names, layer=drop.layer)
                yield ExtraGraph(ranking_file(drop), drop.layer, build)


class Compression(BaseModel):
    """HiCo's settings in config.json."""

    llm_compress_type: Literal["uniform", "attention", "uniform0_attention", "uniform1_attention"] = (
        "attention"
    )
    llm_compress_layer_list: tuple[PositiveInt, ...] = (8, 16, 24)
    llm_image_token_ratio_list: tuple[Annotated[float, Field(ge=0)], ...] = (1.0, 0.5, 0.25, 0.125)

    @model_validator(mode="after")
    def _consistent(self) -> "Compression":
        layers, ratios = self.llm_compress_layer_list, self.llm_image_token_ratio_list
        if any(first >= second for first, second in pairwise(layers)):
            raise ValueError("llm_compress_layer_list must be increasing")
        if len(ratios) <= len(layers) or ratios[0] != 1 or list(ratios) != sorted(ratios, reverse=True):
            raise ValueError(
                "llm_image_token_ratio_list must be 1, then a falling share for each listed layer"
            )
        return self

    def strategy(self) -> HiCo:
        layers, shares = self.llm_compress_layer_list, self.llm_image_token_ratio_list[1:]
        even = {"uniform": len(layers), "attention": 0, "uniform0_attention": 1, "uniform1_attention": 2}
        drops = tuple(
            Drop(layer=layer, share=shares[stage], by_attention=stage >= even[self.llm_compress_type])
            for stage, layer in enumerate(layers)
        )
        return HiCo(drops)


# What the authors set in their usage example when they turn it on.
RECOMMENDED = Compression(
    llm_compress_type="uniform0_attention",
    llm_compress_layer_list=(4, 18),
    llm_image_token_ratio_list=(1, 0.75, 0.25),
)
