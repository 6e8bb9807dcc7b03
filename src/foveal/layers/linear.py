"""The one linear layer, in every precision."""

import math
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.checkpoint.codes import BLOCK_SIZE, pack_nibbles
from foveal.checkpoint.weight import Floats, Weight, stack
from foveal.graph import quantize
from foveal.graph.builder import FUSED, Graph, Value, narrow
from foveal.graph.rounded import Probe
from foveal.graph.shortcuts import Shortcut
from foveal.layers.residual import Residual
from foveal.layers.rotation import hadamard_rotate
from foveal.layers.row_product import row_product

# Blocks of 128 prefill a little faster, but their kernel rounds a row differently alone and in a batch.
BLOCK = {8: 64, 4: BLOCK_SIZE}
ROTATION = 64
# A decoder narrower than this feels rounding the most and costs the least, so its inputs keep 16 bits.
_NARROW = 1024

Stored = Sequence[Value]  # codes and scales, and then any zero points
Sizes = Callable[[], Floats] | None  # an estimate of the relative size of each input channel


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
    g: Graph,
    stream: Residual,
    norm: str,
    weight: Weight,
    bias: Weight | None,
    role: Role,
    sizes: Sizes = None,
) -> Value:
    """A decoder's RMS norm, then a product."""
    x, rescale = balanced_norm(g, stream, norm, weight, sizes)
    return product(g, x, rescale(weight), bias, role)


def balanced_norm(
    g: Graph, stream: Residual, norm: str, weight: Weight, sizes: Sizes = None
) -> tuple[Value, Callable[[Weight], Weight]]:
    """A decoder's RMS norm, and the change that every weight needs before it multiplies the result.

    Small columns of weights tend to meet large activations. Before they are quantised, the norm's
    gain takes over part of the size of each column of `weight`, which evens out both at no cost to a run.
    """
    if not may_balance(g, weight):
        return stream.rms_norm(norm), lambda each: each
    balance = cache(lambda: quantize.column_balance(weight.chunks(), sizes() if sizes else 1))
    return stream.rms_norm(norm, balance), lambda each: each.map(lambda rows: rows / balance())


def may_balance(g: Graph, *weights: Weight) -> bool:
    """Whether to rescale these weights before they are rounded. That would lose a checkpoint's own codes."""
    return g.quantised and not any(each.codes for each in weights)


def product(g: Graph, x: Value, weight: Weight, bias: Weight | None, role: Role) -> Value:
    """x [batch, rows, in] times weight [out, in], plus bias."""
    if g.quantised and role in (Role.TOWER, Role.TOWER_UNEVEN) and g.form == "cpu":
        return row_product(g, x, weight, bias, per_row=role is Role.TOWER_UNEVEN)
    offset = None if bias is None else g.floats(bias)
    if not g.quantised or role is Role.EXACT:
        return _float_product(g, x, weight, offset)
    if weight.codes:
        return _float_product(g, x, weight, offset) if g.probing else _kept_product(g, x, weight, offset)
    form = {"inputs": weight.shape[-1]}
    rotated, weight = hadamard_rotate(g, x, weight, ROTATION)
    form["rotation"] = math.gcd(weight.shape[-1], ROTATION)
    form["bits"] = bits = 4 if g.precision == "int4" and role is Role.DECODER else 8
    if bits == 8 and role in (Role.DECODER, Role.SENSITIVE) and min(weight.shape) < _NARROW:
        form["input_bits"] = 16
    if g.probing:
        g.probes.append(Probe(rotated, weight, bits))
        return _float_product(g, rotated, weight, offset)
    stored = store_blocks(g, weight, bits, BLOCK[bits])
    y = _block_product(g, rotated, weight, stored, offset, bits)
    g.offer(Shortcut(y, "BlockProduct", (x, *stored, offset), form))
    return y


def _kept_product(g: Graph, x: Value, weight: Weight, offset: Value | None) -> Value:
    """With the checkpoint's own 4-bit codes, in int8 too. They are not rotated, so neither is the input."""
    codes, scales, *zeros = stored = store_codes(g, weight)
    y = _block_product(g, x, weight, stored, offset, 4)
    form = {"inputs": weight.shape[-1], "rotation": 1, "bits": 4, "zero_points": len(zeros)}
    inputs = (x, codes, scales, offset, None, None, None, zeros[0] if zeros else None)
    g.offer(Shortcut(y, "BlockProduct", inputs, form))
    return y


