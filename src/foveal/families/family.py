"""What a family gives to the compiler and to the runtime."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from foveal.architecture import (
    CONV_STATE,
    MATRIX_STATE,
    DecoderConfig,
    DecoderNames,
    Naming,
    TowerConfig,
)
from foveal.errors import ModelError
from foveal.families.prefill import PrefillStrategy
from foveal.layer_specs import FullCache, LayerSpec, RecurrentState, SharedCache, StateTensor, WindowCache
from foveal.manifest import DecoderShape, RetrievalPrompts, TowerShape
from foveal.options import Target
from foveal.prompt.inputs import Inputs
from foveal.prompt.tokenizer import Tokenizer

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.families.genai import GenaiVision
    from foveal.graph.builder import Graph


@dataclass(frozen=True)
class Vision:
    inputs: Inputs
    tower: TowerConfig
    build: "Callable[[Graph], None]"
    # For fixed shapes, state one of these two. `sizes` maps each possible length of the pixels' first axis
    # to its visual tokens. If that axis counts any number of patches, `joined` of them make one token.
    sizes: Mapping[int, int] = field(default_factory=dict)
    joined: int = 1


@dataclass(frozen=True, kw_only=True)
class ReferenceForm:
    """How `verify` loads a checkpoint that transformers cannot read unchanged."""

    config: Mapping[str, Any] | None = None  # in place of config.json
    renames: Mapping[str, str] = field(default_factory=dict)  # regular expressions for tensor names
    own_parts: bool = False  # the template takes media only in the form that `Inputs.part` gives
    image_options: Mapping[str, Any] = field(default_factory=dict)  # override the image processor's file
    generation: Mapping[str, Any] = field(default_factory=dict)  # further settings of its generation config


@dataclass(frozen=True)
class TextForm:
    """The text settings that a model defines in its code, and not in the checkpoint's files."""

    template: str | None = None
    stops: tuple[str, ...] = ()  # tokens that end an answer, besides those of the generation config
    tokenizer: Callable[[], Any] | None = None
    split_rule: str | None = None  # the regular expression that cuts text before byte-level BPE


@dataclass(frozen=True, kw_only=True)
class RetrieverForm:
    """How colpali-engine trained its retrievers on a family."""

    projection: str  # the name of the projection layer
    page: str  # the prompt for a page
    pad: str  # the token that is repeated after a query
    query_prefix: str = "Query: "
    query_end: str = ""
    width: int = 128  # assumed until the weights are at hand
    in_transformers: bool = False  # whether transformers' retriever class supports this backbone


@dataclass(frozen=True)
class PageForm:
    """How `foveal convert` asks a model to read a page."""

    prompt: str
    markup: str  # that the model answers in: a name in `conversion.markups.MARKUPS`


CHAT_PAGE_FORM = PageForm(
    "Convert this page to Markdown. Copy all of its text exactly, in reading order, without running headers "
    "and footers. Write tables as Markdown tables and formulas in LaTeX. Answer with only the Markdown.",
    "markdown",
)


@dataclass(frozen=True)
class Blueprint:
    """One checkpoint's model, read from its settings alone."""

    decoder: DecoderConfig
    names: DecoderNames
    vision: Vision | None = None
    naming: Naming = field(default_factory=Naming)
    reference: ReferenceForm | None = field(default_factory=ReferenceForm)  # None if transformers has none
    text: TextForm = TextForm()
    prefill: PrefillStrategy | None = None  # the one in use
    optional_prefill: PrefillStrategy | None = None  # the one that a user can turn on
    text_only: bool = False
    splits: tuple[int, ...] = ()
    vector_width: int = 0  # of a retriever, whose `names.head` is its projection, or empty if it has none
    retrieval: RetrievalPrompts | None = None
    oldest_format: int = 1  # of its folder, if an earlier release would misread the family's inputs

    def in_stages(self, count: int) -> "Blueprint":
        """Divide the layers evenly. The last stage also has the head, so it gets the fewest."""
        layers = self.decoder.layers
        if count > layers:
            raise ModelError(f"This decoder has {layers} layers, too few for {count} stages. Lower --stages.")
        if count > 1 and (reason := self.decoder.must_stay_whole):
            raise ModelError(
                f"This decoder cannot be cut into stages, because {reason}. Run it on one device."
            )
        return replace(self, splits=tuple(-(-layers * index // count) for index in range(1, count)))

    def decoder_alone(self) -> "Blueprint":
        """The text-only form, which takes token ids."""
        if self.retrieval:
            raise ModelError(
                "A retriever embeds page images, so it has no text-only form. Leave --text-only out."
            )
        decoder = replace(self.decoder, additions=0, two_way_layers=frozenset())
        return replace(self, decoder=decoder, prefill=None, text_only=True)

    @property
    def shape(self) -> DecoderShape:
        shape = DecoderShape.model_validate(self.decoder, from_attributes=True)
        specs = tuple(_layer_spec(self.decoder, layer) for layer in range(shape.layers))
        own = {"splits": self.splits, "vector_width": self.vector_width, "layer_specs": specs}
        return shape.model_copy(update=own | (self.prefill.declaration() if self.prefill else {}))

    def manifest_fields(self) -> dict[str, Any]:
        """The fields of the manifest that describe this model."""
        vision, tower = self.vision, None if self.text_only or not self.vision else self.vision.tower
        return {
            "decoder": self.shape.model_dump(mode="json"),
            "tower": tower and TowerShape.model_validate(tower, from_attributes=True).model_dump(),
            "inputs": vision and vision.inputs.model_dump(mode="json"),
            "text_only": self.text_only,
            "retrieval": self.retrieval and self.retrieval.model_dump(),
        }


def _layer_spec(config: DecoderConfig, layer: int) -> LayerSpec:
    if (sizes := config.delta_net) is None or layer not in sizes.layers:
        return _attention_spec(config, layer)
    tensors = (
        StateTensor(name=CONV_STATE, shape=sizes.conv_state_shape),
        StateTensor(name=MATRIX_STATE, shape=sizes.matrix_state_shape, always_f32=True),
    )
    return LayerSpec(mixer="gated_delta_net", rotary_channels=0, state=RecurrentState(tensors=tensors))


def _attention_spec(config: DecoderConfig, layer: int) -> LayerSpec:
    form, source = config.attention_form(layer), config.kv_source(layer)
    state: FullCache | WindowCache | SharedCache = FullCache()
    if source != layer:
        state = SharedCache(source=source)
    elif form.window:
        state = WindowCache(window=form.window, kv_heads=form.kv_heads, head_size=form.head_size)
    two_way = layer in config.two_way_layers
    return LayerSpec(mixer="attention", rotary_channels=form.rope.channels, state=state, two_way=two_way)


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]  # values of model_type in config.json
    read: "Callable[[Checkpoint], Blueprint]"
    inputs: type[Inputs] | None = None
    # Values of architectures in config.json, for checkpoints that have the model_type of another family.
    architectures: tuple[str, ...] = ()
    # For a target, the first compiler edition whose vision encoder is correct. Older folders get a warning.
    correct_from_edition: Mapping[Target, int] = field(default_factory=dict)
    # Describes its image inputs to onnxruntime-genai. None if no processor of that runtime fits.
    genai: "Callable[[Any], GenaiVision] | None" = None
    genai_text_type: str = "qwen2"
    retriever: RetrieverForm | None = None
    # For a model that was trained to read pages. Given its tokenizer, this is None for a general chat model.
    page_form: Callable[[Tokenizer], PageForm | None] | None = None
