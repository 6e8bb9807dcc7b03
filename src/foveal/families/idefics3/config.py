"""How the checkpoint's settings read. An absent value is the default of its class in transformers."""

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt

from foveal.architecture import Activation, DecoderNames, TowerConfig
from foveal.errors import ModelError
from foveal.families.family import Blueprint
from foveal.families.idefics3.inputs import TiledInputs
from foveal.families.text_settings import LlamaSettings

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.graph.builder import Graph


class VisionSettings(BaseModel):
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 16
    num_channels: Literal[3] = 3
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32
    hidden_act: Activation = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6

    def tower(self) -> TowerConfig:
        return TowerConfig(
            width=self.hidden_size,
            mlp_width=self.intermediate_size,
            layers=self.num_hidden_layers,
            heads=self.num_attention_heads,
            activation=self.hidden_act,
            norm_eps=self.layer_norm_eps,
        )


class Settings(BaseModel):
    text_config: LlamaSettings
    vision_config: VisionSettings
    scale_factor: PositiveInt = 2
    tie_word_embeddings: bool | None = None


class Edge(BaseModel):
    longest_edge: PositiveInt


class ProcessorSettings(BaseModel):
    size: Edge = Edge(longest_edge=1456)
    max_image_size: Edge = Edge(longest_edge=364)
    do_resize: bool = True
    do_image_splitting: bool = True
    resample: Literal[0, 1, 2, 3, 4, 5] = 1  # Pillow's numbers; 1 is Lanczos
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)


def read(checkpoint: "Checkpoint") -> Blueprint:
    settings = checkpoint.parse(Settings, checkpoint.json("config.json"), "config.json")
    decoder = settings.text_config.decoder()
    if settings.tie_word_embeddings:
        decoder = replace(decoder, tied_head=True)

    def build_vision(g: "Graph") -> None:
        from foveal.families.idefics3.model import vision  # slow to import, and needed only to compile

        vision(g, settings)

    names = DecoderNames(body="model.text_model", head="lm_head")
    return Blueprint(decoder, names, _inputs(checkpoint, settings), build_vision)


def _inputs(checkpoint: "Checkpoint", settings: Settings) -> TiledInputs:
    outer = checkpoint.json("processor_config.json")
    stated = outer.get("image_processor") or checkpoint.json("preprocessor_config.json")
    if not stated:
        raise ModelError(f"{checkpoint.name} has no preprocessor_config.json. Copy it from the base model.")
    processor = checkpoint.parse(ProcessorSettings, stated, "the image processor's config")

    side, patch = settings.vision_config.image_size, settings.vision_config.patch_size
    patches = side // patch
    tokens = (patches // settings.scale_factor) ** 2
    theirs = (processor.max_image_size.longest_edge, outer.get("image_seq_len", tokens))
    if theirs != (side, tokens) or patches % settings.scale_factor:
        raise ModelError(
            f"Cannot compile {checkpoint.name}: its processor makes tiles of {theirs[0]} pixels and "
            f"{theirs[1]} tokens (max_image_size and image_seq_len), "
            f"but its tower takes {side} pixels and gives {tokens} tokens."
        )
    return TiledInputs(
        tile=side,
        tile_tokens=tokens,
        longest_edge=processor.size.longest_edge if processor.do_resize else None,
        split=processor.do_image_splitting,
        resample=processor.resample,
        rescale=processor.rescale_factor if processor.do_rescale else 1.0,
        mean=processor.image_mean if processor.do_normalize else (0.0, 0.0, 0.0),
        std=processor.image_std if processor.do_normalize else (1.0, 1.0, 1.0),
    )
