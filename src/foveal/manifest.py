"""`foveal.json`: the contract between the compiler and the runtime."""

import json
import math
from bisect import bisect_right
from collections.abc import Mapping
from itertools import pairwise, product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from foveal.architecture import Drop
from foveal.buckets import Buckets, GraphSettings
from foveal.checksums import changed_files
from foveal.errors import FovealError, ModelError, explain
from foveal.layer_specs import FullCache, LayerSpec, RecurrentState, SharedCache, WindowCache
from foveal.options import Precision, Target
from foveal.paths import is_file
from foveal.placement import Placement, usual

# Format 2 adds static shapes and stages, 3 retrievers, and 4 layers with a recurrent state.
# Format 5 adds windows, shared caches, two-way pictures, per-layer embeddings, embedding models, and a
# checkpoint's own 4-bit codes.
# Export writes the oldest format that supports the model and the options used.
FORMAT = 5
EDITION = 11  # raise it when the compiler's output changes, so that cached folders are compiled again
MANIFEST = "foveal.json"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
VISION = "vision.onnx"
WIDE_VISION = "vision.f32.onnx"  # for CUDA: the same weights, with f32 activations
EMBEDDING = "embedding.onnx"
DECODER = "decoder.onnx"
TUNED_HEAD_STEP = 16  # a decoder has a `tuned` graph only if its head size is a multiple of this
GENAI_CONFIG = "genai_config.json"
GENAI_PROCESSOR = "processor_config.json"
GENAI_TOKENIZER = "tokenizer_config.json"

# Of layers, heads or the like. More than this is damage, and would hang.
Count = Annotated[int, Field(gt=0, le=1 << 14)]


def stage_file(index: int) -> str:
    """A decoder is cut where it drops visual tokens, and where it goes on to another device."""
    return f"decoder.{index}.onnx" if index else DECODER


def tuned(graph: Path, version: int = 3) -> Path:
    """The same graph for Foveal's CPU kernels. Raise the version when an operator's contract changes.

    A decoder has contiguous KV memory in version 1, and packed sequences over pages from version 2.
    From version 3, a vision encoder's codes are unsigned.
    """
    return graph.with_name(f"{graph.name}.kernels{version}")


def find_tuned(graph: Path) -> Path | None:
    """The newest version of `tuned` that the folder has."""
    return next(filter(Path.is_file, (tuned(graph, version) for version in (3, 2, 1))), None)


def ranking_file(drop: Drop) -> str:
    return f"ranking.{drop.layer}.onnx"


def cache_names(layer: int | str) -> list[tuple[str, str]]:
    """The decoder's input and output names for a layer's keys, then for its values."""
    return [(f"past_key_values.{layer}.{part}", f"present.{layer}.{part}") for part in ("key", "value")]


def cache_input(name: str, *, windowed: bool) -> str:
    """The name of a decoder's input that the layers with a window have apart from the others."""
    return f"window_{name}" if windowed else name


def state_names(layer: int | str, tensor: str) -> tuple[str, str]:
    """The decoder's input and output names for one tensor of a layer's recurrent state."""
    return f"past_key_values.{layer}.{tensor}", f"present.{layer}.{tensor}"


def block_type(precision: Precision) -> str:
    """Of a static folder's keys and values."""
    return "float32" if precision == "f32" else "float16"


def mask_value(in_f16: bool) -> float:
    """What a mask adds to a score that must not count. The usual -10,000 is within a real score's reach."""
    return -6e4 if in_f16 else -1e30


