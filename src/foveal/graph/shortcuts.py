"""The kernels that layers offer in place of several stock nodes, and the exact nodes that each computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from foveal.graph.patterns import CONTRIB, Op, anything, constant_of, made_by
from foveal.graph.quantize import hadamard


@dataclass(frozen=True)
class Shortcut:
    """A CPU kernel that can compute `result` in place of the stock nodes that lead to it."""

    result: ir.Value
    kind: str
    # Of a product with weights: x, codes, scales and bias. Zero points follow three inputs that fusion fills.
    inputs: Sequence[ir.Value | None]
    attributes: Mapping[str, int]

    def is_exact(self) -> bool:
        """Whether the nodes between the inputs and the result do what the kernel does, and nothing else."""
        return made_by(self.result, *_STOCK_FORMS[self.kind](self)) is not None


def _block_product(shortcut: Shortcut) -> list[Op]:
    _, codes, scales, bias, *rest = shortcut.inputs
    zeros = rest[-1] if rest else None
    x, width = _rotated(shortcut)
    bits = shortcut.attributes["bits"]
    form = {"K": width, "N": anything, "bits": bits, "block_size": 8 * bits, "accuracy_level": 4}

    def product(bias: ir.Value | None) -> Op:
        return _contrib("MatMulNBits", x, codes, scales, zeros, None, bias, **form)

    return [product(bias), _plus(product(None), bias)]


def _row_product(shortcut: Shortcut) -> list[Op]:
    """Two stock forms match: one with a single scale for the input, and one with a scale for each row."""
    _, codes, scales, bias = shortcut.inputs
    x, width = _rotated(shortcut)
    last, zero_point = np.array([-1]), np.array(128)
    peaks = Op("Max", Op("ReduceMax", x, last), Op("Neg", Op("ReduceMin", x, last)))
    steps = Op("Max", Op("Div", peaks, np.array(127)), np.array(1e-30, np.float32))
    zero_points = Op("Expand", zero_point, Op("Shape", steps))
    levels = Op("QuantizeLinear", x, steps, zero_points, axis=2, block_size=width)
    sums = _contrib("MatMulIntegerToFloat", levels, codes, np.array(1), scales, zero_point, zero_point)
    return [
        _contrib("DynamicQuantizeMatMul", x, codes, scales, zero_point, bias),
        _plus(Op("Mul", sums, steps), bias),
    ]


def _table_product(shortcut: Shortcut) -> list[Op]:
    x, blocks, table = shortcut.inputs
    assert blocks is not None and blocks.shape is not None
    size = blocks.shape[-1]

    def joins_blocks(shape: ir.Value) -> bool:
        axes = constant_of(shape)
        return axes is not None and axes[2:].tolist() == [-1, size]

    held = Op("Reshape", Op("Cast", Op("Gather", blocks, table), to=ir.DataType.FLOAT.value), joins_blocks)
    return [_contrib("FusedMatMul", x, held, transB=shortcut.attributes["transposed"])]


def _rotated(shortcut: Shortcut) -> tuple[object, int]:
    """A product's input after its padding and its Hadamard rotation, and its width by then."""
    inputs, size = shortcut.attributes["inputs"], shortcut.attributes["rotation"]
    extra = -inputs % size
    x: object = shortcut.inputs[0]
    if size == 1:
        return x, inputs
    if extra:
        x = Op("Pad", x, np.array([0, 0, 0, 0, 0, extra]))
    groups, rotation = Op("Reshape", x, np.array([0, 0, (inputs + extra) // size, size])), hadamard(size)

    def swapped(value: Op) -> Op:
        return Op("Transpose", value, perm=[0, 2, 1, 3])

    forms = (Op("MatMul", groups, rotation), swapped(Op("MatMul", swapped(groups), rotation)))
    return Op("Reshape", forms, np.array([0, 0, inputs + extra])), inputs + extra


def _plus(product: Op, bias: ir.Value | None) -> Op:
    return product if bias is None else Op("Add", product, bias)


def _contrib(kind: str, *inputs: object, **attributes: object) -> Op:
    return Op(kind, *inputs, domain=CONTRIB, outputs=(0,), **attributes)


_STOCK_FORMS = {"BlockProduct": _block_product, "RowProduct": _row_product, "TableProduct": _table_product}
