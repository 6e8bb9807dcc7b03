"""Token embeddings, and the one merge that puts visual features among them."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from foveal.architecture import DecoderConfig, DecoderNames
from foveal.checkpoint.weight import Floats
from foveal.graph import quantize
from foveal.graph.builder import Graph, Value


def embedding(g: Graph, config: DecoderConfig, names: DecoderNames) -> None:
    """Row i of `features` replaces the embedding of token `feature_rows[i]`. There may be none.

    The decoder's additions follow the embedding in each row. They are zero for text.
    With fixed shapes there are as many features as tokens, and spare ones aim at rows past the last token.
    """
    tokens = _look_up(g, config, names, g.input("input_ids", np.int64, ["tokens"]))
    extra = config.width * config.additions
    scratch = g.size("tokens") if g.static else 0
    if extra or scratch:
        tokens = g.op("Pad", tokens, g.constant([0, 0, scratch, extra], np.int64))
    features = g.input("features", g.dtype, ["features", config.width + extra])
    rows = g.input("feature_rows", np.int64, ["features", 1])
    merged = g.op("ScatterND", tokens, rows, features)
    merged = g.times(g.slice(merged, 0, scratch, axis=0) if scratch else merged, config.multipliers.embedding)
    g.output("inputs_embeds", merged, g.dtype, ["tokens", config.width + extra])


def text_embedding(g: Graph, config: DecoderConfig, names: DecoderNames) -> Value:
    """The start of a decoder that takes token ids."""
    ids = g.input("input_ids", np.int64, ["batch", "tokens"])
    return g.times(_look_up(g, config, names, ids), config.multipliers.embedding)


def _look_up(g: Graph, config: DecoderConfig, names: DecoderNames, ids: Value) -> Value:
    table = g.tensors.take(names.table, config.vocabulary, config.width)
    if not g.quantised:
        stored = g.floats(table, np.float32 if g.precision == "f32" else np.float16)
        return g.cast(g.op("Gather", stored, ids), g.dtype)

    def chunks() -> Iterator[tuple[NDArray[np.int8], Floats]]:
        yield from map(quantize.to_rows, table.chunks())

    forms = (table.name, table.shape, np.int8), (f"{table.name}.scales", (table.shape[0], 1), np.float32)
    packed, scale = g.store(chunks(), *forms)
    rows = g.op("Mul", g.cast(g.op("Gather", packed, ids), np.float32), g.op("Gather", scale, ids))
    return g.cast(rows, g.dtype)
