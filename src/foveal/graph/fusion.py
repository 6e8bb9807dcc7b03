"""Turns a portable graph into one for Foveal's CPU kernels. Both read the same file of weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from foveal.manifest import TUNED_HEAD_STEP

DOMAIN = "foveal"

_PRODUCTS = ("RowProduct", "BlockProduct")
_GAIN, _SHIFT, _ADDEND = 4, 5, 6  # among a product's inputs
_ANGLES = 3  # among an attention's: the query's cosines and sines, then the key's
_GELU = 2 * math.sqrt(2 / math.pi)  # in its tanh form


class _Before(IntEnum):
    """What a product does to its input first. The numbers are those of kernels/product.h."""

    NOTHING = 0
    RMS_NORM = 1
    LAYER_NORM = 2
    ACTIVATION = 3
    GATED_ACTIVATION = 4


@dataclass(frozen=True)
class Shortcut:
    """One of the kernels, which gives `result` in place of the stock nodes that lead to it."""

    result: ir.Value
    kind: str
    inputs: Sequence[ir.Value | None]  # of a product with weights: x, codes, scales and bias
    attributes: Mapping[str, int]


def fuse(model: ir.Model, shortcuts: Sequence[Shortcut]) -> bool:
    """Rewrite `model` in place. False if the kernels cannot run it."""
    graph = model.graph
    caches = [node.inputs[3] for node in graph if node.op_type == "GroupQueryAttention"]
    if any(_head_size(cache) % TUNED_HEAD_STEP for cache in caches):
        return False
    graph.opset_imports[DOMAIN] = 1
    for each in reversed(shortcuts):  # one can read the result of the one before
        inputs, attributes = each.inputs, each.attributes
        if each.kind in _PRODUCTS:
            inputs, attributes = [*inputs, None, None, None], {**attributes, "before": _Before.NOTHING.value}
        _replace(_maker(each.result), each.kind, inputs, attributes)
    for rewrite in _REWRITES:
        RemoveUnusedNodesPass()(model)
        for node in list(graph):
            if node.graph is not None:
                rewrite(node)
    RemoveUnusedNodesPass()(model)
    return True


def _part_skip_norm(node: ir.Node) -> None:
    """The sum joins the product before it, and the norm the one after."""
    if node.op_type == "SkipSimplifiedLayerNormalization":
        stream, delta, gain = node.inputs
        total = ir.node("Add", [stream, delta])
        norm = ir.node("RMSNormalization", [total.outputs[0], gain], _attributes(node))
        old, new = [node.outputs[0], node.outputs[-1]], [norm.outputs[0], total.outputs[0]]
        _swap(node, [total, norm], old[: len(node.outputs)], new[: len(node.outputs)])


def _take_norm(node: ir.Node) -> None:
    kinds = {"RMSNormalization": _Before.RMS_NORM, "LayerNormalization": _Before.LAYER_NORM}
    if node.op_type in _PRODUCTS and (norm := _made_by(node.inputs[0], *kinds)):
        node.resize_inputs(_ADDEND + 1)
        for index, value in zip((0, _GAIN, _SHIFT), norm.inputs, strict=False):
            node.replace_input_with(index, value)
        _set(node, before=kinds[norm.op_type].value, epsilon=_attributes(norm)["epsilon"])


def _take_activation(node: ir.Node) -> None:
    if node.op_type not in _PRODUCTS:
        return
    gate = _made_by(node.inputs[0], "Mul")
    activation = _made_by((gate or node).inputs[0], "QuickGelu", "FastGelu", "Gelu")
    if not activation or (
        activation.op_type == "Gelu" and _attributes(activation).get("approximate") != "tanh"
    ):
        return
    source = activation.inputs[0]
    if gate:
        split = _made_by(source, "Split")
        if not split or tuple(split.outputs) != (source, gate.inputs[1]):
            return
        source = split.inputs[0]
    node.replace_input_with(0, source)
    quick = activation.op_type == "QuickGelu"
    _set(
        node,
        before=(_Before.GATED_ACTIVATION if gate else _Before.ACTIVATION).value,
        linear=_attributes(activation)["alpha"] if quick else _GELU,
        cubic=0.0 if quick else 0.044715 * _GELU,
    )


def _take_residual(node: ir.Node) -> None:
    product = node.op_type == "Add" and _made_by(node.inputs[1], *_PRODUCTS)
    if product and len(product.outputs[0].uses()) == 1:
        inputs = [*product.inputs, *[None] * _ADDEND]
        if inputs[_ADDEND] is None:
            _replace(node, product.op_type, [*inputs[:_ADDEND], node.inputs[0]], _attributes(product))


def _replace_attention(node: ir.Node) -> None:
    """The kernels apply the rotary angles, and read the heads from where the product left them."""
    unmasked = (node.domain, node.op_type, len(node.inputs)) == ("", "Attention", 3)
    if not unmasked and node.op_type not in ("MultiHeadAttention", "GroupQueryAttention"):
        return
    stock = _attributes(node)
    stock.setdefault("num_heads", stock.get("q_num_heads"))
    inputs: list[ir.Value | None] = [*node.inputs[:3], None, None, None, None]
    attributes: dict[str, Any] = {"heads": stock["num_heads"], "head_size": 0}
    for index, name in enumerate(("query", "key", "value")):
        if rotary := _made_by(inputs[index], "RotaryEmbedding"):
            inputs[index], inputs[_ANGLES + 2 * index], inputs[_ANGLES + 2 * index + 1] = rotary.inputs
        attributes[f"{name}_start"] = 0
        if split := _made_by(inputs[index], "Split"):
            widths, part = _values(split.inputs[1]), list(split.outputs).index(inputs[index])  # type: ignore[arg-type]
            inputs[index], attributes[f"{name}_start"] = split.inputs[0], sum(widths[:part])
            attributes["head_size"] = widths[part] // stock.get(index and "kv_num_heads", stock["num_heads"])
    if node.op_type != "GroupQueryAttention":
        _replace(node, "Attention", [*inputs, *node.inputs[4:5]], attributes)
        return
    keys, values, last_indices = node.inputs[3:6]
    for cache in (keys, values, *node.outputs[1:]):
        assert cache is not None
        cache.dtype = ir.DataType.FLOAT16
    attributes |= {"kv_heads": stock["kv_num_heads"], "scale": stock["scale"]}
    _replace(node, "CachedAttention", [*inputs, keys, values, node.inputs[-1], last_indices], attributes)


_REWRITES: tuple[Callable[[ir.Node], None], ...] = (
    _part_skip_norm,
    _take_norm,
    _take_activation,
    _take_residual,
    _replace_attention,
)


def _made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type in kinds else None


def _maker(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def _values(constant: ir.Value | None) -> list[int]:
    assert constant is not None and constant.const_value is not None
    return list(map(int, constant.const_value.numpy()))


def _head_size(cache: ir.Value | None) -> int:
    assert cache is not None and cache.shape is not None
    return int(str(cache.shape[-1]))


def _attributes(node: ir.Node) -> dict[Any, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _set(node: ir.Node, **values: float) -> None:
    for attribute in ir.convenience.convert_attributes(values):
        node.attributes[attribute.name] = attribute


def _replace(
    old: ir.Node, kind: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
) -> None:
    new = ir.node(kind, inputs, attributes, domain=DOMAIN, num_outputs=len(old.outputs))
    _swap(old, [new], old.outputs, new.outputs)


def _swap(old: ir.Node, new: Sequence[ir.Node], results: Sequence[ir.Value], by: Sequence[ir.Value]) -> None:
    assert old.graph is not None
    ir.convenience.replace_nodes_and_values(old.graph, old, [old], new, results, by)
