"""Foveal's graphs, each inside one with the inputs and outputs that onnxruntime-genai expects."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from foveal import manifest
from foveal.architecture import DecoderConfig
from foveal.families.genai import GenaiVision
from foveal.graph.builder import Graph, Shape, Value
from foveal.graph.integers import Integers, sizes
from foveal.graph.nesting import inline, scan
from foveal.manifest import DecoderShape

_ALL = np.iinfo(np.int64).max


def vision(g: Graph, folder: Path, form: GenaiVision, width: int) -> None:
    features = scan(g, folder / manifest.VISION, form.feeds(g), over="pixel_values")
    g.output("image_features", g.reshape(features, -1, width), g.dtype, ["image_tokens", width])


def embedding(g: Graph, folder: Path, visual_ids: Sequence[int], width: int, vocabulary: int) -> None:
    ids = g.input("input_ids", np.int64, ["batch_size", "sequence_length"])
    features = g.input("image_features", g.dtype, ["image_tokens", width])
    matches = g.op("Equal", g.reshape(ids, -1, 1), g.constant(visual_ids, np.int64))
    rows = Integers(g, g.op("NonZero", matches))[0].reshape(-1, 1)
    # A decode step has no features, even if the model has just written a visual token.
    stop = ((sizes(g, features)[0] + sizes(g, ids)[1] - 1).op("Min", 1) * _ALL).reshape(1)
    rows = g.op("Slice", rows, g.constant([0], np.int64), stop)
    # This fails unless each visual token has features. Only a generator's first prompt gets any.
    rows = g.op(
        "Reshape",
        rows,
        g.op("Concat", sizes(g, features)[0].reshape(1), g.constant([1], np.int64), axis=0),
        allowzero=1,
    )
    g.explain(rows, "Each picture needs its tokens, and a later prompt with pictures needs a new generator")
    # The padding id lies past the table. An ended row may have it, but a padded prompt decodes wrongly there.
    known = Integers(g, ids).op("Min", (sizes(g, ids)[1] - 1).op("Min", 1) + (vocabulary - 1))
    same = g.op(
        "Gather",
        g.op("Range", *(g.constant(each, np.int64) for each in (0, vocabulary, 1))),
        known.reshape(-1),
    )
    g.explain(same, "The prompts of a batch need the same length, unless the export is text-only")
    feeds = {"input_ids": same, "features": features, "feature_rows": rows}
    merged = inline(g, folder / manifest.EMBEDDING, feeds)["inputs_embeds"]
    shape = g.op("Concat", sizes(g, ids).value, g.constant([width], np.int64), axis=0)
    g.output(
        "inputs_embeds", g.op("Reshape", merged, shape), g.dtype, ["batch_size", "sequence_length", width]
    )


def decoder(g: Graph, folder: Path, config: DecoderConfig, shape: DecoderShape, *, from_ids: bool) -> None:
    """Prompts of a batch are padded on the right, and only each one's last token gets logits."""
    step: list[int | str] = ["batch_size", "sequence_length"]
    if from_ids:
        feeds = {"input_ids": (first := g.input("input_ids", np.int64, step))}
    else:
        first = g.input("inputs_embeds", g.dtype, [*step, config.width * (1 + config.additions)])
        names = ["inputs_embeds", *(f"addition.{layer}" for layer in range(config.additions))]
        feeds = dict(zip(names, g.split(first, *[config.width] * len(names)), strict=True))
    mask = g.input("attention_mask", np.int64, ["batch_size", "total_sequence_length"])
    batch, tokens = sizes(g, first)[0], sizes(g, first)[1]
    lengths = Integers(g, g.op("ReduceSum", mask, g.constant([1], np.int64), keepdims=0))
    new_lengths = lengths.op("Min", tokens)
    pasts = _state_shapes(shape, "past_sequence_length")
    feeds |= {past: g.input(past, g.dtype, axes) for (past, _), axes in pasts.items()}
    if shape.is_recurrent:
        padding = tokens - new_lengths
        new_lengths += _require_zero(g, padding, "The prompts of a batch need the same length in this model")
        # Beam search reorders the KV cache, but not the recurrent state. It shows as several rows over a
        # cache that grows with each step, where a shared buffer has its full size from the start.
        keys, _ = manifest.cache_names(shape.cached_layers(range(shape.layers))[0])[0]
        growth = (sizes(g, mask)[1] - sizes(g, feeds[keys])[2]).op("Max", 0)
        advice = "This model cannot search with beams, and a batch needs past_present_share_buffer"
        new_lengths += _require_zero(g, growth * (batch - 1), advice)
    feeds |= {
        "position_ids": _positions(g, config.rope.axis_count, given_axes=not from_ids),
        "new_lengths": g.cast(new_lengths.value, np.int32),
        "last_indices": g.cast((lengths - 1).value, np.int32),
        "longest": g.cast(sizes(g, mask)[1].value, np.int32),
        "wanted": (batch.range() * tokens + new_lengths - 1).value,
    }

    outputs = inline(g, folder / manifest.DECODER, feeds)
    logits = g.reshape(outputs["logits"], -1, 1, config.vocabulary)
    g.output("logits", logits, np.float32, ["batch_size", 1, config.vocabulary])
    for (_, present), axes in _state_shapes(shape, "present_sequence_length").items():
        g.output(present, outputs[present], g.dtype, axes)


def _require_zero(g: Graph, counts: Integers, advice: str) -> Integers:
    """Zeros, from a look-up that fails with `advice` in its message if any of the counts is positive."""
    zeros = g.op("Gather", g.constant([0], np.int64), counts.value)
    g.explain(zeros, advice)
    return Integers(g, zeros)


def _state_shapes(shape: DecoderShape, length: str) -> dict[tuple[str, str], Shape]:
    """The shape of each KV cache and recurrent state, by the names of its input and its output."""
    layers = range(shape.layers)
    shapes: dict[tuple[str, str], Shape] = {
        names: ["batch_size", shape.kv_heads, length, shape.head_size]
        for layer in shape.cached_layers(layers)
        for names in manifest.cache_names(layer)
    }
    for layer, state in shape.recurrent_layers(layers).items():
        for tensor in state.tensors:
            shapes[manifest.state_names(layer, tensor.name)] = ["batch_size", *tensor.shape]
    return shapes


def _positions(g: Graph, axes: int, *, given_axes: bool) -> Value:
    """Text has the same position on every axis."""
    if axes > 1 and given_axes:
        return g.input("position_ids", np.int64, [axes, "batch_size", "sequence_length"])
    running = g.input("position_ids", np.int64, ["batch_size", "sequence_length"])
    return g.op("Expand", running, g.constant([axes, 1, 1], np.int64))
