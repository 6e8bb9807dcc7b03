"""The pre-norm transformer block that every vision encoder is made of."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foveal.architecture import TowerConfig
from foveal.checkpoint.weight import Weight, stack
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
    output_norms: tuple[str, str] | None = None  # RMSNorms of the attention's and the MLP's outputs
    value_norm: bool = False  # an RMSNorm with no gain over each head's value
    # These two need `head_norms`, whose gains take the changes:
    unscaled_scores: bool = False  # the scores are not divided by the root of the head size
    rotates_by_axis: bool = False  # each half of a head has one axis's angles, and its pairs lie within it
    # Each projection is a module that holds its weight as `linear.weight`, and has no bias.
    wrapped: bool = False
    clamped: bool = False  # that module also clamps its input and its output to bounds of its own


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
    attention_norm, mlp_norm = layout.output_norms or (None, None)

    def add(x: Value, output_norm: str | None, scale: str | None) -> None:
        x = rms_norm(g, x, f"{name}.{output_norm}", width, config.norm_eps) if output_norm else x
        stream.add(_layer_scale(g, x, f"{name}.{scale}", width) if scale else x)

    query, key, value = _query_key_value(g, norm(f"{name}.{layout.attention_norm}"), name, config, layout)
    if angles:
        query, key = rotate(g, query, key, angles, heads, heads)
    if windows:
        x = windows(query, key, value, heads, width)
    else:
        x = full_attention(g, query, key, value, heads, padding)
    x = _output_projection(g, x, f"{name}.{layout.attention_output}", width, width, layout)
    add(x, attention_norm, attention_scale)

    x = _mlp(g, norm(f"{name}.{layout.mlp_norm}"), [f"{name}.{each}" for each in layout.mlp], config, layout)
    add(x, mlp_norm, mlp_scale)


def _query_key_value(
    g: Graph, x: Value, name: str, config: TowerConfig, layout: BlockLayout
) -> tuple[Value, Value, Value]:
    """Each of the three is [batch, patches, width]."""
    width, heads, head_size = config.width, config.heads, config.width // config.heads
    project = _wrapped_projections if layout.wrapped else _stacked_projections
    query, key, value = project(g, x, name, config, layout)
    if layout.qk_norms:
        query_norm, key_norm = layout.qk_norms
        query = rms_norm(g, query, f"{name}.{query_norm}", width, config.norm_eps)
        key = rms_norm(g, key, f"{name}.{key_norm}", width, config.norm_eps)

    def normed_heads(x: Value, norm: str, factor: float = 1) -> Value:
        gain = g.tensors.take(f"{name}.{norm}.weight", head_size).map(lambda gain: gain * factor)
        gain = _paired_by_halves(gain, head_size) if layout.rotates_by_axis else gain
        return head_norm(g, x, gain, heads, head_size, config.norm_eps)

    if layout.head_norms:
        query_norm, key_norm = layout.head_norms
        query = normed_heads(query, query_norm, math.sqrt(head_size) if layout.unscaled_scores else 1)
        key = normed_heads(key, key_norm)
    if layout.value_norm:
        value = head_norm(g, value, None, heads, head_size, config.norm_eps)
    return query, key, value


def _stacked_projections(
    g: Graph, x: Value, name: str, config: TowerConfig, layout: BlockLayout
) -> Sequence[Value]:
    width, head_size = config.width, config.width // config.heads
    outputs = {f"{name}.{each}": 3 * width // len(layout.qkv) for each in layout.qkv}
    weight, bias = stacked(g, outputs, width, bias=layout.qkv_bias and not layout.qv_biases)
    if layout.qv_biases:
        query_bias, value_bias = (g.tensors.take(f"{name}.{each}", width) for each in layout.qv_biases)
        bias = stack([query_bias, query_bias.map(np.zeros_like), value_bias])
    x = product(g, x, weight, bias, Role.TOWER)
    if not layout.qkv_by_head:
        return g.split(x, width, width, width)
    by_head = g.split(g.reshape(x, 0, 0, config.heads, 3 * head_size), head_size, head_size, head_size)
    return [g.reshape(each, 0, 0, width) for each in by_head]


def _wrapped_projections(
    g: Graph, x: Value, name: str, config: TowerConfig, layout: BlockLayout
) -> Sequence[Value]:
    """They are not stacked, since each can clamp the input to different bounds."""
    width, results = config.width, []
    for each, rotates in zip(layout.qkv, (True, True, False), strict=True):
        weight = _wrapped_weight(g, f"{name}.{each}", width, width)
        if rotates and layout.rotates_by_axis:
            weight = _paired_by_halves(weight, width // config.heads)
        results.append(_wrapped_product(g, x, f"{name}.{each}", weight, layout, Role.TOWER))
    return results


def _paired_by_halves(weight: Weight, head_size: int) -> Weight:
    """Exchange the two middle quarters of each head's rows. Channel i then pairs with i + head_size / 2.

    The query and the key are reordered alike, which leaves the scores as they were.
    """
    quarters = np.arange(weight.shape[0]).reshape(-1, 2, 2, head_size // 4)
    return weight.reorder_rows(quarters.swapaxes(1, 2).ravel())


def _mlp(g: Graph, x: Value, names: Sequence[str], config: TowerConfig, layout: BlockLayout) -> Value:
    *gate_and_up, down = names
    width, inner = config.width, config.mlp_width
    if layout.wrapped:
        first, *others = (
            _wrapped_product(g, x, each, _wrapped_weight(g, each, width, inner), layout, Role.TOWER)
            for each in gate_and_up
        )
        x = activate(g, first, config.activation)
        x = g.op("Mul", x, *others) if config.gated else x
    else:
        outputs = dict.fromkeys(gate_and_up, inner)
        x = stacked_linear(g, x, outputs, width, bias=layout.other_biases, role=Role.TOWER)
        x = gate(g, x, inner, config.activation) if config.gated else activate(g, x, config.activation)
    return _output_projection(g, x, down, inner, width, layout)


def _output_projection(
    g: Graph, x: Value, name: str, inputs: int, outputs: int, layout: BlockLayout
) -> Value:
    if not layout.wrapped:
        return linear(g, x, name, inputs, outputs, bias=layout.other_biases, role=Role.TOWER_UNEVEN)
    return _wrapped_product(g, x, name, _wrapped_weight(g, name, inputs, outputs), layout, Role.TOWER_UNEVEN)


def _wrapped_weight(g: Graph, name: str, inputs: int, outputs: int) -> Weight:
    return g.tensors.take(f"{name}.linear.weight", outputs, inputs)


def _wrapped_product(g: Graph, x: Value, name: str, weight: Weight, layout: BlockLayout, role: Role) -> Value:
    if not layout.clamped:
        return product(g, x, weight, None, role)
    return _clamp(g, product(g, _clamp(g, x, f"{name}.input"), weight, None, role), f"{name}.output")


def _clamp(g: Graph, x: Value, prefix: str) -> Value:
    """The bounds are stored in f32, because they can lie beyond the range of f16."""
    bounds = [g.floats(g.tensors.take(f"{prefix}_{end}"), np.float32) for end in ("min", "max")]
    return g.op("Clip", x, *(each if g.dtype == np.float32 else g.cast(each, g.dtype) for each in bounds))


def _layer_scale(g: Graph, x: Value, name: str, width: int) -> Value:
    """Checkpoints call LayerScale's factors either `gamma` or `weight`."""
    suffix = "gamma" if f"{name}.gamma" in g.tensors else "weight"
    return g.op("Mul", x, g.parameter(f"{name}.{suffix}", width))
