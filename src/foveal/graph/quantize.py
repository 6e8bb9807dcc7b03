"""Quantises rows of float weights to integers and scales. No calibration data is needed."""

from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from foveal.checkpoint.codes import pack_nibbles
from foveal.checkpoint.weight import Floats

_CHUNK_VALUES = 1 << 16  # values, so that every pass over them stays in the CPU's cache
# The 4-bit codes to try for a block's largest value. The lowest real code is -8. More trials gain under 2%.
_PEAK_CODES = (-8, -7.3, -8.7)


def to_blocks(rows: Floats, bits: int, block: int) -> tuple[NDArray[np.uint8], Floats]:
    """Quantise in MatMulNBits' layout: unsigned codes [rows, blocks, bytes], and scales [rows, blocks]."""
    half = 1 << (bits - 1)
    extra = -rows.shape[1] % block
    blocks = (np.pad(rows, ((0, 0), (0, extra))) if extra else rows).reshape(-1, block)
    codes, scales = np.empty(blocks.shape, np.uint8), np.empty(len(blocks), np.float32)
    for start in range(0, len(blocks), _CHUNK_VALUES // block):
        some = slice(start, start + _CHUNK_VALUES // block)
        columns = np.ascontiguousarray(blocks[some].T)  # NumPy is slow to reduce a short last axis
        high, low = columns.max(axis=0), columns.min(axis=0)
        # The codes reach one further below zero than above, so the sign of the scale puts the peak there.
        peaks = np.where(high > -low, high, low)
        normalised = np.asarray(columns / np.where(peaks == 0, np.float32(1), peaks), np.float32)
        levels, steps = (
            _best_int4_fit(normalised) if bits == 4 else (_levels(normalised, -half, half), -1 / half)
        )
        codes[some], scales[some] = (levels + half).astype(np.uint8).T, peaks * steps
    return packed(codes.reshape(len(rows), -1, block), bits), scales.reshape(len(rows), -1)


def packed(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Two neighbouring 4-bit codes share a byte, with the first in its low half."""
    return pack_nibbles(codes) if bits == 4 else codes


def _levels(normalised: Floats, peak_code: float | Floats, half: int) -> Floats:
    return np.asarray(np.rint(normalised * peak_code).clip(-half, half - 1))


def _best_int4_fit(normalised: Floats) -> tuple[Floats, Floats]:
    """For each column, the 4-bit levels and step with the least squared error. No error exceeds one step."""
    steps, fits = [], []
    for code in _PEAK_CODES:
        levels = _levels(normalised, code, 8)
        overlap = np.einsum("ij,ij->j", normalised, levels)
        steps.append(overlap / np.maximum(np.einsum("ij,ij->j", levels, levels), 1))  # by least squares
        fits.append(overlap * steps[-1])
    best = np.argmax(fits, axis=0)
    levels, step = _levels(normalised, np.array(_PEAK_CODES, np.float32)[best], 8), np.choose(best, steps)
    # In one block of 500 the best fit clips the value opposite the peak by more. Plain rounding never does.
    clipped = np.abs(levels * step - normalised).max(axis=0) > np.abs(step)
    levels[:, clipped], step[clipped] = _levels(normalised[:, clipped], -8, 8), -1 / 8
    return levels, step


def to_rows(rows: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Quantise to int8, with one scale for each row."""
    scales = np.abs(rows).max(axis=-1) / np.float32(127)
    return _divide(rows, scales).astype(np.int8), scales


def column_balance(chunks: Iterable[Floats], input_sizes: Floats | float = 1) -> Floats:
    """The square root of each column's norm over its input's size, relative to the median.

    It is clipped to a factor of 8.
    """
    return _balance(_column_squares(chunks) / np.square(input_sizes, dtype=np.float64))


def inner_balance(gate_up: Iterable[Floats], down: Iterable[Floats]) -> Floats:
    """Like `column_balance` for a gated MLP's last layer, and lower where a channel's values will be large.

    A few channels carry values thousands of times the rest. Their gate and up rows are the largest too.
    """
    squares = np.concatenate([np.einsum("ij,ij->i", rows, rows) for rows in gate_up]).astype(np.float64)
    return _balance(_column_squares(down) / np.maximum(squares.reshape(2, -1).prod(axis=0), 1e-30))


def _column_squares(chunks: Iterable[Floats]) -> NDArray[np.float64]:
    return np.asarray(sum(np.einsum("ij,ij->j", rows, rows).astype(np.float64) for rows in chunks))


def _balance(squares: NDArray[np.float64]) -> Floats:
    return np.asarray(((squares / (np.median(squares) or 1)) ** 0.25).clip(1 / 8, 8), np.float32)


@cache
def hadamard(size: int) -> Floats:
    """A rotation that spreads each of `size` channels evenly over all of them. It is its own inverse."""
    if size == 1:
        return np.ones((1, 1), np.float32)
    return np.asarray(np.kron([[1, 1], [1, -1]], hadamard(size // 2)) / np.sqrt(2), np.float32)


def _divide(values: Floats, scales: Floats) -> Floats:
    return np.asarray(np.rint(values / np.where(scales == 0, np.float32(1), scales)[..., None]), np.float32)
