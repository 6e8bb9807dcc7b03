"""A decoder's attention with dynamic shapes, over a contiguous KV cache."""

from functools import cache
from typing import Any

import numpy as np

from foveal.architecture import AttentionForm, DecoderConfig
from foveal.graph.builder import FUSED, Graph, Value
from foveal.manifest import cache_input, cache_names


class CachedAttention:
    """Causal attention as one fused operator, which appends to the cache in place.

    Each row of the batch has its own length. `new_lengths` of its tokens are real and the rest are
    padding; 0 marks an idle row. `last_indices` is its cache's length after the run, less one. Layers with
    a window have lengths of their own, because the runtime drops old tokens from the start of their caches.

    A layer that shares a cache is given the keys and values of its source, and writes them there again.
    """

    def __init__(self, g: Graph, config: DecoderConfig) -> None:
        self._g, self._config = g, config
        self._input = cache(g.input)  # each is declared when the first layer needs it
        self._new_lengths = g.input("new_lengths", np.int32, ["batch"])

    def __call__(self, layer: int, query: Value, key: Value, value: Value) -> Value:
        g, config, form = self._g, self._config, self._config.attention_form(layer)
        windowed = form.window is not None
        last_indices = self._input(cache_input("last_indices", windowed=windowed), np.int32, ("batch",))
        longest = self._input(cache_input("longest", windowed=windowed), np.int32, ())
        shape = ("batch", form.kv_heads, cache_input("capacity", windowed=windowed), form.head_size)
        past = [self._input(name, g.dtype, shape) for name, _ in cache_names(config.kv_source(layer))]
        unused = [None] * 9  # built-in rotary, biases, sinks, cache scales and norms
        window: dict[str, Any] = {"local_window_size": form.window} if windowed else {}
        attended, keys, values = g.ops(
            "GroupQueryAttention",
            *(query, key, value, *past, last_indices, longest, *unused, self._new_lengths),
            count=3,
            domain=FUSED,
            num_heads=config.heads,
            kv_num_heads=form.kv_heads,
            scale=config.attention_scale,
            **window,
        )
        for (_, name), present in zip(cache_names(layer), (keys, values), strict=True):
            g.output(name, present, g.dtype, shape)
        if layer not in config.two_way_layers:
            return attended
        both = g.op("Concat", attended, self._two_way(query, keys, values, form), axis=1)
        return g.op("Gather", both, self._input("two_way_order", np.int64, ("tokens",)), axis=1)

    def _two_way(self, query: Value, keys: Value, values: Value, form: AttentionForm) -> Value:
        """The attention of the visual tokens once more, now that the cache holds their whole picture.

        `two_way_rows` are those tokens, of which a decode step has none. `two_way_keys` are the places in the
        cache that they look at, under `two_way_mask`. `two_way_order` then picks each token's result.
        """
        g, heads, windowed = self._g, self._config.heads, form.window is not None
        name, mask_name = (cache_input(each, windowed=windowed) for each in ("two_way_keys", "two_way_mask"))
        rows = self._input("two_way_rows", np.int64, ("two_way_rows",))
        places = self._input(name, np.int64, (1, name))  # the first axis serves the heads that share a key
        mask = self._input(mask_name, g.dtype, ("two_way_rows", name))
        query = g.op(
            "Mul", g.op("Gather", query, rows, axis=1), g.constant(self._config.attention_scale, g.dtype)
        )
        query = g.reshape(query, 0, 0, form.kv_heads, heads // form.kv_heads, form.head_size)
        query = g.op("Transpose", query, perm=[0, 2, 3, 1, 4])  # [batch, key heads, group, rows, size]
        keys, values = (g.op("Gather", each, places, axis=2) for each in (keys, values))
        scores = g.op("MatMul", query, g.op("Transpose", keys, perm=[0, 1, 2, 4, 3]))
        x = g.op("MatMul", g.op("Softmax", g.op("Add", scores, mask)), values)
        return g.reshape(g.op("Transpose", x, perm=[0, 3, 1, 2, 4]), 0, 0, heads * form.head_size)
