"""Token embeddings, and the one merge that puts visual features among them."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from foveal.architecture import DecoderConfig, DecoderNames
from foveal.checkpoint.weight import Floats, Weight
from foveal.graph import quantize
from foveal.graph.builder import Graph, Value


def embedding(g: Graph, config: DecoderConfig, names: DecoderNames) -> None:
    """Row i of `features` replaces the embedding of token `feature_rows[i]`. There may be none.

    The decoder's additions follow the embedding in each row. They are zero for text. Any per-layer
    embeddings come last.
    With fixed shapes there are as many features as tokens, and spare ones aim at rows past the last token.
    """
    ids = g.input("input_ids", np.int64, ["tokens"])
    tokens = _of_text(g, config, names, ids)
    extra = config.width * config.additions
    scratch = g.size("tokens") if g.static else 0
    if extra or scratch:
        tokens = g.op("Pad", tokens, g.constant([0, 0, scratch, extra], np.int64))
    features = g.input("features", g.dtype, ["features", config.width + extra])
    rows = g.input("feature_rows", np.int64, ["features", 1])
    merged = g.op("ScatterND", tokens, rows, features)
    merged = g.times(g.slice(merged, 0, scratch, axis=0) if scratch else merged, config.multipliers.embedding)
    if config.layer_inputs:
        visual_ids = g.op(
            "Expand", g.constant(config.layer_inputs.visual_token, np.int64), g.op("Shape", rows, end=1)
        )
        by_layer = layer_embeddings(g, config, names, g.op("ScatterND", ids, rows, visual_ids))
        merged = g.op("Concat", merged, g.reshape(by_layer, -1, config.layer_input_width), axis=1)
    g.output("inputs_embeds", merged, g.dtype, ["tokens", config.width + extra + config.layer_input_width])


def text_embedding(g: Graph, config: DecoderConfig, names: DecoderNames, ids: Value) -> Value:
    """The start of a decoder that takes token ids."""
    return g.times(_of_text(g, config, names, ids), config.multipliers.embedding)


def layer_embeddings(g: Graph, config: DecoderConfig, names: DecoderNames, ids: Value) -> Value:
    """[*ids, layers, width]. When it is quantised, each layer's vector has a scale of its own."""
    assert config.layer_inputs is not None
    shape = (config.layer_inputs.vocabulary, config.layers, config.layer_inputs.width)
    table = g.tensors.take(f"{names.body}.embed_tokens_per_layer.weight", shape[0], config.layer_input_width)
    return _look_up(g, table.map(lambda rows: rows.reshape(-1, *shape[1:]), shape), ids)


def _of_text(g: Graph, config: DecoderConfig, names: DecoderNames, ids: Value) -> Value:
    table = g.tensors.take(names.table, config.vocabulary, config.width)
    return g.times(_look_up(g, table, ids), config.multipliers.text_embedding)


def _look_up(g: Graph, table: Weight, ids: Value) -> Value:
    if not g.quantised:
        stored = g.floats(table, np.float32 if g.precision == "f32" else np.float16)
        return g.cast(g.op("Gather", stored, ids), g.dtype)

    def chunks() -> Iterator[tuple[NDArray[np.int8], Floats]]:
        yield from map(quantize.to_rows, table.chunks())

    forms = (table.name, table.shape, np.int8), (f"{table.name}.scales", (*table.shape[:-1], 1), np.float32)
    packed, scale = g.store(chunks(), *forms)
    rows = g.op("Mul", g.cast(g.op("Gather", packed, ids), np.float32), g.op("Gather", scale, ids))
    return g.cast(rows, g.dtype)
