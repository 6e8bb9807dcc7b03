"""Turns a portable graph into one for Foveal's CPU kernels. Both read the same file of weights.

A kernel takes over a node only if one of the patterns here describes the whole node. A node with any other
attribute, input or output stays a stock operator.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from foveal.graph.attention_fusion import can_page, page_attention
from foveal.graph.head_fusion import SPLIT, head_inputs
from foveal.graph.packing import finish_packing, index_input, is_state_output, shared_input
from foveal.graph.patterns import CONTRIB, ZERO, Op, anything, attributes_of, constant_of, made_by
from foveal.graph.recurrent_fusion import recurrent_layers
from foveal.graph.rewriting import DOMAIN, replace, swap
from foveal.graph.row_fusion import output_width, take_bounds_and_factor, take_output_norm
from foveal.graph.shortcuts import Shortcut
from foveal.manifest import mask_value

_PRODUCTS = ("RowProduct", "BlockProduct")
_GAIN, _SHIFT, _ADDEND = 4, 5, 6  # among a product's inputs
_GELU = 2 * math.sqrt(2 / math.pi)  # in its tanh form

_ANY = anything

_ADD, _MUL = Op("Add", _ANY, _ANY), Op("Mul", _ANY, _ANY)
_SKIP_NORM = Op(
    "SkipSimplifiedLayerNormalization", _ANY, _ANY, _ANY, domain=CONTRIB, outputs=(0, 3), epsilon=_ANY
)
_ACTIVATIONS = (
    Op("QuickGelu", _ANY, domain=CONTRIB, alpha=_ANY),
    Op("FastGelu", _ANY, domain=CONTRIB),
    Op("Gelu", _ANY, approximate="tanh"),
)
_TOWER_ATTENTIONS = (
    Op("Attention", _ANY, _ANY, _ANY, q_num_heads=_ANY, kv_num_heads=_ANY, is_causal=ZERO, softcap=ZERO),
    Op("MultiHeadAttention", _ANY, _ANY, _ANY, domain=CONTRIB, num_heads=_ANY, unidirectional=ZERO),
    Op(
        "MultiHeadAttention",
        *(_ANY, _ANY, _ANY, None),
        lambda mask: mask.shape is not None and mask.shape.rank() == 1,  # each row's count of real keys
        domain=CONTRIB,
        num_heads=_ANY,
        unidirectional=ZERO,
        mask_filter_value=lambda value: value <= mask_value(in_f16=True),  # the kernel leaves masked keys out
    ),
)


class _Before(IntEnum):
    """What a product does to its input first. The numbers are those of kernels/product.h."""

    NOTHING = 0
    RMS_NORM = 1
    LAYER_NORM = 2
    ACTIVATION = 3
    GATED_ACTIVATION = 4


def fuse(model: ir.Model, shortcuts: Sequence[Shortcut]) -> bool:
    """Rewrite `model` in place. False if the kernels cannot run it, and then it is unchanged."""
    graph = model.graph
    recurrent = recurrent_layers(graph)
    if recurrent is None or not can_page(graph, {each for layer in recurrent for each in layer.presents}):
        return False
    has_state = any(map(is_state_output, graph.outputs))
    graph.opset_imports[DOMAIN] = 1
    exact = [each for each in shortcuts if each.is_exact()]
    for each in reversed(exact):  # one can read the result of the one before
        inputs, attributes = each.inputs, each.attributes
        if each.kind in _PRODUCTS:
            inputs = [*inputs, *[None] * (_ADDEND + 1 - len(inputs))]
            attributes = {**attributes, "before": _Before.NOTHING.value}
        replace(_maker(each.result), each.kind, inputs, attributes)
    _replace_recurrent_layers(graph)
    for rewrite in _REWRITES:
        RemoveUnusedNodesPass()(model)
        for node in list(graph):
            if node.graph is not None:
                rewrite(node)
    page_attention(graph)
    RemoveUnusedNodesPass()(model)
    if has_state:
        finish_packing(graph)
    return True


def _replace_recurrent_layers(graph: ir.Graph) -> None:
    """A sequence's states for all the layers lie end to end in one row, which the kernel writes in place."""
    offset, layers = 0, recurrent_layers(graph)  # found again, as the fused products gave them new inputs
    assert layers is not None
    for layer in layers:
        states = shared_input(graph, "recurrent_states", ir.DataType.FLOAT, ["slots", "state_values"])
        indices = [index_input(graph, name) for name in ("token_offsets", "state_slots")]
        for present in layer.presents:
            graph.outputs.remove(present)
        attributes = layer.attributes | {"state_offset": offset}
        replace(layer.last, "GatedDeltaNet", [*layer.inputs, states, *indices], attributes)
        offset += layer.state_values


def _part_skip_norm(node: ir.Node) -> None:
    """The sum joins the product before it, and the norm the one after."""
    if _SKIP_NORM.matches(node):
        stream, delta, gain = node.inputs[:3]
        total = ir.node("Add", [stream, delta])
        norm = ir.node("RMSNormalization", [total.outputs[0], gain], attributes_of(node))
        old = [node.outputs[0], *node.outputs[3:]]
        swap(node, [total, norm], old, [norm.outputs[0], total.outputs[0]][: len(old)])


