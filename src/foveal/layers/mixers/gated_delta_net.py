"""Gated DeltaNet, a recurrent mixer. Its state has a fixed size, however long the sequence is.

The graph updates the state in place, and every token of every row changes it. So no row may be padded.
"""

import numpy as np

from foveal.architecture import CONV_STATE, MATRIX_STATE, DecoderConfig, DecoderNames, DeltaNet
from foveal.graph.builder import FUSED, Graph, Value
from foveal.layers.linear import Role, balanced_norm, linear, product, stacked
from foveal.layers.residual import Residual
from foveal.manifest import state_names

_LENGTH_EPS = 1e-6  # added to the squared length of a query or a key, whatever the config's own epsilon


def gated_delta_net(
    g: Graph, stream: Residual, layer: int, config: DecoderConfig, names: DecoderNames, sizes: DeltaNet
) -> Value:
    name, width = f"{names.layer(layer)}.{names.delta_net}", config.width
    outputs = {f"{name}.in_proj_qkv": sizes.channels, f"{name}.in_proj_z": sizes.value_width}
    weight, _ = stacked(g, outputs, width, bias=False)
    x, rescale = balanced_norm(g, stream, f"{names.layer(layer)}.{names.attention_norm}", weight)
    qkv, output_gate = g.split(product(g, x, rescale(weight), None, Role.SENSITIVE), *outputs.values())

    # An error in the decay compounds from token to token, so these few rows are never quantised.
    gate_rows = dict.fromkeys([f"{name}.in_proj_a", f"{name}.in_proj_b"], sizes.value_heads)
    gate_weight, _ = stacked(g, gate_rows, width, bias=False)
    decay, strength = _gates(g, product(g, x, rescale(gate_weight), None, Role.EXACT), name, sizes)

    convolved = _in_f32(g, _convolve(g, qkv, layer, name, sizes))
    query, key, value = g.split(convolved, sizes.key_width, sizes.key_width, sizes.value_width)
    query, key = _unit_length(g, query, sizes), _unit_length(g, key, sizes)
    x = _delta_rule(g, layer, query, key, value, decay, strength, sizes)

    gain = g.floats(g.tensors.take(f"{name}.norm.weight", sizes.value_size), np.float32)
    x = g.op("GatedRMSNorm", x, gain, _in_f32(g, output_gate), domain=FUSED, epsilon=config.norm_eps)
    x = x if g.dtype == np.float32 else g.cast(x, g.dtype)
    return linear(g, x, f"{name}.out_proj", sizes.value_width, width, bias=False, role=Role.DECODER)


def _gates(g: Graph, projected: Value, name: str, sizes: DeltaNet) -> tuple[Value, Value]:
    """For each value head, the logarithm of its decay, and how strongly the token is written to it."""
    heads = sizes.value_heads
    a, b = g.split(_in_f32(g, projected), heads, heads)
    bias = g.floats(g.tensors.take(f"{name}.dt_bias", heads), np.float32)
    rates = g.floats(g.tensors.take(f"{name}.A_log", heads).map(lambda logs: -np.exp(logs)), np.float32)
    decay, strength = g.ops("LinearAttentionGate", a, bias, rates, b, count=2, domain=FUSED)
    return decay, strength


def _convolve(g: Graph, x: Value, layer: int, name: str, sizes: DeltaNet) -> Value:
    """Convolve each channel over this token and the few before it, then apply SiLU."""
    past_name, present_name = state_names(layer, CONV_STATE)
    shape: list[int | str] = ["batch", *sizes.conv_state_shape]
    taps = g.parameter(f"{name}.conv1d.weight", sizes.channels, 1, sizes.taps)
    # With channels_last, CUDA's threads race when the past and the present state are the same memory.
    x = g.op("Transpose", x, perm=[0, 2, 1])
    past = g.input(past_name, g.dtype, shape)
    x, present = g.ops("CausalConvWithState", x, taps, None, past, count=2, domain=FUSED, activation="silu")
    g.output(present_name, present, g.dtype, shape)
    return g.op("Transpose", x, perm=[0, 2, 1])


def _unit_length(g: Graph, x: Value, sizes: DeltaNet) -> Value:
    """Divide each head by its length. That is an RMS norm with a constant gain."""
    size = sizes.key_size
    gain = g.constant(np.full(size, size**-0.5), np.float32)
    heads = g.reshape(x, 0, 0, sizes.key_heads, size)
    return g.reshape(g.op("RMSNormalization", heads, gain, epsilon=_LENGTH_EPS / size), 0, 0, sizes.key_width)


def _delta_rule(
    g: Graph,
    layer: int,
    query: Value,
    key: Value,
    value: Value,
    decay: Value,
    strength: Value,
    sizes: DeltaNet,
) -> Value:
    """Each token decays its head's matrix, moves what the key recalls towards the value, and reads it.

    All of it is in f32, because ONNX Runtime gives the state the type of the inputs.
    """
    past_name, present_name = state_names(layer, MATRIX_STATE)
    shape: list[int | str] = ["batch", *sizes.matrix_state_shape]
    x, present = g.ops(
        "LinearAttention",
        *(query, key, value, g.input(past_name, np.float32, shape), decay, strength),
        count=2,
        domain=FUSED,
        update_rule="gated_delta",
        q_num_heads=sizes.key_heads,
        kv_num_heads=sizes.value_heads,
    )
    g.output(present_name, present, np.float32, shape)
    return x


def _in_f32(g: Graph, x: Value) -> Value:
    return x if g.dtype == np.float32 else g.cast(x, np.float32)
