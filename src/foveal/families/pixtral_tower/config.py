"""The model's and the processors' settings. An absent value is the default of its class in transformers."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator

from foveal.architecture import Activation, DecoderConfig, DecoderNames, Rope, TowerConfig
from foveal.errors import ModelError
from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.families.family import Vision
from foveal.families.pixtral_tower.inputs import RowInputs
from foveal.families.processor_settings import CLIP_MEAN, CLIP_STD, ColourSettings
from foveal.families.rope_settings import AxialRope, plain_frequencies
from foveal.families.text_settings import TextSettings
from foveal.manifest import Count

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.graph.builder import Graph

NAMES = DecoderNames(body="model.language_model", head="lm_head")


class TowerSettings(CheckpointSettings):
    model_type: Literal["pixtral"] = "pixtral"
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    num_hidden_layers: Count = 24
    num_attention_heads: Count = 16
    num_channels: Literal[3] = 3
    patch_size: PositiveInt = 16
    hidden_act: Activation = "gelu"
    rope_theta: PositiveFloat = 10_000.0  # in older configs
    rope_parameters: AxialRope | None = None

    @model_validator(mode="after")
    def _runnable(self) -> "TowerSettings":
        if self.hidden_size % (4 * self.num_attention_heads):
            raise ValueError(f"a width of {self.hidden_size} must give each head a multiple of 4 channels")
        return self

    def blocks(self) -> TowerConfig:
        return TowerConfig(
            width=self.hidden_size,
            mlp_width=self.intermediate_size,
            layers=self.num_hidden_layers,
            heads=self.num_attention_heads,
            activation=self.hidden_act,
            norm_eps=1e-5,
            gated=True,
        )

    def rope(self) -> Rope:
        """The row takes every second one of a head's frequencies, and the column takes the others."""
        newer = self.rope_parameters
        theta = newer.rope_theta if newer and "rope_theta" in newer.model_fields_set else self.rope_theta
        every = plain_frequencies(theta, self.hidden_size // self.num_attention_heads).tolist()
        return Rope(frequencies=(*every[::2], *every[1::2]), axes=tuple(sorted([0, 1] * (len(every) // 2))))


class LongestEdge(CheckpointSettings):
    longest_edge: PositiveInt


class ImageSettings(ColourSettings):
    size: LongestEdge = LongestEdge(longest_edge=1024)
    patch_size: PositiveInt = 16
    do_resize: Literal[True] = True
    do_center_crop: Literal[False] | None = None
    image_mean: tuple[float, float, float] = CLIP_MEAN
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = CLIP_STD

    @field_validator("patch_size", mode="before")
    @classmethod
    def _side(cls, size: Any) -> Any:
        """A square can also be given as a height and a width."""
        is_square = isinstance(size, dict) and size.get("height") == size.get("width")
        return size.get("height") if is_square else size


class ProcessorSettings(CheckpointSettings):
    processor_class: str | None = None
    patch_size: PositiveInt | None = None
    spatial_merge_size: PositiveInt | None = None
    image_token: str | None = None
    image_break_token: str | None = None
    image_end_token: str | None = None


class Settings(CheckpointSettings):
    """config.json. A family adds the type of its decoder, and the names of its parts."""

    tower_name: ClassVar[str]
    projector_name: ClassVar[str]
    # The sections that transformers uses for absent ones. They differ from the defaults of their classes.
    absent_sections: ClassVar[dict[str, dict[str, Any]]]

    text_config: TextSettings
    vision_config: TowerSettings
    spatial_merge_size: PositiveInt = 2
    projector_hidden_act: Activation = "gelu"
    multimodal_projector_bias: bool = False
    vision_feature_layer: Literal[-1] = -1
    tie_word_embeddings: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_sections(cls, config: Any) -> Any:
        return config | {name: each for name, each in cls.absent_sections.items() if config.get(name) is None}

    def decoder(self) -> DecoderConfig:
        return replace(self.text_config.decoder(), tied_head=self._tied())

    def _tied(self) -> bool | None:
        """The tensors decide if the two levels disagree, and if neither says, as in Mistral Small 3.1."""
        outer, inner = self.tie_word_embeddings, self.text_config.tie_word_embeddings
        if inner:
            return None if outer is False else True
        return outer

    def processors(self, checkpoint: "Checkpoint") -> tuple[ProcessorSettings, ImageSettings]:
        processor = checkpoint.settings(ProcessorSettings, "processor_config.json")
        ours = (self.vision_config.patch_size, self.spatial_merge_size)
        theirs = (processor.patch_size or ours[0], processor.spatial_merge_size or ours[1])
        if theirs != ours:
            raise ModelError(
                f"Cannot compile {checkpoint.name}: patch_size and spatial_merge_size are {theirs} in "
                f"processor_config.json, but {ours} in config.json."
            )
        images = checkpoint.parse(
            ImageSettings, checkpoint.processor("image"), "the image processor's config"
        )
        return processor, images

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.vision_config.patch_size * self.spatial_merge_size

    def vision(
        self, images: ImageSettings, *, step: int, image_token: str, row_ends: tuple[str, str] = ("", "")
    ) -> Vision:
        inputs = RowInputs(
            patch=self.vision_config.patch_size,
            merge=self.spatial_merge_size,
            step=step,
            longest_side=images.size.longest_edge,
            colours=images.colours(),
            image_token=image_token,
            row_ends=row_ends,
        )
        return Vision(inputs, self.vision_config.blocks(), self._build, joined=self.spatial_merge_size**2)

    def _build(self, g: "Graph") -> None:
        from foveal.families.pixtral_tower.model import vision  # needed only to compile

        vision(g, self)
