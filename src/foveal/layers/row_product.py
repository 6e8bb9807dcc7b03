"""A vision encoder's int8 product on a CPU, with one scale for each output and for each row of the input."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from foveal.checkpoint.weight import Floats, Weight
from foveal.graph import quantize
from foveal.graph.builder import FUSED, Graph, Value
from foveal.graph.shortcuts import Shortcut
from foveal.layers.rotation import hadamard_rotate

_ROTATION = 32  # a tower's many rows make it costly, and 64 is barely more accurate
_ZERO = 128  # the code of 0


def row_product(g: Graph, x: Value, weight: Weight, bias: Weight | None, *, per_row: bool) -> Value:
    offset = None if bias is None else g.floats(bias)
    form = {"inputs": weight.shape[-1]}
    rotated, weight = hadamard_rotate(g, x, weight, _ROTATION)
    form["rotation"] = math.gcd(weight.shape[-1], _ROTATION)
    stored = _store_columns(g, weight)
    y = _integer_product(g, rotated, weight, stored, offset, per_row=per_row)
    g.offer(Shortcut(y, "RowProduct", (x, *stored, offset), form))
    return y


def _store_columns(g: Graph, weight: Weight) -> Sequence[Value]:
    """Codes [inputs, outputs], and a scale for each output.

    The codes are unsigned, because without VNNI, the stock product of signed ones overflows on x86.
    """
    outputs, inputs = weight.shape

    def chunks() -> Iterator[tuple[NDArray[np.uint8], Floats]]:
        codes, scales = zip(*map(quantize.to_rows, weight.chunks()), strict=True)
        yield (np.concatenate(codes).view(np.uint8) ^ np.uint8(_ZERO)).T, np.concatenate(scales)

    return g.store(
        chunks(),
        (weight.name, (inputs, outputs), np.uint8),
        (f"{weight.name}.scales", (outputs,), np.float32),
    )


def _integer_product(
    g: Graph, x: Value, weight: Weight, stored: Sequence[Value], offset: Value | None, *, per_row: bool
) -> Value:
    """A plain int8 product, the fastest that a CPU has.

    Unless `per_row`, the whole input shares one scale. So a run must hold one picture or tile, or
    its result would depend on the others.
    """
    (packed, scale), inputs = stored, weight.shape[-1]
    middle = g.constant(_ZERO, np.uint8)
    if not per_row:
        return g.op("DynamicQuantizeMatMul", x, packed, scale, middle, offset, domain=FUSED)

    last = g.constant([-1], np.int64)
    peaks = g.op("Max", g.op("ReduceMax", x, last), g.op("Neg", g.op("ReduceMin", x, last)))
    steps = g.op("Max", g.op("Div", peaks, g.constant(127, np.float32)), g.constant(1e-30, np.float32))
    x = g.op(
        "QuantizeLinear", x, steps, g.op("Expand", middle, g.op("Shape", steps)), axis=2, block_size=inputs
    )
    y = g.op(
        "MatMulIntegerToFloat", x, packed, g.constant(1, np.float32), scale, middle, middle, domain=FUSED
    )
    return g.plus(g.op("Mul", y, steps), offset)
