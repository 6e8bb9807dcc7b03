"""The steps that only RowProduct can take over: clamps, a gate from another product, and an output norm."""

from collections.abc import Mapping

import onnx_ir as ir

from foveal.graph.patterns import CONTRIB, Op, anything, attributes_of, constant_of, made_by
from foveal.graph.rewriting import DOMAIN

# The kernel's inputs, as kernels/product.h and kernels/row_product.h number them.
_X, _SCALES, _BIAS, _ADDEND = 0, 2, 3, 6
_FACTOR, _INPUT_MIN, _INPUT_MAX, _OUTPUT_MIN, _OUTPUT_MAX, _OUTPUT_GAIN = range(7, 13)


def _is_stored(value: ir.Value, rank: int) -> bool:
    return value.is_initializer() and value.shape is not None and value.shape.rank() == rank


_CLAMP = Op("Clip", anything, *[lambda bound: _is_stored(bound, rank=0)] * 2)
_NORM = Op(
    "RMSNormalization",
    anything,
    lambda gain: _is_stored(gain, rank=1),
    epsilon=anything,
    axis=(None, -1),
    stash_type=(None, 1),
)
_RESHAPE = Op("Reshape", anything, lambda shape: constant_of(shape) is not None)
_ACTIVATIONS = (
    Op("QuickGelu", anything, domain=CONTRIB, alpha=anything),
    Op("FastGelu", anything, domain=CONTRIB),
)


def take_bounds_and_factor(node: ir.Node) -> None:
    """This must run before a product takes the norm or the activation of its input."""
    if _CLAMP.matches(node):
        if (product := _open_product(node.inputs[0])) and _lacks(product, _OUTPUT_MIN):
            _give(product, {_OUTPUT_MIN: node.inputs[1], _OUTPUT_MAX: node.inputs[2]})
            _bypass(node, product)
    elif _is_row_product(node) and not attributes_of(node)["before"] and _lacks(node, _FACTOR, _INPUT_MIN):
        if clamp := made_by(node.inputs[_X], _CLAMP):
            _give(node, dict(zip((_X, _INPUT_MIN, _INPUT_MAX), clamp.inputs, strict=True)))
        gate = made_by(node.inputs[_X], Op("Mul", anything, anything))
        activation = made_by(gate.inputs[0], *_ACTIVATIONS) if gate else None
        if gate and activation and _have_one_shape(activation.inputs[0], gate.inputs[1]):
            _give(node, {_X: gate.inputs[0], _FACTOR: gate.inputs[1]})


def take_output_norm(node: ir.Node) -> None:
    """The norm can be over whole rows, or over each head between two reshapes."""
    if not _NORM.matches(node) or node.inputs[1] is None or node.inputs[1].shape is None:
        return
    (source, gain), size, last = node.inputs, node.inputs[1].shape[0], node
    if split := made_by(source, _RESHAPE):
        join = _only_reader(node.outputs[0])
        if not _only_reader(source) or not join or not _RESHAPE.matches(join):
            return
        source, last = split.inputs[0], join
    if not (product := _open_product(source)):
        return
    width = output_width(product)
    if split:
        shapes = [constant_of(each.inputs[1]).tolist() for each in (split, last)]
        fits = isinstance(size, int) and shapes == [[0, 0, width / size, size], [0, 0, width]]
    else:
        fits = size == width
    if fits and not last.outputs[0].is_graph_output():
        _give(product, {_OUTPUT_GAIN: gain})
        product.attributes.add(ir.AttrInt64("output_norm", 1))
        product.attributes.add(ir.AttrFloat32("output_epsilon", attributes_of(node)["epsilon"]))
        _bypass(last, product)


def _is_row_product(node: ir.Node | None) -> bool:
    return node is not None and (node.domain, node.op_type) == (DOMAIN, "RowProduct")


def _open_product(value: ir.Value | None) -> ir.Node | None:
    """The RowProduct that makes `value`, if it can do more to its output, and only one node reads that."""
    node = value.producer() if value is not None else None
    reader = _only_reader(value)
    if node is None or reader is None or reader.outputs[0].is_graph_output() or not _is_row_product(node):
        return None
    return node if _lacks(node, _BIAS, _ADDEND, _OUTPUT_GAIN) else None


def _only_reader(value: ir.Value | None) -> ir.Node | None:
    if value is None or value.is_graph_output() or len(value.uses()) != 1:
        return None
    return value.consumers()[0]


def _have_one_shape(*values: ir.Value | None) -> bool:
    """The kernel cannot broadcast. Products of one input with as many outputs have the same shape."""
    products = [node for each in values if each is not None and (node := each.producer())]
    if len(products) != len(values) or not all(map(_is_row_product, products)):
        return False
    return len({(each.inputs[_X], output_width(each)) for each in products}) == 1


def output_width(product: ir.Node) -> int:
    """Of either kind of product. Its scales have a row for each output."""
    scales = product.inputs[_SCALES]
    assert scales is not None and scales.shape is not None
    return int(scales.shape.numpy()[0])


def _lacks(product: ir.Node, *indices: int) -> bool:
    return all(index >= len(product.inputs) or product.inputs[index] is None for index in indices)


def _give(product: ir.Node, inputs: Mapping[int, ir.Value | None]) -> None:
    product.resize_inputs(max(len(product.inputs), max(inputs) + 1))
    for index, value in inputs.items():
        product.replace_input_with(index, value)


def _bypass(node: ir.Node, product: ir.Node) -> None:
    """The product now gives what `node` gave."""
    node.outputs[0].replace_all_uses_with(product.outputs[0])
