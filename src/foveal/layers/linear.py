"""The one linear layer, in every precision."""

import math
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import cache

import numpy as np
from numpy.typing import NDArray

from foveal.checkpoint.weight import Floats, Weight, stack
from foveal.graph import quantize
from foveal.graph.builder import FUSED, Graph, Value, narrow
from foveal.graph.shortcuts import Shortcut
from foveal.layers.residual import Residual

# Blocks of 128 prefill a little faster, but their kernel rounds a row differently alone and in a batch.
BLOCK = {8: 64, 4: 32}
ROTATION = 64
_TOWER_ROTATION = 32  # a tower's many rows make it costly, and 64 is barely more accurate
_SMALLEST_ROTATION = 16

Stored = Sequence[Value]  # codes and scales


class Role(Enum):
    """What a layer does, which decides how it can be quantised."""

    DECODER = auto()  # few rows at a time, from several requests: bound by memory
    SENSITIVE = auto()  # as DECODER, but never below 8 bits
    TOWER = auto()  # many rows of one picture: bound by arithmetic, and never below 8 bits
    TOWER_UNEVEN = auto()  # as TOWER, on rows that no norm has brought to one size
    EXACT = auto()  # never quantised


def linear(g: Graph, x: Value, name: str, inputs: int, outputs: int, *, bias: bool, role: Role) -> Value:
    """The checkpoint's layer `name`."""
    return stacked_linear(g, x, {name: outputs}, inputs, bias=bias, role=role)


def stacked_linear(
    g: Graph, x: Value, outputs: dict[str, int], inputs: int, *, bias: bool, role: Role
) -> Value:
    """Several of the checkpoint's layers as one product, with their outputs side by side."""
    return product(g, x, *stacked(g, outputs, inputs, bias=bias), role)


def stacked(g: Graph, outputs: dict[str, int], inputs: int, *, bias: bool) -> tuple[Weight, Weight | None]:
    """The weights of several layers stacked as one, and likewise their biases."""

    def take(kind: str, *columns: int) -> Weight:
        return stack([g.tensors.take(f"{name}.{kind}", rows, *columns) for name, rows in outputs.items()])

    return take("weight", inputs), take("bias") if bias else None


def normed_product(
    g: Graph, stream: Residual, norm: str, weight: Weight, bias: Weight | None, role: Role
) -> Value:
    """A decoder's RMS norm, then a product."""
    x, rescale = balanced_norm(g, stream, norm, weight)
    return product(g, x, rescale(weight), bias, role)


def balanced_norm(
    g: Graph, stream: Residual, norm: str, weight: Weight
) -> tuple[Value, Callable[[Weight], Weight]]:
    """A decoder's RMS norm, and the change that every weight needs before it multiplies the result.

    Small columns of weights tend to meet large activations. Before they are quantised, the norm's
    gain takes over part of the size of each column of `weight`, which evens out both at no cost to a run.
    """
    if not g.quantised:
        return stream.rms_norm(norm), lambda each: each
    balance = cache(lambda: quantize.column_balance(weight.chunks()))
    return stream.rms_norm(norm, balance), lambda each: each.map(lambda rows: rows / balance())


def product(g: Graph, x: Value, weight: Weight, bias: Weight | None, role: Role) -> Value:
    """x [batch, rows, in] times weight [out, in], plus bias."""
    offset = None if bias is None else g.floats(bias)
    if not g.quantised or role is Role.EXACT:
        return _add(g, g.op("FusedMatMul", x, store_floats(g, weight), domain=FUSED, transB=1), offset)
    by_rows = role in (Role.TOWER, Role.TOWER_UNEVEN) and g.form == "cpu"
    largest, form = _TOWER_ROTATION if by_rows else ROTATION, {"inputs": weight.shape[-1]}
    rotated, weight = hadamard_rotate(g, x, weight, largest)
    form["rotation"] = math.gcd(weight.shape[-1], largest)
    if by_rows:
        kind, stored = "RowProduct", _store_columns(g, weight)
        y = _integer_product(g, rotated, weight, stored, offset, per_row=role is Role.TOWER_UNEVEN)
    else:
        form["bits"] = bits = 4 if g.precision == "int4" and role is Role.DECODER else 8
        kind, stored = "BlockProduct", store_blocks(g, weight, bits, BLOCK[bits])
        y = _block_product(g, rotated, weight, stored, offset, bits)
    g.offer(Shortcut(y, kind, (x, *stored, offset), form))
    return y


def _add(g: Graph, x: Value, offset: Value | None) -> Value:
    return x if offset is None else g.op("Add", x, offset)


def store_floats(g: Graph, weight: Weight) -> Value:
    if g.precision == "f16" and g.stored != np.float16:  # x86 has no f16 products; this widens at load
        return g.cast(g.floats(weight, np.float16), g.dtype)
    return g.floats(weight)


