"""Reads the checkpoint's settings. An absent value takes the default of its class in transformers."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import PositiveFloat, PositiveInt, model_validator

from foveal.architecture import Activation, Naming, Rope, TowerConfig
from foveal.errors import ModelError
from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.families.family import Blueprint, ReferenceForm, TextForm, Vision
from foveal.families.gemma4.inputs import Budget, BudgetInputs, Sizing
from foveal.families.gemma_text import Gemma4TextSettings, UnifiedTextSettings, decoder_names, gemma_tokenizer
from foveal.families.processor_settings import ColourSettings
from foveal.families.rope_settings import AxialRope, gather_rope_settings, plain_frequencies
from foveal.families.text_settings import Section
from foveal.manifest import Count
from foveal.media.videos import MAX_FRAMES

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.graph.builder import Graph

EMBEDDER = "model.embed_vision"
_NAMING = Naming(
    prefixes={"model.vision_embedder.": f"{EMBEDDER}.", f"{EMBEDDER}.multimodal_embedder.": f"{EMBEDDER}."},
    skipped=("audio_tower.", "embed_audio."),
)


class PatchSettings(CheckpointSettings):
    patch_size: Count = 16
    pooling_kernel_size: Count = 3


class TowerSettings(PatchSettings):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: Count = 16
    num_attention_heads: Count = 12
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    hidden_activation: Activation = "gelu_pytorch_tanh"
    rms_norm_eps: PositiveFloat = 1e-6
    rope_parameters: AxialRope
    position_embedding_size: PositiveInt = 10_240
    use_clipped_linears: bool = False
    standardize: bool = False

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: Any) -> Any:
        if not isinstance(config, dict):
            return config
        return config | {"rope_parameters": gather_rope_settings(config, default_theta=100.0, context=1)}

    @model_validator(mode="after")
    def _runnable(self) -> "TowerSettings":
        heads, size = self.num_attention_heads, self.head_dim
        if heads != self.num_key_value_heads or heads * size != self.hidden_size or size % 4:
            raise ValueError(
                "num_attention_heads and num_key_value_heads must both be hidden_size / head_dim, "
                "and head_dim must be a multiple of 4"
            )
        return self

    def tower(self) -> TowerConfig:
        return TowerConfig(
            width=self.hidden_size,
            mlp_width=self.intermediate_size,
            layers=self.num_hidden_layers,
            heads=self.num_attention_heads,
            activation=self.hidden_activation,
            norm_eps=self.rms_norm_eps,
            gated=True,
        )

    def rope(self) -> Rope:
        """Half of the pairs rotate by the patch's column, and the others by its row."""
        each = plain_frequencies(self.rope_parameters.rope_theta, self.head_dim // 2).tolist()
        return Rope(frequencies=(*each, *each), axes=(0,) * len(each) + (1,) * len(each))

    def patches(self) -> dict[str, int]:
        pool, most = self.pooling_kernel_size, self.position_embedding_size
        return {"patch": self.patch_size, "pool": pool, "most_across": most}


class EmbedderSettings(PatchSettings):
    mm_embed_dim: PositiveInt = 3840
    mm_posemb_size: PositiveInt = 1120
    rms_norm_eps: PositiveFloat = 1e-6

    def tower(self) -> TowerConfig:
        """It has no blocks. These sizes serve to estimate its memory."""
        row, eps = 3 * self.patches()["patch"] ** 2, self.rms_norm_eps
        return TowerConfig(
            width=self.mm_embed_dim, mlp_width=row, layers=0, heads=1, activation="gelu", norm_eps=eps
        )

    def patches(self) -> dict[str, int]:
        """A whole visual token is one patch."""
        patch = self.patch_size * self.pooling_kernel_size
        return {"patch": patch, "pool": 1, "most_across": self.mm_posemb_size}


class Settings(CheckpointSettings):
    text_config: Section[Gemma4TextSettings]
    vision_config: TowerSettings
    tie_word_embeddings: bool = True


class UnifiedSettings(CheckpointSettings):
    text_config: Section[UnifiedTextSettings]
    vision_config: EmbedderSettings
    tie_word_embeddings: bool = True


class ImageProcessorSettings(ColourSettings, PatchSettings):
    do_resize: Literal[True] = True
    do_normalize: bool = False
    image_mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1.0, 1.0, 1.0)
    max_soft_tokens: Budget = 280

    def sizing(self) -> Sizing:
        return Sizing(budget=self.max_soft_tokens, **self.colours().model_dump())


class VideoProcessorSettings(ImageProcessorSettings):
    do_normalize: bool = True
    max_soft_tokens: Budget = 70
    num_frames: PositiveInt | None = 32
    fps: PositiveFloat | None = None


def read(checkpoint: "Checkpoint") -> Blueprint:
    is_unified = checkpoint.json("config.json")["model_type"] == "gemma4_unified"
    settings = checkpoint.settings(UnifiedSettings) if is_unified else checkpoint.settings(Settings)
    decoder = replace(settings.text_config.decoder(), tied_head=settings.tie_word_embeddings)
    encoder = settings.vision_config

    def build_vision(g: "Graph") -> None:
        from foveal.families.gemma4.model import vision  # slow to import, and needed only to compile

        vision(g, encoder, decoder.width)

    inputs = _inputs(checkpoint, encoder)
    vision = Vision(inputs, encoder.tower(), build_vision, joined=inputs.pool**2)
    # Only with a static cache does transformers keep the 12B model's full layers causal, as its authors do.
    reference = ReferenceForm(generation={"cache_implementation": "static"} if is_unified else {})
    text = TextForm(tokenizer=partial(gemma_tokenizer, checkpoint))
    return Blueprint(decoder, decoder_names("model.language_model"), vision, _NAMING, reference, text)


def _inputs(checkpoint: "Checkpoint", encoder: TowerSettings | EmbedderSettings) -> BudgetInputs:
    image = checkpoint.parse(
        ImageProcessorSettings, checkpoint.processor("image"), "the image processor's config"
    )
    video = checkpoint.parse(
        VideoProcessorSettings, checkpoint.processor("video"), "the video processor's config"
    )
    if len({(each.patch_size, each.pooling_kernel_size) for each in (image, video, encoder)}) > 1:
        raise ModelError(
            f"Cannot compile {checkpoint.name}: its processors and its vision_config disagree about "
            "patch_size or pooling_kernel_size. Check that the files belong to one model."
        )
    return BudgetInputs(
        **encoder.patches(),
        image=image.sizing(),
        video=video.sizing(),
        max_frames=video.num_frames or 2 * MAX_FRAMES,  # a sample over the limit is then refused
        fps=video.fps,
    )
