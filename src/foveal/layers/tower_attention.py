"""A vision encoder's attention: over a whole image, or inside each of its windows."""

import math
from collections.abc import Callable

import numpy as np

from foveal.graph.builder import FUSED, Graph, Value
from foveal.manifest import mask_value

_QUERIES_AT_ONCE = 1024  # masked attention stores its scores, so this limits their memory

# Takes the query, the key, the value, the number of heads and the width.
WindowAttention = Callable[[Value, Value, Value, int, int], Value]


def padding_mask(g: Graph) -> Value | None:
    """The mask that hides the patches which pad an image to a fixed shape. None if shapes are dynamic."""
    if not g.static:
        return None
    g.settings["padded"] = True
    return g.input("patch_mask", g.dtype, [1, 1, 1, "patches"])


def full_attention(
    g: Graph, query: Value, key: Value, value: Value, heads: int, padding: Value | None = None
) -> Value:
    if not g.static:
        return g.op("MultiHeadAttention", query, key, value, domain=FUSED, num_heads=heads)
    if padding is None:
        return _standard(g, heads, query, key, value)
    patches, pieces = g.size("patches"), []
    for start in range(0, patches, _QUERIES_AT_ONCE):
        count = min(_QUERIES_AT_ONCE, patches - start)
        mask = g.op("Expand", padding, g.constant([1, 1, count, patches], np.int64))
        pieces.append(_standard(g, heads, g.slice(query, start, start + count, axis=1), key, value, mask))
    return g.op("Concat", *pieces, axis=1)


def _standard(g: Graph, heads: int, *inputs: Value) -> Value:
    return g.op("Attention", *inputs, q_num_heads=heads, kv_num_heads=heads)


def window_attention(g: Graph, patches: int) -> WindowAttention:
    """Attention inside windows of at most `patches` patches. Its cost is linear in the number of windows."""
    return _packed_windows(g, patches) if g.static else _batched_windows(g, patches)


def _batched_windows(g: Graph, patches: int) -> WindowAttention:
    """Each window is a row of a batch.

    `window_rows` lists each window's patches with padding, and `window_lengths` says how many are real.
    `window_places` gives each patch's index in the flattened `window_rows`.
    """
    rows = g.input("window_rows", np.int64, ["windows", patches])
    lengths = g.input("window_lengths", np.int32, ["windows"])
    places = g.input("window_places", np.int64, [1, "patches"])

    def attend(query: Value, key: Value, value: Value, heads: int, width: int) -> Value:
        windows = [g.op("Gather", g.reshape(x, -1, width), rows) for x in (query, key, value)]
        form = {"num_heads": heads, "mask_filter_value": mask_value(g.dtype == np.float16)}
        attended = g.op("MultiHeadAttention", *windows, None, lengths, domain=FUSED, **form)
        return g.op("Gather", g.reshape(attended, -1, width), places)

    return attend


def _packed_windows(g: Graph, patches: int) -> WindowAttention:
    """For fixed shapes, the windows are packed end to end and cut into runs of equal length.

    Any window that overlaps a run lies within that run and its two neighbours, so those three supply the
    run's keys. The padding therefore does not depend on the image's aspect ratio.
    """
    g.settings["window"] = patches
    runs = math.ceil(g.size("patches") / patches)
    queries = g.input("window_queries", np.int32, [runs, patches])
    keys = g.input("window_keys", np.int32, [runs, 3 * patches])
    mask = g.input("window_mask", g.dtype, [runs, 1, patches, 3 * patches])
    places = g.input("window_places", np.int32, [1, "patches"])

    def attend(query: Value, key: Value, value: Value, heads: int, width: int) -> Value:
        picks = zip((query, key, value), (queries, keys, keys), strict=True)
        attended = _standard(
            g, heads, *(g.op("Gather", g.reshape(x, -1, width), at) for x, at in picks), mask
        )
        return g.op("Gather", g.reshape(attended, -1, width), places)

    return attend
