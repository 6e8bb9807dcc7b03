"""A decoder's attention: its projections, norms, rotary positions and gate, around a KV cache."""

from functools import cache, partial

import numpy as np

from foveal.architecture import AttentionForm, DecoderConfig, DecoderNames
from foveal.checkpoint.weight import Weight
from foveal.graph.builder import Graph, Value
from foveal.layers.channel_sizes import mixer_input_sizes
from foveal.layers.linear import Role, linear, normed_product, stacked
from foveal.layers.mixers.block_attention import BlockAttention
from foveal.layers.mixers.cached_attention import CachedAttention
from foveal.layers.residual import Residual, head_norm
from foveal.layers.rotary import Angles, angles, angles_at, rotated
from foveal.layers.wanted import only_wanted


class Attention:
    """Declares the inputs that a graph's attention layers share. Each call then builds one of the layers."""

    def __init__(self, g: Graph, config: DecoderConfig, names: DecoderNames, layers: range) -> None:
        self._g, self._config, self._names = g, config, names
        first = angles(g, "position_ids", ["batch", "tokens"], config.rope)
        self._angles = {False: first}  # by whether the layer has a window
        if config.windows:
            assert first.positions is not None, "fixed shapes have no windows"
            self._angles[True] = angles_at(g, first.positions, config.windows.form.rope)
        self._only_wanted = cache(partial(only_wanted, g))
        self._attend = BlockAttention(g, config, layers) if g.static else CachedAttention(g, config)
        self._keys_and_values: dict[int, tuple[Value, Value]] = {}

    def __call__(self, stream: Residual, layer: int) -> Value:
        g, config, names = self._g, self._config, self._names
        name = f"{names.layer(layer)}.{names.attention}"
        form, source = config.attention_form(layer), config.kv_source(layer)
        g.tensors.skip(f"{name}.rotary_emb.inv_freq")  # early Llama checkpoints saved this derived buffer
        query, *others = self._project(stream, layer, name, form)
        query, gate = self._split_off_gate(query, form) if config.attention_gate else (query, None)
        by = self._angles[form.window is not None]
        if source == layer:
            self._keys_and_values[layer] = self._key_and_value(others[0], others[-1], name, form, by)
            query_angles = by.queries
        else:
            query_angles = tuple(map(self._only_wanted, by.queries))
        query = self._rotated(query, f"{name}.q_norm", config.heads, form, query_angles)
        x = self._attend(layer, query, *self._keys_and_values[source])
        if gate is not None:
            x = g.op("Mul", x, g.op("Sigmoid", gate))
        output, width = f"{name}.{names.output}", config.heads * form.head_size
        return linear(g, x, output, width, config.width, bias=config.output_bias, role=Role.DECODER)

    def _project(self, stream: Residual, layer: int, name: str, form: AttentionForm) -> list[Value]:
        """From one product: the queries with any gates, and the keys and the values if the layer has them."""
        g, config = self._g, self._config
        wide = config.heads * form.head_size * (2 if config.attention_gate else 1)
        outputs = {f"{name}.q_proj": wide}
        if config.kv_source(layer) == layer:
            own = ["k_proj"] if form.value_is_key else ["k_proj", "v_proj"]
            outputs |= {f"{name}.{each}": form.kv_heads * form.head_size for each in own}
        else:  # some checkpoints store these all the same
            for unused in ("k_proj.weight", "k_proj.bias", "v_proj.weight", "v_proj.bias", "k_norm.weight"):
                g.tensors.skip(f"{name}.{unused}")
        widths = list(outputs.values())
        if self._names.fused_qkv:
            outputs = {f"{name}.{self._names.fused_qkv}": sum(widths)}
        weight, bias = stacked(g, outputs, config.width, bias=config.qkv_bias)
        if config.rotates_neighbours:
            assert not (config.head_norms or config.attention_gate), "those would need the new order too"
            weight, bias = self._evens_then_odds(weight, form), bias and self._evens_then_odds(bias, form)
        norm = f"{self._names.layer(layer)}.{self._names.attention_norm}"
        sizes = mixer_input_sizes(g, stream, layer, config, self._names)
        x = normed_product(g, stream, norm, weight, bias, Role.SENSITIVE, sizes)
        return list(g.split(x, *widths)) if len(widths) > 1 else [x]

    def _evens_then_odds(self, weight: Weight, form: AttentionForm) -> Weight:
        """Reorders each query and key head, so that rotating by halves pairs the channels 2i and 2i + 1."""
        rotating, order = form.rope.channels, np.arange(weight.shape[0]).reshape(-1, form.head_size)
        heads = order[: self._config.heads + form.kv_heads]
        heads[:, :rotating] = heads[:, [*range(0, rotating, 2), *range(1, rotating, 2)]]
        return weight.reorder_rows(order.ravel())

    def _split_off_gate(self, both: Value, form: AttentionForm) -> tuple[Value, Value]:
        """Each head has its query and then its gate."""
        g, heads, size = self._g, self._config.heads, form.head_size
        query, gate = g.split(g.reshape(both, 0, 0, heads, 2 * size), size, size)
        return g.reshape(query, 0, 0, heads * size), g.reshape(gate, 0, 0, heads * size)

    def _key_and_value(
        self, key: Value, value: Value, name: str, form: AttentionForm, by: Angles
    ) -> tuple[Value, Value]:
        if self._config.value_norm:
            value = head_norm(self._g, value, None, form.kv_heads, form.head_size, self._config.norm_eps)
        return self._rotated(key, f"{name}.k_norm", form.kv_heads, form, by.keys), value

    def _rotated(self, x: Value, norm: str, heads: int, form: AttentionForm, by: tuple[Value, ...]) -> Value:
        """Queries or keys, after any norm of each head."""
        config, size = self._config, form.head_size
        if config.head_norms:
            x = head_norm(self._g, x, norm, heads, size, config.norm_eps, config.gain_offset)
        return rotated(self._g, x, by, heads, form.rope.channels if form.rope.channels < size else None)
