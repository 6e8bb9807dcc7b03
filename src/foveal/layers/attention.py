"""A decoder's attention, as one fused operator over a contiguous KV cache."""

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
            scale=config.attention_scale,
        )
        for (_, name), cache in zip(cache_names(layer), present, strict=True):
            g.output(name, cache, g.dtype, shape)
        return attended
