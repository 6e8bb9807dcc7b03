"""How much memory a model and a request take, from their sizes alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

from foveal.manifest import EMBEDDING, VISION, DecoderShape, Manifest, TowerShape, stage_file
from foveal.options import Device, Precision
from foveal.prompt.inputs import Layout
from foveal.runtime.devices.backend import Backend
from foveal.runtime.state.memory import window_of

_PROCESS_BYTES = 200 << 20  # Python, the libraries, and a tokenizer of up to `_USUAL_VOCABULARY` tokens
_USUAL_VOCABULARY = 152_064
_TOKEN_BYTES = 2300  # for each further token, with its merges, while the tokenizer is read
# A CPU widens f16 weights, and keeps a sum beside each block of quantised ones.
_REPACKED: dict[Precision, float] = {"f32": 1, "f16": 2, "int8": 1.1, "int4": 1.2}


@dataclass(frozen=True)
class Footprint:
    """Of one request, in bytes. ONNX Runtime keeps what a graph has once used, so the parts add up."""

    kv_cache: int
    recurrent_state: int
    features: int
    tower: int
    prefill: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


def request_footprint(
    decoder: DecoderShape,
    tower: TowerShape | None,
    backend: type[Backend],
    token_bytes: int,
    tokens: int,
    layouts: Sequence[Layout],
    window_bytes: int = 0,
) -> Footprint:
    """`tokens` counts the prompt and the longest answer.

    Each takes `token_bytes` of the KV cache, and the latest take `window_bytes` more.
    """
    window = window_of(decoder, backend.prefill_chunk)
    size = backend.dtype.itemsize
    patches = max((layout.patches for layout in layouts), default=0)
    # The values that are alive at once for each row, at the widest point of a block.
    tower_row = 0 if tower is None else 10 * tower.width + (5 if tower.gated else 2) * tower.mlp_width
    prefill_row = 12 * decoder.feature_width + 8 * decoder.mlp_width + 4 * decoder.layer_input_width
    return Footprint(
        kv_cache=tokens * token_bytes + (min(tokens, window.most_tokens) * window_bytes if window else 0),
        recurrent_state=4 * decoder.recurrent_values if tokens else 0,
        features=sum(layout.tokens for layout in layouts) * decoder.feature_width * size,
        tower=patches * tower_row * size,
        prefill=min(tokens, window.longest_step if window else backend.prefill_chunk) * prefill_row * size,
    )


def process_bytes(decoder: DecoderShape) -> int:
    return _PROCESS_BYTES + max(0, decoder.vocabulary - _USUAL_VOCABULARY) * _TOKEN_BYTES


def weight_bytes(
    files: Mapping[str, int], precision: Precision, device: Device, decoder: DecoderShape
) -> int:
    """Resident once the graphs have run. In main memory the table stays mapped, and few rows are read."""
    data = {name: size for name, size in files.items() if name.endswith(".data")}
    if device == "cuda":
        return sum(data.values())
    stored = sum(size for name, size in data.items() if not name.startswith(EMBEDDING))
    if not any(name.startswith(EMBEDDING) for name in files):  # the decoder's file holds the table
        stored -= (
            decoder.vocabulary
            * (decoder.width + decoder.layer_input_width)
            * {"f32": 4, "f16": 2}.get(precision, 1)
        )
    return int(stored * _REPACKED[precision])


def loaded_files(manifest: Manifest) -> dict[str, int]:
    """Their sizes. Each graph of a static folder takes its own copy of the weights that it reads."""
    copies = Counter(
        VISION if each.kind == "vision" else stage_file(each.stage)
        for each in manifest.graphs.values()
        if each.kind != "embedding"
    )
    return {name: size * copies.get(name.removesuffix(".data"), 1) for name, size in manifest.files.items()}
