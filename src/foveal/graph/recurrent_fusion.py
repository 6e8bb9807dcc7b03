"""Finds each Gated DeltaNet layer among a graph's stock operators, for the kernel that computes all of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from foveal.graph.patterns import CONTRIB, Op, anything, attributes_of, made_by
from foveal.manifest import TUNED_HEAD_STEP

_STATEFUL = ("CausalConvWithState", "LinearAttention")
_INPUTS = ("projected", "normed", "gate_weights", "taps", "decay_bias", "decay_rates", "gain")
_LENGTH_EPS = 1e-6  # as in kernels/gated_delta_net.h
_MOST_TAPS = 16


@dataclass(frozen=True)
class RecurrentLayer:
    last: ir.Node  # the kernel gives this node's result
    inputs: list[ir.Value]  # the kernel's, up to those that describe the sequences
    attributes: dict[str, Any]
    pasts: list[ir.Value]  # the graph's inputs and outputs for the layer's state
    presents: list[ir.Value]

    @property
    def state_values(self) -> int:
        return sum(math.prod(_state_shape(each)) for each in self.pasts)


def recurrent_layers(graph: ir.Graph) -> list[RecurrentLayer] | None:
    """All of the graph's recurrent layers in order, or None if the kernel cannot compute one of them."""
    found = [layer for node in graph if node.op_type == "GatedRMSNorm" and (layer := _layer_ending_at(node))]
    stateful = sum(node.op_type in _STATEFUL for node in graph)
    return found if stateful == len(_STATEFUL) * len(found) else None


def _layer_ending_at(last: ir.Node) -> RecurrentLayer | None:
    rule = last.inputs[0].producer() if last.inputs[0] else None
    if rule is None or rule.op_type != "LinearAttention" or len(rule.inputs) < 4:
        return None
    shape, key_heads = _state_shape(rule.inputs[3]), attributes_of(rule).get("q_num_heads")
    if len(shape) != 3 or not key_heads or shape[0] % key_heads:
        return None
    sizes = dict(
        zip(("key_heads", "value_heads", "key_size", "value_size"), (key_heads, *shape), strict=True)
    )
    named: dict[str, ir.Value] = {}
    if shape[1] % TUNED_HEAD_STEP or shape[2] % TUNED_HEAD_STEP or not _pattern(named, **sizes).matches(last):
        return None

    inputs, pasts = [named[name] for name in _INPUTS], [named["conv_state"], named["matrix_state"]]
    inner = _nodes_between(last, {*inputs, *pasts})
    presents = [node.outputs[1] for node in inner if node.op_type in _STATEFUL and len(node.outputs) > 1]
    values = [*pasts, *(value for node in inner - {last} for value in node.outputs)]
    # The kernel computes none of the values inside the layer, so nothing outside it may need one.
    private = all(set(value.consumers()) <= inner for value in values)
    if not private or {value for value in values if value.is_graph_output()} != set(presents):
        return None
    return RecurrentLayer(last, inputs, sizes | {"epsilon": attributes_of(last)["epsilon"]}, pasts, presents)


def _pattern(
    named: dict[str, ir.Value], key_heads: int, value_heads: int, key_size: int, value_size: int
) -> Op:
    """What layers/mixers/gated_delta_net.py builds in f32. Matching it puts the layer's inputs in `named`."""

    def name(key: str, fits: Callable[[ir.Value], bool] = anything) -> Callable[[ir.Value], bool]:
        return lambda value: named.setdefault(key, value) is value and fits(value)

    def parts(whole: object, *widths: int) -> list[Callable[[ir.Value], bool]]:
        split = Op("Split", whole, np.array(widths), outputs=tuple(range(len(widths))), axis=-1)
        return [_output(split, index) for index in range(len(widths))]

    def transposed(x: object) -> Op:
        return Op("Transpose", x, perm=[0, 2, 1])

    def unit_length(x: object) -> Op:
        heads = Op("Reshape", x, np.array([0, 0, key_heads, key_size]))
        gain = np.full(key_size, key_size**-0.5, np.float32)
        epsilon = _LENGTH_EPS / key_size  # a saved graph holds it in f32
        normed = Op("RMSNormalization", heads, gain, epsilon=(epsilon, float(np.float32(epsilon))))
        return Op("Reshape", normed, np.array([0, 0, key_width]))

    key_width, value_width = key_heads * key_size, value_heads * value_size
    qkv, output_gate = parts(name("projected"), 2 * key_width + value_width, value_width)
    taps, history = name("taps", _are_taps), name("conv_state", lambda past: len(_state_shape(past)) == 2)
    convolution = _contrib("CausalConvWithState", transposed(qkv), taps, None, history, activation="silu")
    query, key, value = parts(transposed(_output(convolution, 0)), key_width, key_width, value_width)

    a, b = parts(_contrib("FusedMatMul", name("normed"), name("gate_weights"), transB=1), *[value_heads] * 2)
    gates = _contrib("LinearAttentionGate", a, name("decay_bias"), name("decay_rates"), b)
    rule = _contrib(
        "LinearAttention",
        *(unit_length(query), unit_length(key), value, name("matrix_state")),
        *(_output(gates, 0), _output(gates, 1)),
        update_rule=(None, "gated_delta"),
        q_num_heads=key_heads,
        kv_num_heads=value_heads,
    )
    gain = name("gain", lambda weights: weights.shape == [value_size])
    return _contrib("GatedRMSNorm", _output(rule, 0), gain, output_gate, epsilon=anything)


def _contrib(kind: str, *inputs: object, **attributes: object) -> Op:
    return Op(kind, *inputs, domain=CONTRIB, outputs=(0, 1), **attributes)


def _output(op: Op, index: int) -> Callable[[ir.Value], bool]:
    return lambda value: value.index() == index and made_by(value, op) is not None


def _are_taps(weights: ir.Value) -> bool:
    """The kernel rearranges them when it loads, so they must be constant."""
    return weights.is_initializer() and weights.shape is not None and weights.shape.numpy()[-1] <= _MOST_TAPS


def _state_shape(past: ir.Value | None) -> tuple[int, ...]:
    """For one sequence. It is empty unless `past` is an f32 input of the graph with a fixed size."""
    if past is None or not past.is_graph_input() or past.dtype != ir.DataType.FLOAT or past.shape is None:
        return ()
    fixed = tuple(size for size in past.shape[1:] if isinstance(size, int))
    return fixed if len(fixed) == past.shape.rank() - 1 else ()


def _nodes_between(last: ir.Node, inputs: set[ir.Value]) -> set[ir.Node]:
    nodes, waiting = {last}, [last]
    while waiting:
        for value in waiting.pop().inputs:
            if value is not None and value not in inputs and (node := value.producer()) and node not in nodes:
                nodes.add(node)
                waiting.append(node)
    return nodes
