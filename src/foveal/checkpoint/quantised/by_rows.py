"""FP8, compressed-tensors and ModelOpt. They keep a layer's axes, and name its parts after its weight."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.checkpoint.codes import unpack
from foveal.checkpoint.quantised.parts import check_part, misfit, missing, span
from foveal.checkpoint.quantised.settings import Quantisation, Scheme
from foveal.checkpoint.quantised.tensor import Layout, Levels, Quantised
from foveal.checkpoint.stored import DTYPES, Stored, chunk_rows
from foveal.checkpoint.weight import Floats

_Parts = Mapping[str, Stored]  # by the end of their names; "values" is the weight itself
_Rows = Callable[[slice], NDArray[Any]]

# Each part's role, by what follows the weight's name. `scale_inv` multiplies, despite its name.
_ROLES = {
    "_scale": "scale",
    "_scale_inv": "scale",
    "_weight_scale": "scale",  # ModelOpt's stacked experts
    "_scale_2": "multiplier",
    "_weight_scale_2": "multiplier",
    "_global_scale": "divisor",
    "_zero_point": "zeros",
    "_shape": "shape",
}
_FLOATS = (*DTYPES, "F8_E4M3", "F8_E8M0")


def find(stored: Mapping[str, Stored], settings: Quantisation) -> Iterator[Quantised]:
    for values in stored.values():
        name = values.name.removesuffix("_packed")
        if len(values.shape) not in (2, 3) or name.endswith(tuple(_ROLES)):
            continue
        if name == values.name and values.dtype not in ("F8_E4M3", "I8", "U8"):
            continue
        parts = {role: stored[name + end] for end, role in _ROLES.items() if name + end in stored}
        if "scale" not in parts:
            raise missing(f"{name}_scale_inv" if settings.method == "FP8" else f"{name}_scale")
        parts["values"] = values
        scheme, inputs = _scheme(name, parts, settings)
        shape = (*values.shape[:-1], inputs)
        # Stacked experts are a parameter of their own, but compressed-tensors names them like a layer.
        name = name.removesuffix(".weight") if len(shape) == 3 else name
        layout = partial(_layout, parts, shape, scheme, settings)
        yield Quantised(name, values.shard, shape, list(parts.values()), layout)


def _scheme(name: str, parts: _Parts, settings: Quantisation) -> tuple[Scheme, int]:
    """The config's scheme that stores values in this way, and the number of inputs."""
    values = parts["values"]
    check_part(values, ["F8_E4M3", "U8", "I8", "I32"])
    kind, width = {"F8_E4M3": "fp8", "U8": "nvfp4"}.get(values.dtype, "int"), values.shape[-1]
    schemes, inputs = [each for each in settings.schemes if each.kind == kind], width
    if kind == "nvfp4":
        inputs = 2 * width
        if not parts.keys() & {"multiplier", "divisor"}:
            raise missing(f"{name}_scale_2" if settings.method == "ModelOpt" else f"{name}_global_scale")
    elif values.dtype == "I32":
        if "shape" not in parts:
            raise missing(f"{name}_shape")
        check_part(parts["shape"], ["I32", "I64"])
        inputs = int(parts["shape"].whole().flat[-1])
        schemes = [each for each in schemes if math.ceil(inputs * each.bits / 32) == width]
    if not schemes:
        raise misfit(values)
    return max(schemes, key=lambda each: each.bits), inputs


