"""A decoder's attention with fixed shapes, over a KV cache in blocks."""

from collections.abc import Sequence

import numpy as np

from foveal.architecture import DecoderConfig
from foveal.buckets import BLOCK
from foveal.graph.builder import FUSED, Graph, Value
from foveal.graph.shortcuts import Shortcut
from foveal.manifest import TUNED_HEAD_STEP, block_type, cache_names


class BlockAttention:
    """The graph only reads the cache. It gives the new keys and values as `entries`, for the host to store.

    Row r's earlier tokens lie in the blocks `block_table[r]`. `past_mask` is added to their scores, and
    `own_mask` to those among the new tokens. Heads that share a key head are further rows of its queries.
    """

    def __init__(self, g: Graph, config: DecoderConfig, layers: range) -> None:
        self._g, self._config, self._layers = g, config, layers
        self._batch, self._tokens = batch, tokens = g.size("batch"), g.size("tokens")
        context, step = g.size("context"), g.size("partition")
        table = g.input("block_table", np.int32, [batch, context // BLOCK])
        firsts = np.arange(config.kv_heads)[:, None, None] * g.size("blocks")  # each head has its own blocks
        table = g.op("Add", table, g.constant(firsts, np.int32))
        mask = g.input("past_mask", g.dtype, [1, batch, 1, context])
        rows = tokens * config.heads // config.kv_heads
        self._own_mask = g.input("own_mask", g.dtype, [rows, tokens]) if tokens > 1 else None
        self._partitions = [
            (
                g.reshape(g.slice(table, start // BLOCK, stop // BLOCK, axis=2), -1),
                g.slice(mask, start, stop, axis=3),
                stop - start,
            )
            for start in range(0, context, step)
            for stop in [min(start + step, context)]
        ]
        self._entries: list[Value] = []

    def __call__(self, layer: int, query: Value, key: Value, value: Value) -> Value:
        g, config = self._g, self._config
        query = g.times(query, config.attention_scale)
        query, key, value = map(self._by_head, (query, key, value))
        key, value = self._round_and_output(layer, key, value)
        shape = [config.kv_heads * g.size("blocks"), BLOCK, config.head_size]
        keys, values = (g.input(name, block_type(g.precision), shape) for name, _ in cache_names(layer))

        shares, results = [], []
        for index, (table, mask, length) in enumerate(self._partitions):
            scores = g.op("Add", self._times_blocks(query, keys, table, transposed=True), mask)
            if index == 0:  # the new tokens join the first partition
                new = g.op("FusedMatMul", query, key, domain=FUSED, transB=1)
                new = new if self._own_mask is None else g.op("Add", new, self._own_mask)
                scores = g.op("Concat", scores, new, axis=3)
            weights = g.op("Softmax", scores)
            past, *own = g.split(weights, length, self._tokens) if index == 0 else [weights]
            result = self._times_blocks(past, values, table, transposed=False)
            results.append(g.op("Add", result, g.op("MatMul", own[0], value)) if own else result)
            if len(self._partitions) > 1:
                shares.append(self._log_sum(scores, weights))

        x = self._join_partitions(results, shares) if shares else results[0]
        x = g.op("Transpose", g.reshape(x, config.kv_heads, self._batch, self._tokens, -1), perm=[1, 2, 0, 3])
        return g.reshape(x, self._batch, self._tokens, -1)

    def _by_head(self, x: Value) -> Value:
        """[batch, tokens, heads * size] to [key heads, batch, tokens * heads that share one, size]."""
        g, heads = self._g, self._config.kv_heads
        x = g.op("Transpose", g.reshape(x, self._batch, self._tokens, heads, -1), perm=[2, 0, 1, 3])
        return g.reshape(x, heads, self._batch, -1, self._config.head_size)

    def _round_and_output(self, layer: int, *pair: Value) -> list[Value]:
        """Round the new keys and values as the cache will, so it does not matter where a prompt is cut."""
        g, config = self._g, self._config
        rounded = [g.cast(g.cast(each, block_type(g.precision)), g.dtype) for each in pair]
        self._entries += rounded
        if layer == self._layers[-1]:
            shape = [len(self._entries) * config.kv_heads, self._batch, self._tokens, config.head_size]
            g.output("entries", g.op("Concat", *self._entries, axis=0), g.dtype, shape)
        return rounded

    def _times_blocks(self, x: Value, blocks: Value, table: Value, *, transposed: bool) -> Value:
        g, size = self._g, self._config.head_size
        held = g.cast(g.op("Gather", blocks, table), g.dtype)  # on any other axis, QNN gives wrong values
        held = g.reshape(held, self._config.kv_heads, self._batch, -1, size)
        y = g.op("FusedMatMul", x, held, domain=FUSED, transB=int(transposed))
        if g.quantised and self._tokens == 1 and size % TUNED_HEAD_STEP == 0:
            g.offer(Shortcut(y, "TableProduct", (x, blocks, table), {"transposed": int(transposed)}))
        return y

    def _log_sum(self, scores: Value, weights: Value) -> Value:
        """The log-sum-exp of the scores, which is the largest score less the log of the largest weight."""
        g, last = self._g, self._g.constant([3], np.int64)
        return g.op("Sub", g.op("ReduceMax", scores, last), g.op("Log", g.op("ReduceMax", weights, last)))

    def _join_partitions(self, results: Sequence[Value], log_sums: Sequence[Value]) -> Value:
        """Join the partitions' results, each weighted by its share of the softmax."""
        g = self._g
        shares = g.split(g.op("Softmax", g.op("Concat", *log_sums, axis=3)), *[1] * len(results))
        total, *others = (g.op("Mul", *pair) for pair in zip(results, shares, strict=True))
        for each in others:
            total = g.op("Add", total, each)
        return total
