"""The pre-norm transformer block that every vision encoder is made of."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foveal.architecture import TowerConfig
from foveal.checkpoint.weight import stack
from foveal.graph.builder import Graph, Value
from foveal.layers.activations import activate, gate
from foveal.layers.linear import Role, linear, product, stacked, stacked_linear
from foveal.layers.residual import Residual, head_norm, rms_norm
from foveal.layers.rotary import Angles, rotate
from foveal.layers.tower_attention import WindowAttention, full_attention


@dataclass(frozen=True, kw_only=True)
class BlockLayout:
    """The names of a block's tensors in a family's checkpoints, and which optional parts the block has."""

    attention_norm: str
    qkv: tuple[str, ...]  # one fused projection, or the query, key and value projections
    attention_output: str
    mlp_norm: str
    mlp: tuple[str, ...]  # the up and down projections, after the gate projection if the MLP is gated
    rms_norms: bool = False  # RMSNorm in place of LayerNorm
    qkv_bias: bool = True
    other_biases: bool = True  # in the attention's output projection and in the MLP
    qv_biases: tuple[str, str] | None = None  # the query's and the value's, beside a projection that has none
    qkv_by_head: bool = False  # the fused projection gives one head's query, key and value, then the next's
    qk_norms: tuple[str, str] | None = None  # RMSNorms of the query and the key, over all heads together
    head_norms: tuple[str, str] | None = None  # the same over each head alone, with one gain for all heads
    layer_scales: tuple[str, str] | None = None  # per-channel factors on the attention's and MLP's outputs


def vit_block(
    g: Graph,
    stream: Residual,
    name: str,
    config: TowerConfig,
    layout: BlockLayout,
    *,
    angles: Angles | None = None,
    padding: Value | None = None,
    windows: WindowAttention | None = None,
) -> None:
    """Add the attention and the MLP of the block `name` to `stream`, which is [batch, patches, width].

    With `angles`, queries and keys get a rotary embedding. With `windows`, a patch attends only to its own
    window. Otherwise it attends to every patch that the `padding` mask does not hide.
    """
    width, heads = config.width, config.heads
    norm = stream.rms_norm if layout.rms_norms else stream.layer_norm
    attention_scale, mlp_scale = layout.layer_scales or (None, None)

    query, key, value = _query_key_value(g, norm(f"{name}.{layout.attention_norm}"), name, config, layout)
    if angles:
        query, key = rotate(g, query, key, angles, heads, heads)
    if windows:
        x = windows(query, key, value, heads, width)
    else:
        x = full_attention(g, query, key, value, heads, padding)
    output, bias = f"{name}.{layout.attention_output}", layout.other_biases
    x = linear(g, x, output, width, width, bias=bias, role=Role.TOWER_UNEVEN)
    stream.add(_layer_scale(g, x, f"{name}.{attention_scale}", width) if attention_scale else x)

    x = _mlp(g, norm(f"{name}.{layout.mlp_norm}"), [f"{name}.{each}" for each in layout.mlp], config, bias)
    stream.add(_layer_scale(g, x, f"{name}.{mlp_scale}", width) if mlp_scale else x)


def _query_key_value(
    g: Graph, x: Value, name: str, config: TowerConfig, layout: BlockLayout
) -> tuple[Value, Value, Value]:
    """Each of the three is [batch, patches, width]."""
    width, head_size = config.width, config.width // config.heads
    outputs = {f"{name}.{each}": 3 * width // len(layout.qkv) for each in layout.qkv}
    weight, bias = stacked(g, outputs, width, bias=layout.qkv_bias and not layout.qv_biases)
    if layout.qv_biases:
        query_bias, value_bias = (g.tensors.take(f"{name}.{each}", width) for each in layout.qv_biases)
        bias = stack([query_bias, query_bias.map(np.zeros_like), value_bias])
    x = product(g, x, weight, bias, Role.TOWER)
    if layout.qkv_by_head:
        by_head = g.split(g.reshape(x, 0, 0, config.heads, 3 * head_size), head_size, head_size, head_size)
        query, key, value = (g.reshape(each, 0, 0, width) for each in by_head)
    else:
        query, key, value = g.split(x, width, width, width)
    if layout.qk_norms:
        query_norm, key_norm = layout.qk_norms
        query = rms_norm(g, query, f"{name}.{query_norm}", width, config.norm_eps)
        key = rms_norm(g, key, f"{name}.{key_norm}", width, config.norm_eps)
    if layout.head_norms:
        query_norm, key_norm = layout.head_norms
        query = head_norm(g, query, f"{name}.{query_norm}", config.heads, head_size, config.norm_eps)
        key = head_norm(g, key, f"{name}.{key_norm}", config.heads, head_size, config.norm_eps)
    return query, key, value


def _mlp(g: Graph, x: Value, names: Sequence[str], config: TowerConfig, bias: bool) -> Value:
    *gate_and_up, down = names
    width, inner = config.width, config.mlp_width
    x = stacked_linear(g, x, dict.fromkeys(gate_and_up, inner), width, bias=bias, role=Role.TOWER)
    x = gate(g, x, inner, config.activation) if config.gated else activate(g, x, config.activation)
    return linear(g, x, down, inner, width, bias=bias, role=Role.TOWER_UNEVEN)


def _layer_scale(g: Graph, x: Value, name: str, width: int) -> Value:
    """Checkpoints call LayerScale's factors either `gamma` or `weight`."""
    suffix = "gamma" if f"{name}.gamma" in g.tensors else "weight"
    return g.op("Mul", x, g.parameter(f"{name}.{suffix}", width))