def hadamard_rotate(g: Graph, x: Value, weight: Weight, largest: int) -> tuple[Value, Weight]:
    """Rotate the input and the weights alike, which leaves their product as it was.

    A few channels are far larger than the rest, and would take up the whole range of any scale that
    they share. The rotation spreads them over their neighbours.
    """
    step = largest if g.static else _SMALLEST_ROTATION  # accelerators take only whole blocks
    if extra := -weight.shape[-1] % step:  # such as Qwen2.5-VL's 3,420
        x = g.op("Pad", x, g.constant([0, 0, 0, 0, 0, extra], np.int64))
        padded = (weight.shape[0], weight.shape[1] + extra)
        weight = weight.map(lambda rows: np.pad(rows, ((0, 0), (0, extra))), padded)
    inputs = weight.shape[-1]
    size = math.gcd(inputs, largest)
    rotation = quantize.hadamard(size)

    def swapped(groups: Value) -> Value:  # QNN cannot compile the product directly between two reshapes
        return g.op("Transpose", groups, perm=[0, 2, 1, 3]) if g.static else groups

    x = swapped(
        g.op("MatMul", swapped(g.reshape(x, 0, 0, inputs // size, size)), g.constant(rotation, g.dtype))
    )
    rotated = weight.map(lambda rows: (rows.reshape(-1, size) @ rotation).reshape(rows.shape))
    return g.reshape(x, 0, 0, inputs), rotated


def store_blocks(g: Graph, weight: Weight, bits: int, block: int, *, flat: bool = False) -> Stored:
    """The codes, and a scale for each block of a row. Unless `flat`, a block's codes get their own axis."""
    *outer, inputs = weight.shape
    blocks, block_bytes = math.ceil(inputs / block), block * bits // 8

    def chunks() -> Iterator[tuple[NDArray[np.uint8], Floats]]:
        for rows in weight.chunks():
            codes, scales = quantize.to_blocks(rows.reshape(-1, inputs), bits, block)
            yield codes, narrow(weight.name, scales, g.stored)

    row = (blocks * block_bytes,) if flat else (blocks, block_bytes)
    codes, scales = g.store(
        chunks(),
        (weight.name, (*outer, *row), np.uint8),
        (f"{weight.name}.scales", (*outer, blocks), g.stored),
    )
    return codes, g.widened(scales)


def _store_columns(g: Graph, weight: Weight) -> Stored:
    """Codes [inputs, outputs], and a scale for each output."""
    outputs, inputs = weight.shape

    def chunks() -> Iterator[tuple[NDArray[np.int8], Floats]]:
        codes, scales = zip(*map(quantize.to_unsaturating_rows, weight.chunks()), strict=True)
        yield np.concatenate(codes).T, np.concatenate(scales)

    return g.store(
        chunks(), (weight.name, (inputs, outputs), np.int8), (f"{weight.name}.scales", (outputs,), np.float32)
    )


def _block_product(
    g: Graph, x: Value, weight: Weight, stored: Stored, offset: Value | None, bits: int
) -> Value:
    """Weights and activations both get a scale for each block of a row, so no row affects another."""
    outputs, inputs = weight.shape
    inside, after = (None, offset) if g.static else (offset, None)  # QNN takes no bias in the operator
    rest: Sequence[Value | None] = () if inside is None else (None, None, inside)
    sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": BLOCK[bits]}
    return _add(g, g.op("MatMulNBits", x, *stored, *rest, domain=FUSED, accuracy_level=4, **sizes), after)


def _integer_product(
    g: Graph, x: Value, weight: Weight, stored: Stored, offset: Value | None, *, per_row: bool
) -> Value:
    """A plain int8 product, the fastest that a CPU has.

    Unless `per_row`, the whole input shares one scale. So a run must hold one picture or tile, or
    its result would depend on the others.
    """
    (packed, scale), inputs = stored, weight.shape[-1]
    if not per_row:
        return g.op("DynamicQuantizeMatMul", x, packed, scale, None, offset, domain=FUSED)

    last, middle = g.constant([-1], np.int64), g.constant(128, np.uint8)
    peaks = g.op("Max", g.op("ReduceMax", x, last), g.op("Neg", g.op("ReduceMin", x, last)))
    steps = g.op("Max", g.op("Div", peaks, g.constant(127, np.float32)), g.constant(1e-30, np.float32))
    x = g.op(
        "QuantizeLinear", x, steps, g.op("Expand", middle, g.op("Shape", steps)), axis=2, block_size=inputs
    )
    y = g.op("MatMulIntegerToFloat", x, packed, g.constant(1, np.float32), scale, middle, domain=FUSED)
    return _add(g, g.op("Mul", y, steps), offset)