def _take_norm(node: ir.Node) -> None:
    if not _is_bare_product(node):
        return

    def per_channel(weight: ir.Value) -> bool:
        return weight.shape == [attributes_of(node)["inputs"]]

    form: dict[str, Any] = {"epsilon": _ANY, "axis": (None, -1), "stash_type": (None, 1)}
    for before, pattern in [
        (_Before.RMS_NORM, Op("RMSNormalization", _ANY, per_channel, **form)),
        (_Before.LAYER_NORM, Op("LayerNormalization", _ANY, per_channel, (None, per_channel), **form)),
    ]:
        if norm := made_by(node.inputs[0], pattern):
            node.resize_inputs(max(len(node.inputs), _ADDEND + 1))
            for index, value in zip((0, _GAIN, _SHIFT), norm.inputs, strict=False):
                node.replace_input_with(index, value)
            _set(node, before=before.value, epsilon=attributes_of(norm)["epsilon"])
            return


def _take_activation(node: ir.Node) -> None:
    if not _is_bare_product(node):
        return
    gate = made_by(node.inputs[0], _MUL)
    if not (activation := made_by((gate or node).inputs[0], *_ACTIVATIONS)):
        return
    source = activation.inputs[0]
    if gate:
        halves = np.array([attributes_of(node)["inputs"]] * 2)
        split = made_by(source, Op("Split", _ANY, halves, outputs=(0, 1), axis=-1))
        if not split or tuple(split.outputs) != (source, gate.inputs[1]):
            return
        source = split.inputs[0]
    node.replace_input_with(0, source)
    quick = activation.op_type == "QuickGelu"
    _set(
        node,
        before=(_Before.GATED_ACTIVATION if gate else _Before.ACTIVATION).value,
        linear=attributes_of(activation)["alpha"] if quick else _GELU,
        cubic=0.0 if quick else 0.044715 * _GELU,
    )


def _take_residual(node: ir.Node) -> None:
    """The kernel cannot broadcast. So it adds only the stream that the product was computed from."""
    if not _ADD.matches(node):
        return
    stream, result = node.inputs
    assert stream is not None and result is not None
    product = result.producer()
    if product is None or not _is_product(product) or len(result.uses()) > 1 or result.is_graph_output():
        return
    inputs, later = [*product.inputs, *[None] * _ADDEND], product.inputs[_ADDEND + 1 :]
    if inputs[_ADDEND] is None and not stream.is_initializer() and _is_computed_from(result, stream):
        replace(node, product.op_type, [*inputs[:_ADDEND], stream, *later], attributes_of(product))


def _replace_tower_attention(node: ir.Node) -> None:
    if not any(each.matches(node) for each in _TOWER_ATTENTIONS):
        return
    stock = attributes_of(node)
    heads = stock.get("num_heads") or stock["q_num_heads"]
    widths = set(map(_width, node.inputs[:3]))  # the kernel has one head size for all three
    if stock.get("kv_num_heads", heads) == heads and len(widths) == 1 and None not in widths:
        inputs, attributes = head_inputs(node, heads, heads)
        replace(node, "Attention", [*inputs, *node.inputs[4:5]], attributes)


def _replace_soft_cap(node: ir.Node) -> None:
    limit = constant_of(node.inputs[1]) if _MUL.matches(node) else None
    if limit is None or limit.shape or limit.dtype != np.float32 or limit <= 0:
        return
    if tanh := made_by(node.inputs[0], Op("Tanh", Op("Div", _ANY, limit))):
        assert tanh.inputs[0] is not None
        replace(node, "SoftCap", _maker(tanh.inputs[0]).inputs[:1], {"limit": float(limit)})


_REWRITES: tuple[Callable[[ir.Node], None], ...] = (
    _part_skip_norm,
    take_bounds_and_factor,
    _take_norm,
    _take_activation,
    take_output_norm,
    _take_residual,
    _replace_tower_attention,
    _replace_soft_cap,
)


def _is_product(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in _PRODUCTS


def _is_bare_product(node: ir.Node) -> bool:
    """A kernel does only one thing to its input first."""
    return _is_product(node) and attributes_of(node)["before"] == _Before.NOTHING


def _is_computed_from(value: ir.Value, source: ir.Value) -> bool:
    waiting, seen = deque([value]), {value}
    while waiting and source not in seen:
        if node := waiting.popleft().producer():
            found = {each for each in node.inputs if each is not None} - seen
            seen |= found
            waiting += found
    return source in seen


def _width(value: ir.Value | None) -> int | None:
    """The size of the last axis, or None if the graph does not show it."""
    if value is None:
        return None
    if value.shape and isinstance(size := value.shape[-1], int):
        return size
    if (node := value.producer()) is None:
        return None
    if _is_product(node):
        return output_width(node)
    if SPLIT.matches(node):
        return int(constant_of(node.inputs[1])[node.outputs.index(value)])
    if node.op_type == "Reshape" and (shape := constant_of(node.inputs[1])) is not None and shape[-1] > 0:
        return int(shape[-1])
    keeps_width = node.op_type in ("RotaryEmbedding", "RMSNormalization", "LayerNormalization")
    return _width(node.inputs[0]) if keeps_width or Op("Gather", _ANY, _ANY).matches(node) else None


def _maker(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def _set(node: ir.Node, **values: float) -> None:
    for attribute in ir.convenience.convert_attributes(values):
        node.attributes[attribute.name] = attribute