class DecoderShape(BaseModel):
    model_config = ConfigDict(frozen=True)

    vocabulary: PositiveInt
    width: PositiveInt
    layers: Count
    heads: Count
    kv_heads: Count
    head_size: Count
    context: PositiveInt
    mlp_width: NonNegativeInt = 0
    additions: NonNegativeInt = 0
    rope_steps: tuple[PositiveInt, ...] = ()  # a prompt longer than one takes the next rotary frequencies
    drops: tuple[Drop, ...] = ()
    has_experts: bool = False
    splits: tuple[PositiveInt, ...] = ()  # the first layer on each device after the first
    vector_width: NonNegativeInt = 0  # of a retriever, which gives a vector for each token and no logits
    layer_specs: tuple[LayerSpec, ...] = ()  # a folder without them has full attention in every layer
    layer_input_width: NonNegativeInt = 0  # of the per-layer embeddings, which follow each token's own

    @model_validator(mode="after")
    def _has_a_spec_for_each_layer(self) -> Self:
        if self.layer_specs and len(self.layer_specs) != self.layers:
            raise ValueError("it does not describe each of its layers")
        states = [spec.state for spec in self.layer_specs]
        if len({each for each in states if isinstance(each, WindowCache)}) > 1:
            raise ValueError("its layers have windows of several kinds")
        cached = {*self.cached_layers(range(self.layers)), *self.windowed_layers(range(self.layers))}
        if any(source >= layer or source not in cached for layer, source in self.shared_layers.items()):
            raise ValueError("a layer shares a KV cache that no earlier layer has")
        return self

    def cached_layers(self, layers: range) -> list[int]:
        """Those of `layers` that have a KV cache of the whole context."""
        specs = self.layer_specs
        return [layer for layer in layers if not specs or isinstance(specs[layer].state, FullCache)]

    def windowed_layers(self, layers: range) -> list[int]:
        """Those of `layers` that have a KV cache of their window alone."""
        specs = enumerate(self.layer_specs)
        return [layer for layer, spec in specs if layer in layers and isinstance(spec.state, WindowCache)]

    @property
    def window_cache(self) -> WindowCache | None:
        """What each of those layers keeps."""
        return next((spec.state for spec in self.layer_specs if isinstance(spec.state, WindowCache)), None)

    @property
    def shared_layers(self) -> dict[int, int]:
        """The layers that read another's KV cache, and whose that is."""
        states = enumerate(spec.state for spec in self.layer_specs)
        return {layer: state.source for layer, state in states if isinstance(state, SharedCache)}

    @property
    def has_two_way_pictures(self) -> bool:
        return any(spec.two_way for spec in self.layer_specs)

    @property
    def needs_snapshots(self) -> bool:
        """Whether a sequence's state cannot be cut to any length, so that prefixes must be saved in time."""
        return self.is_recurrent or self.window_cache is not None

    def recurrent_layers(self, layers: range) -> dict[int, RecurrentState]:
        """Those of `layers` that keep a recurrent state, and what each keeps."""
        states = {layer: spec.state for layer, spec in enumerate(self.layer_specs) if layer in layers}
        return {layer: state for layer, state in states.items() if isinstance(state, RecurrentState)}

    @property
    def is_recurrent(self) -> bool:
        return bool(self.recurrent_layers(range(self.layers)))

    @property
    def recurrent_values(self) -> int:
        """The number of values in one sequence's recurrent state, whatever its length."""
        return sum(state.values for state in self.recurrent_layers(range(self.layers)).values())

    @property
    def stages(self) -> list[range]:
        """The layers of each graph."""
        cuts = sorted({0, *(drop.layer for drop in self.drops), *self.splits, self.layers})
        return [range(*ends) for ends in pairwise(cuts)]

    def place_of(self, layer: int) -> int:
        """Which of the decoder's devices has it."""
        return bisect_right(self.splits, layer)

    @property
    def token_values(self) -> int:
        """The number of values that one token adds to the KV caches of the whole context."""
        return len(self.cached_layers(range(self.layers))) * 2 * self.kv_heads * self.head_size

    @property
    def window_values(self) -> int:
        """The same for the layers with a window, which keep only the latest tokens."""
        cache, count = self.window_cache, len(self.windowed_layers(range(self.layers)))
        return count * 2 * cache.kv_heads * cache.head_size if cache else 0

    @property
    def feature_width(self) -> int:
        """Of a visual token: its embedding, then each of its additions."""
        return self.width * (1 + self.additions)


class TowerShape(BaseModel):
    model_config = ConfigDict(frozen=True)

    width: PositiveInt
    mlp_width: PositiveInt
    layers: NonNegativeInt  # 0 if the patches are only embedded
    gated: bool


class PooledPrompts(BaseModel):
    """What an embedding model's chat template writes around any instruction and any input."""

    model_config = ConfigDict(frozen=True)

    instructions: dict[str, str]  # the model's own, for a "query", a "document" and any other "input"
    before_instruction: str
    before_input: str
    after_input: str
    picture: str  # its placeholder, with any markers

    def before(self, instruction: str) -> str:
        return self.before_instruction + instruction + self.before_input