def _layout(parts: _Parts, shape: tuple[int, ...], scheme: Scheme, settings: Quantisation) -> Layout:
    alike = [each for each in settings.schemes if each.kind == scheme.kind]
    blocks = [each.block for each in alike]
    check_part(parts["scale"], _FLOATS)
    scales, size = _for_each_row(parts["scale"], shape, blocks)
    factors: dict[str, _Rows] = {}
    for role in sorted(parts.keys() & {"multiplier", "divisor"}):
        check_part(parts[role], DTYPES)
        factors[role], length = _for_each_row(parts[role], shape, [])
        if length != shape[-1]:
            raise misfit(parts[role])
    if "zeros" not in parts and all(each.has_zeros for each in alike):
        raise missing(parts["scale"].name.removesuffix("scale") + "zero_point")
    points = _zero_points(parts["zeros"], parts["scale"], scheme) if "zeros" in parts else None
    zeros = _for_each_row(points, shape, blocks)[0] if points else None
    middle = np.uint8(1 << (scheme.bits - 1) if scheme.kind == "int" else 0)

    def levels(wanted: slice) -> Iterator[Levels]:
        for rows in chunk_rows(shape, wanted, quantised=True):
            own = scales(rows).astype(np.float32)
            with np.errstate(all="ignore"):  # a damaged scale is reported with the weights that it spoils
                for role, factor in factors.items():
                    (np.multiply if role == "multiplier" else np.divide)(own, factor(rows), out=own)
            values = _levels(parts["values"], scheme, rows)[..., : shape[-1]]
            yield Levels(values, own, zeros(rows) if zeros else np.broadcast_to(middle, own.shape))

    return Layout(replace(scheme, block=(1, size), has_zeros=zeros is not None), levels)


def _levels(part: Stored, scheme: Scheme, rows: slice) -> NDArray[Any]:
    values = part.read(rows)
    if scheme.kind != "int":
        return _byte_table(scheme.kind).take(values.view(np.uint8), axis=0).reshape(*values.shape[:-1], -1)
    if part.dtype == "I32":
        return unpack(values, scheme.bits)
    unsigned = values.view(np.uint8) + np.uint8(1 << (scheme.bits - 1))  # as packed words hold them
    if int(unsigned.max()) >> scheme.bits:
        raise misfit(part)
    return unsigned


@cache
def _byte_table(kind: str) -> Floats:
    """The one or two floats that each byte stands for."""
    import ml_dtypes

    every = np.arange(256, dtype=np.uint8)[:, None]
    if kind == "fp8":
        return np.asarray(every.view(ml_dtypes.float8_e4m3fn), np.float32)
    return np.asarray(unpack(every, 4).view(ml_dtypes.float4_e2m1fn), np.float32)


def _zero_points(zeros: Stored, scale: Stored, scheme: Scheme) -> Stored:
    """As levels, with the shape of the scales. Packed ones lie along the outputs."""
    if zeros.dtype != "I32" or scheme.kind != "int":
        check_part(zeros, {"int": ["I8"], "fp8": ["F8_E4M3"]}.get(scheme.kind, []), scale.shape)
        return replace(zeros, read=partial(_levels, zeros, scheme))
    if len(scale.shape) < 2:
        raise misfit(zeros)
    (*matrices, outputs, groups), bits = scale.shape, scheme.bits
    check_part(zeros, ["I32"], (*matrices, math.ceil(outputs * bits / 32), groups))

    def read(rows: slice) -> NDArray[np.uint8]:
        if matrices:
            return unpack(zeros.read(rows).mT, bits).mT[:, :outputs]
        first, skipped = divmod(rows.start, 32 // bits)
        words = zeros.read(slice(first, math.ceil(rows.stop * bits / 32)))
        return unpack(words.T, bits).T[skipped : skipped + rows.stop - rows.start]

    return replace(zeros, shape=scale.shape, read=read)


def _for_each_row(part: Stored, shape: tuple[int, ...], blocks: list[tuple[int, int]]) -> tuple[_Rows, int]:
    """Spreads a grid of scales over the weight's rows. Also gives the number of inputs in one of its cells.

    The grid may have one cell, one for each row or expert, or one for each block.
    """
    if len(part.shape) > len(shape):
        raise misfit(part)
    grid = (*part.shape, *[1] * (len(shape) - len(part.shape)))
    stated = [[], [rows for rows, _ in blocks], [columns for _, columns in blocks]][-len(shape) :]
    spans = [span(part, *each) for each in zip(shape, grid, stated, strict=True)]

    def read(rows: slice) -> NDArray[Any]:
        cells = np.arange(rows.start, rows.stop) // spans[0]
        first = int(cells[0])
        values: NDArray[Any] = part.read(slice(first, int(cells[-1]) + 1)).reshape(-1, *grid[1:])[
            cells - first
        ]
        return values.take(np.arange(shape[1]) // spans[1], axis=1) if len(shape) == 3 else values

    return read, spans[-1]
