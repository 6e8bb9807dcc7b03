"""The one linear layer, in every precision."""

import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from foveal.checkpoint.tensors import Floats, Weight, stack
from foveal.graph import quantize
from foveal.graph.builder import FUSED, Graph, Value, narrow

_BLOCK = {8: 64, 4: 32}
_ROTATION = 64


class Role(Enum):
    """What a layer does, which decides how it can be quantised."""

    DECODER = auto()  # few rows at a time, from several requests: bound by memory
    SENSITIVE = auto()  # as DECODER, but never below 8 bits
    TOWER = auto()  # many rows of one picture: bound by arithmetic, and never below 8 bits
    TOWER_UNEVEN = auto()  # as TOWER, on rows that differ widely in size
    EXACT = auto()  # never quantised


def linear(g: Graph, x: Value, name: str, inputs: int, outputs: int, *, bias: bool, role: Role) -> Value:
    """The checkpoint's layer `name`."""
    return stacked_linear(g, x, {name: outputs}, inputs, bias=bias, role=role)


def stacked_linear(
    g: Graph, x: Value, outputs: dict[str, int], inputs: int, *, bias: bool, role: Role
) -> Value:
    """Several of the checkpoint's layers on the same input, as one product. Their outputs lie side by side."""

    def joined(kind: str, *columns: int) -> Weight:
        parts = [g.tensors.take(f"{name}.{kind}", rows, *columns) for name, rows in outputs.items()]
        return stack("+".join(part.name for part in parts), parts)

    return product(g, x, joined("weight", inputs), joined("bias") if bias else None, role)


def product(g: Graph, x: Value, weight: Weight, bias: Weight | None, role: Role) -> Value:
    """x [batch, rows, in] times weight [out, in], plus bias."""
    offset = None if bias is None else g.floats(bias)
    if g.precision in ("f32", "f16") or role is Role.EXACT:
        return _add(g, _float_product(g, x, weight), offset)
    if role in (Role.TOWER, Role.TOWER_UNEVEN) and g.target == "cpu":
        return _integer_product(g, x, weight, offset, per_row=role is Role.TOWER_UNEVEN)
    bits = 4 if g.precision == "int4" and role is Role.DECODER else 8
    return _block_product(g, x, weight, offset, bits)


def _add(g: Graph, x: Value, offset: Value | None) -> Value:
    return x if offset is None else g.op("Add", x, offset)


def _float_product(g: Graph, x: Value, weight: Weight) -> Value:
    if g.precision == "f16" and g.dtype != np.float16:  # x86 has no f16 products; this widens at load
        stored = g.cast(g.floats(weight, np.float16), g.dtype)
    else:
        stored = g.floats(weight)
    return g.op("FusedMatMul", x, stored, domain=FUSED, transB=1)


def _block_product(g: Graph, x: Value, weight: Weight, offset: Value | None, bits: int) -> Value:
    """Weights and activations both get a scale for each block of a row, so no row affects another."""
    (outputs, inputs), block = weight.shape, _BLOCK[bits]
    blocks = math.ceil(inputs / block)
    scales: list[Floats] = []

    def codes() -> Iterator[NDArray[np.uint8]]:
        for rows in weight.chunks():
            packed, row_scales = quantize.to_blocks(rows, bits, block)
            scales.append(narrow(weight.name, row_scales, g.dtype))
            yield packed

    packed = g.store(weight.name, (outputs, blocks, block * bits // 8), np.uint8, codes())
    scale = g.store(f"{weight.name}.scales", (outputs, blocks), g.dtype, scales)
    rest: Sequence[Value | None] = () if offset is None else (None, None, offset)
    sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": block}
    return g.op("MatMulNBits", x, packed, scale, *rest, domain=FUSED, accuracy_level=4, **sizes)


def _integer_product(g: Graph, x: Value, weight: Weight, offset: Value | None, *, per_row: bool) -> Value:
    """A plain int8 product, the fastest that a CPU has.

    The whole input shares one scale, so a run must hold one picture or tile, or results would depend
    on the batch. A few channels are far larger than the rest and would take all of that scale's range.
    Rotating the input and the weights alike spreads them out and leaves the product as it was.
    """
    outputs, inputs = weight.shape
    size = math.gcd(inputs, _ROTATION)
    rotation = quantize.hadamard(size)
    rotated = ((rows.reshape(-1, size) @ rotation).reshape(rows.shape) for rows in weight.chunks())
    codes, scales = zip(*map(quantize.to_unsaturating_rows, rotated), strict=True)
    packed = g.store(weight.name, (inputs, outputs), np.int8, [np.concatenate(codes).T])
    scale = g.store(f"{weight.name}.scales", (outputs,), np.float32, scales)

    x = g.op("MatMul", g.reshape(x, -1, size), g.constant(rotation, np.float32))
    x = g.reshape(x, 1, -1, inputs)
    if not per_row:
        return g.op("DynamicQuantizeMatMul", x, packed, scale, None, offset, domain=FUSED)
    lengths = g.op("ReduceL2", x, g.constant([-1], np.int64))
    lengths = g.op("Max", lengths, g.constant(1e-12, np.float32))
    y = g.op("DynamicQuantizeMatMul", g.op("Div", x, lengths), packed, scale, domain=FUSED)
    return _add(g, g.op("Mul", y, lengths), offset)