class RetrievalPrompts(BaseModel):
    """A retriever's whole prompts. It uses no chat template."""

    model_config = ConfigDict(frozen=True)

    page: str  # with a picture's placeholder
    before_query: str
    after_query: str
    pooled: PooledPrompts | None = None  # of a model whose last token gives the one vector of an input


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: int
    source: str
    revision: str
    family: str
    precision: Precision
    target: Target
    parameters: int
    decoder: DecoderShape
    inputs: dict[str, Any] | None  # the family's preprocessing; None for a text-only model
    special_tokens: dict[str, str]  # variables of the chat template, such as bos_token
    stop_token_ids: tuple[int, ...]
    sampling: dict[str, int | float]  # the checkpoint's defaults
    files: dict[str, int]  # every other file of the folder, and its size in bytes
    # A stored folder may lack these, and the fields of DecoderShape that have defaults.
    tower: TowerShape | None = None
    fingerprint: str | None = None  # of the checkpoint's weights
    checksums: dict[str, str] = {}  # SHA-256 of each of the files
    edition: int = 0
    text_only: bool = False  # the decoder is the only graph, and takes token ids
    placement: Placement | None = None  # None for the target's usual one
    buckets: Buckets | None = None
    graphs: dict[str, GraphSettings] = {}  # of a static folder, by file
    retrieval: RetrievalPrompts | None = None
    base: str | None = None  # of an adapter, if the user chose it: a hub id, or a directory's name
    calibrated: bool = False  # the decoder's layers were rounded to suit the model's own samples
    quantisation: dict[str, Any] | None = None  # what became of a quantised checkpoint's weights

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.default_placement.stages) != len(self.decoder.splits) + 1:
            raise ValueError("its placement does not have a device for each stage")
        if bool(self.retrieval) != bool(self.decoder.vector_width):
            raise ValueError("it has only some of a retriever's settings")
        if fixed := self.buckets:
            decoded = () if self.retrieval else fixed.batch_sizes
            steps = [(1, fixed.prefill_chunk), *((size, 1) for size in decoded)]
            wanted = set(product(range(len(self.decoder.stages)), steps, fixed.context_buckets))
            held = {(g.stage, (g.batch, g.tokens), g.context) for g in self.graphs.values() if g.context}
            if held != wanted or set(self.graphs) != {name for name in self.files if name.endswith(".onnx")}:
                raise ValueError("its graphs are not those of its buckets")
        return self

    @property
    def default_placement(self) -> Placement:
        return self.placement or usual(self.target)

    @property
    def context(self) -> int:
        return min([self.decoder.context, *(self.buckets.context_buckets[-1:] if self.buckets else ())])

    @property
    def most_patches(self) -> float:
        """In one pass of the tower."""
        return max((each.rows or 0 for each in self.graphs.values() if each.padded), default=math.inf)

    @property
    def editable(self) -> tuple[str, ...]:
        """Settings for another runtime, which Foveal never reads."""
        return (GENAI_CONFIG, GENAI_PROCESSOR, GENAI_TOKENIZER) if self.target == "genai" else ()

    @property
    def sees(self) -> bool:
        return self.inputs is not None and not self.text_only

    @property
    def identity(self) -> str:
        """The same for every precision and target of one model."""
        return self.fingerprint or self.revision

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")


def is_folder(path: Path) -> bool:
    return is_file(path / MANIFEST)


def check_format(name: Path | str, stated: int, newest: int, refusal: type[FovealError]) -> None:
    if stated > newest:
        raise refusal(
            f"{name} has format {stated}, and this version of Foveal reads up to {newest}. Upgrade Foveal."
        )


def read_versioned(path: Path, newest: int, refusal: type[FovealError]) -> Any:
    """The JSON that describes a folder, unless a later Foveal wrote it."""
    data = json.loads(path.read_bytes())
    if isinstance(data, dict) and isinstance(data.get("format"), int):
        check_format(path.parent, data["format"], newest, refusal)
    return data


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        return Manifest.model_validate(read_versioned(path, FORMAT, ModelError))
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is damaged: {explain(error)}. Delete the folder and export it again."
        ) from error


def damaged_files(folder: Path, manifest: Manifest, *, rehash: bool = False) -> dict[str, str]:
    """What is wrong with each file that is not as it was compiled, by its name.

    A file that matched its checksum before, and shows no sign of a change, is read only with `rehash`.
    """
    sizes = {name: size for name, size in manifest.files.items() if name not in manifest.editable}
    faults = {}
    for name, size in sizes.items():
        if not is_file(folder / name):
            faults[name] = "is missing"
        elif (found := (folder / name).stat().st_size) != size:
            faults[name] = f"is damaged: it has {found:,} bytes, but {size:,} were written"
    if faults and not rehash:
        return faults
    checksums = {name: each for name, each in manifest.checksums.items() if name in sizes.keys() - faults}
    changed = changed_files(folder, checksums, rehash=rehash)
    return faults | dict.fromkeys(changed, f"is damaged: its SHA-256 is not the one in {MANIFEST}")


def read_whole_folder(folder: Path) -> Manifest:
    """The manifest of a folder in which no file is missing, cut short or changed."""
    manifest = read_manifest(folder)
    if faults := damaged_files(folder, manifest):
        raise ModelError(
            f"{describe_damage(folder, faults)} Copy the whole folder again, or export it again."
        )
    return manifest


def describe_damage(folder: Path, faults: Mapping[str, str]) -> str:
    """The result of `damaged_files`, in sentences."""
    first, *others = faults
    more = f" Also damaged or missing: {', '.join(others):.300}." if others else ""
    return f"{folder / first} {faults[first]}.{more}"