def _float_product(g: Graph, x: Value, weight: Weight, offset: Value | None) -> Value:
    return g.plus(g.op("FusedMatMul", x, store_floats(g, weight), domain=FUSED, transB=1), offset)


def store_floats(g: Graph, weight: Weight) -> Value:
    if g.precision == "f16" and g.stored != np.float16:  # x86 has no f16 products; this widens at load
        return g.cast(g.floats(weight, np.float16), g.dtype)
    return g.floats(weight)


def store_blocks(g: Graph, weight: Weight, bits: int, block: int, *, flat: bool = False) -> Stored:
    """The codes, and a scale for each block of a row. Unless `flat`, a block's codes get their own axis."""
    *outer, inputs = weight.shape
    blocks, block_bytes = math.ceil(inputs / block), block * bits // 8

    def plainly_rounded() -> Iterator[tuple[NDArray[np.uint8], Floats]]:
        for rows in weight.chunks():
            yield quantize.to_blocks(rows.reshape(-1, inputs), bits, block)

    def chunks() -> Iterator[tuple[NDArray[np.uint8], Floats]]:
        for codes, scales in (
            g.rounded[weight.name].chunks() if weight.name in g.rounded else plainly_rounded()
        ):
            yield codes, narrow(weight.name, scales, g.stored)

    row = (blocks * block_bytes,) if flat else (blocks, block_bytes)
    codes, scales = g.store(
        chunks(),
        (weight.name, (*outer, *row), np.uint8),
        (f"{weight.name}.scales", (*outer, blocks), g.stored),
    )
    return codes, g.widened(scales)


def store_codes(g: Graph, weight: Weight, *, flat: bool = False) -> Stored:
    """Like `store_blocks`, for a weight that has the checkpoint's own codes. Nothing is rounded."""
    assert weight.codes is not None
    own, (*outer, inputs) = weight.codes, weight.shape
    blocks = inputs // BLOCK[4]
    row = (inputs // 2,) if flat else (blocks, BLOCK[4] // 2)
    forms = [
        (weight.name, (*outer, *row), np.dtype(np.uint8)),
        (f"{weight.name}.scales", (*outer, blocks), g.stored),
        (f"{weight.name}.zeros", (*outer, math.ceil(blocks / 2)), np.dtype(np.uint8)),
    ][: 3 if own.has_zeros else 2]

    def chunks() -> Iterator[Sequence[NDArray[Any]]]:
        for each in own.blocks():
            pieces = each["codes"], narrow(weight.name, each["scale"], g.stored), pack_nibbles(each["zero"])
            yield pieces[: len(forms)]

    g.kept.update(weight.sources)
    codes, scales, *zeros = g.store(chunks(), *forms)
    return codes, g.widened(scales), *zeros


def kept_experts(g: Graph, gate_up: Weight, down: Weight) -> Sequence[Value | None] | None:
    """QMoE's inputs after the scores, in 4-bit blocks of BLOCK[4], if both can keep their own codes."""
    if not (gate_up.codes and down.codes):
        return None
    if g.form == "cuda" and (gate_up.codes.has_zeros or down.codes.has_zeros):
        return None  # QMoE's results with zero points have been checked only on a CPU
    first, second = ([*store_codes(g, each, flat=True), None] for each in (gate_up, down))
    return [*first[:2], None, *second[:2], *[None] * 4, first[2], second[2]]


def _block_product(
    g: Graph, x: Value, weight: Weight, stored: Stored, offset: Value | None, bits: int
) -> Value:
    """Weights and activations both get a scale for each block of a row, so no row affects another."""
    outputs, inputs = weight.shape
    inside, after = (None, offset) if g.static else (offset, None)  # QNN takes no bias in the operator
    rest: Sequence[Value | None] = () if inside is None else (*[None] * (4 - len(stored)), inside)
    sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": BLOCK[bits]}
    return g.plus(g.op("MatMulNBits", x, *stored, *rest, domain=FUSED, accuracy_level=4, **sizes), after)
