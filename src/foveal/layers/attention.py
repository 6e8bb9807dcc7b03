"""Attention: causal over a KV cache for decoders, and over a whole picture or its windows for towers."""

import numpy as np

from foveal.architecture import DecoderConfig
from foveal.graph.builder import FUSED, Graph, Value
from foveal.manifest import cache_names


class CachedAttention:
    """Causal attention that appends to the cache in place.

    Each row of the batch has its own length. `new_lengths` of its tokens are real and the rest are
    padding; 0 marks an idle row. `last_indices` is its cache's length after the run, less one.
    """

    def __init__(self, g: Graph, config: DecoderConfig) -> None:
        self._g = g
        self._config = config
        self._new_lengths = g.input("new_lengths", np.int32, ["batch"])
        self._last_indices = g.input("last_indices", np.int32, ["batch"])
        self._longest = g.input("longest", np.int32, [])

    def __call__(self, layer: int, query: Value, key: Value, value: Value) -> Value:
        g, config = self._g, self._config
        shape: list[int | str] = ["batch", config.kv_heads, "capacity", config.head_size]
        past = [g.input(name, g.dtype, shape) for name, _ in cache_names(layer)]
        unused = [None] * 9  # built-in rotary, biases, sinks, cache scales and norms
        attended, *present = g.ops(
            "GroupQueryAttention",
            *(query, key, value, *past, self._last_indices, self._longest, *unused, self._new_lengths),
            count=3,
            domain=FUSED,
            num_heads=config.heads,
            kv_num_heads=config.kv_heads,
            scale=config.multipliers.attention or config.head_size**-0.5,
        )
        for (_, name), cache in zip(cache_names(layer), present, strict=True):
            g.output(name, cache, g.dtype, shape)
        return attended


def full_attention(g: Graph, query: Value, key: Value, value: Value, heads: int) -> Value:
    return g.op("MultiHeadAttention", query, key, value, domain=FUSED, num_heads=heads)


class WindowAttention:
    """Attention inside windows. Each is a row of a batch, so the cost grows with their number alone.

    `window_rows` lists the patches of each window, and the first `window_lengths` of them count.
    `window_places` says where each patch lies in that list.
    """

    def __init__(self, g: Graph, patches: int) -> None:
        self._g = g
        self._rows = g.input("window_rows", np.int64, ["windows", patches])
        self._lengths = g.input("window_lengths", np.int32, ["windows"])
        self._places = g.input("window_places", np.int64, [1, "patches"])

    def __call__(self, query: Value, key: Value, value: Value, heads: int, width: int) -> Value:
        g = self._g
        windows = [g.op("Gather", g.reshape(x, -1, width), self._rows) for x in (query, key, value)]
        never = (
            -6e4 if g.dtype == np.float16 else -1e30
        )  # the default, -10,000, is within a real score's reach
        attended = g.op(
            "MultiHeadAttention",
            *(*windows, None, self._lengths),
            domain=FUSED,
            num_heads=heads,
            mask_filter_value=never,
        )
        return g.op("Gather", g.reshape(attended, -1, width), self._places)
