"""A decoder's attention: its projections, norms, rotary positions and gate, around a KV cache."""

from collections.abc import Sequence

import numpy as np

from foveal.architecture import DecoderConfig, DecoderNames
from foveal.checkpoint.weight import Weight
from foveal.graph.builder import FUSED, Graph, Value
from foveal.layers.channel_sizes import mixer_input_sizes
from foveal.layers.linear import Role, linear, normed_product, stacked
from foveal.layers.mixers.block_attention import BlockAttention
from foveal.layers.residual import Residual, head_norm
from foveal.layers.rotary import angles, rotate
from foveal.manifest import cache_names


class Attention:
    """Declares the inputs that a graph's attention layers share. Each call then builds one of the layers."""

    def __init__(self, g: Graph, config: DecoderConfig, names: DecoderNames, layers: range) -> None:
        self._g, self._config, self._names = g, config, names
        self._angles = angles(g, "position_ids", ["batch", "tokens"], config.rope)
        self._attend = BlockAttention(g, config, layers) if g.static else CachedAttention(g, config)

    def __call__(self, stream: Residual, layer: int) -> Value:
        g, config, names = self._g, self._config, self._names
        name = f"{names.layer(layer)}.{names.attention}"
        g.tensors.skip(f"{name}.rotary_emb.inv_freq")  # early Llama checkpoints saved this derived buffer
        query, key, value = self._project(stream, layer, name)
        query, gate = self._split_off_gate(query) if config.attention_gate else (query, None)
        if config.head_norms:
            query = self._head_norm(query, f"{name}.q_norm", config.heads)
            key = self._head_norm(key, f"{name}.k_norm", config.kv_heads)
        part = config.rope.channels if config.rope.channels < config.head_size else None
        query, key = rotate(g, query, key, self._angles, config.heads, config.kv_heads, part)
        x = self._attend(layer, query, key, value)
        if gate is not None:
            x = g.op("Mul", x, g.op("Sigmoid", gate))
        output, width = f"{name}.{names.output}", config.heads * config.head_size
        return linear(g, x, output, width, config.width, bias=config.output_bias, role=Role.DECODER)

    def _project(self, stream: Residual, layer: int, name: str) -> Sequence[Value]:
        """The queries with any gates, the keys and the values, from one product."""
        g, config = self._g, self._config
        wide = config.heads * config.head_size * (2 if config.attention_gate else 1)
        narrow = config.kv_heads * config.head_size
        outputs = {f"{name}.q_proj": wide, f"{name}.k_proj": narrow, f"{name}.v_proj": narrow}
        if self._names.fused_qkv:
            outputs = {f"{name}.{self._names.fused_qkv}": wide + 2 * narrow}
        weight, bias = stacked(g, outputs, config.width, bias=config.qkv_bias)
        if config.rotates_neighbours:
            assert not (config.head_norms or config.attention_gate), "those would need the new order too"
            weight, bias = self._evens_then_odds(weight), bias and self._evens_then_odds(bias)
        norm = f"{self._names.layer(layer)}.{self._names.attention_norm}"
        sizes = mixer_input_sizes(g, stream, layer, config, self._names)
        x = normed_product(g, stream, norm, weight, bias, Role.SENSITIVE, sizes)
        return g.split(x, wide, narrow, narrow)

    def _evens_then_odds(self, weight: Weight) -> Weight:
        """Reorders each query and key head, so that rotating by halves pairs the channels 2i and 2i + 1."""
        config, rotating = self._config, self._config.rope.channels
        order = np.arange(weight.shape[0]).reshape(-1, config.head_size)
        heads = order[: config.heads + config.kv_heads]
        heads[:, :rotating] = heads[:, [*range(0, rotating, 2), *range(1, rotating, 2)]]
        return Weight(weight.name, weight.shape, lambda: iter([weight.whole()[order.ravel()]]))

    def _split_off_gate(self, both: Value) -> tuple[Value, Value]:
        """Each head has its query and then its gate."""
        g, heads, size = self._g, self._config.heads, self._config.head_size
        query, gate = g.split(g.reshape(both, 0, 0, heads, 2 * size), size, size)
        return g.reshape(query, 0, 0, heads * size), g.reshape(gate, 0, 0, heads * size)

    def _head_norm(self, x: Value, name: str, heads: int) -> Value:
        config = self._config
        return head_norm(self._g, x, name, heads, config.head_size, config.norm_eps, config.gain_offset)


class CachedAttention:
    """Causal attention as one fused operator, which appends to a contiguous KV cache in place.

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
