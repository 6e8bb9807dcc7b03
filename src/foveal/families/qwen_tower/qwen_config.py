"""The config and the tensor names that Qwen2-VL and its successors share."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from pydantic import PositiveFloat, PositiveInt, model_validator

from foveal.architecture import DecoderNames, Naming
from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.families.family import Blueprint, RetrieverForm, Vision
from foveal.families.qwen_tower.config import TowerSettings
from foveal.families.qwen_tower.inputs import PatchInputs
from foveal.families.text_settings import Qwen2Settings, Section, TextSettings
from foveal.manifest import Count

if TYPE_CHECKING:
    from foveal.graph.builder import Graph

TOWER = "model.visual"
NAMES = DecoderNames(body="model.language_model", head="lm_head")
NAMING = Naming({"visual.": f"{TOWER}.", "model.": f"{NAMES.body}.", "language_model.": f"{NAMES.body}."})
COLQWEN = RetrieverForm(
    projection="custom_text_proj",
    page=(
        "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>"
        "Describe the image.<|im_end|><|endoftext|>"
    ),
    pad="<|endoftext|>",
    in_transformers=True,
)


class ThreeAxisSettings(TextSettings):
    """A decoder whose rotary pairs are divided among time, row and column."""

    default_sections: ClassVar[tuple[int, int, int]] = (16, 24, 24)

    @property
    def sections(self) -> tuple[int, int, int]:
        return self.rope_parameters.mrope_section or self.default_sections

    def axes(self) -> tuple[int, ...]:
        """The axis of each rotary pair: first those of time, then of the row, then of the column."""
        return tuple(axis for axis, pairs in enumerate(self.sections) for _ in range(pairs))

    @model_validator(mode="after")
    def _sections_fill_a_head(self) -> "ThreeAxisSettings":
        if len(self.axes()) != (pairs := self.rotary_channels // 2):
            raise ValueError(f"mrope_section is {list(self.sections)}, and must add up to {pairs}")
        return self


class Qwen2VlTextSettings(ThreeAxisSettings, Qwen2Settings):
    default_theta = 1_000_000.0

    vocab_size: PositiveInt = 152_064
    hidden_size: PositiveInt = 8192
    intermediate_size: PositiveInt = 29_568
    num_hidden_layers: Count = 80
    num_attention_heads: Count = 64
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 32768
    rms_norm_eps: PositiveFloat = 1e-5


Text = TypeVar("Text", bound=ThreeAxisSettings)
Tower = TypeVar("Tower", bound=TowerSettings)


class Settings(CheckpointSettings, Generic[Text, Tower]):
    text_config: Text
    vision_config: Section[Tower]
    tie_word_embeddings: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, config: Any) -> Any:
        """The first configs keep the decoder's settings at the top."""
        return config if config.get("text_config") else config | {"text_config": config}

    @model_validator(mode="after")
    def _tower_feeds_decoder(self) -> "Settings[Text, Tower]":
        gives, takes = self.vision_config.widths[2], self.text_config.hidden_size
        if gives != takes:
            raise ValueError(
                f"the vision encoder's output is {gives} wide, but the decoder's hidden_size is {takes}"
            )
        return self

    def blueprint(
        self, inputs: PatchInputs, build: "Callable[[Graph], None] | None" = None, additions: int = 0
    ) -> Blueprint:
        """`build` makes the vision graph, if that is more than the whole tower."""
        decoder = self.text_config.decoder()
        decoder = replace(
            decoder,
            rope=replace(decoder.rope, axes=self.text_config.axes()),
            tied_head=self._tied(),
            additions=additions,
        )
        tower = self.vision_config
        vision = Vision(inputs, tower.blocks(), build or self._build, joined=tower.spatial_merge_size**2)
        return Blueprint(decoder, NAMES, vision, NAMING)

    def _tied(self) -> bool | None:
        """Where the two levels disagree, as in every mixture that transformers saves, the tensors decide."""
        outer, inner = self.tie_word_embeddings, self.text_config.tie_word_embeddings
        return None if outer is False and inner else bool(outer or inner)

    def _build(self, g: "Graph") -> None:
        from foveal.families.qwen_tower.model import output_features, whole_tower  # needed only to compile

        output_features(g, [whole_tower(g, self.vision_config, TOWER)], self.text_config.hidden_size)
