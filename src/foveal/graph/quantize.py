"""Rows of float weights to integers and scales. No calibration data is needed."""

from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from foveal.checkpoint.weight import Floats


def to_blocks(rows: Floats, bits: int, block: int) -> tuple[NDArray[np.uint8], Floats]:
    """MatMulNBits' layout: unsigned codes [rows, blocks, bytes], and scales [rows, blocks]."""
    half = 1 << (bits - 1)
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % block))).reshape(len(rows), -1, block)
    high, low = blocks.max(axis=-1), blocks.min(axis=-1)
    # The codes reach one further below zero than above, so the sign of the scale puts the peak there.
    scales = np.where(high > -low, high, low) / np.float32(-half)
    codes = (_divide(blocks, scales).clip(-half, half - 1) + half).astype(np.uint8)
    if bits == 4:
        codes = codes[..., 0::2] | (codes[..., 1::2] << 4)
    return codes, scales


def to_rows(rows: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Signed bytes, and one scale a row."""
    scales = np.abs(rows).max(axis=-1) / np.float32(127)
    return _divide(rows, scales).astype(np.int8), scales


def to_unsaturating_rows(rows: Floats) -> tuple[NDArray[np.int8], Floats]:
    """As `to_rows`, for an integer product that is exact on every CPU.

    Without VNNI, x86 adds each pair of neighbouring byte products into 16 bits, and clips the sum.
    An activation is at most 255, so nothing clips while the two weights sum to at most 128 in size.
    That costs about half a bit, where 7-bit weights would cost a whole one.
    """
    pairs = np.abs(rows[:, 0:-1:2] + rows[:, 1::2]).max(axis=-1, initial=0)
    scales = np.maximum(np.abs(rows).max(axis=-1), pairs) / np.float32(127)  # 127 leaves room to round
    return _divide(rows, scales).astype(np.int8), scales


def column_balance(chunks: Iterable[Floats]) -> Floats:
    """The square root of each column's size, relative to the mean, and held within a factor of 8."""
    squares = np.sum([np.square(rows).sum(axis=0, dtype=np.float64) for rows in chunks], axis=0)
    balance: Floats = ((squares / (squares.mean() or 1)) ** 0.25).clip(1 / 8, 8).astype(np.float32)
    return balance


@cache
def hadamard(size: int) -> Floats:
    """A rotation that spreads each of `size` channels evenly over all of them. It is its own inverse."""
    if size == 1:
        return np.ones((1, 1), np.float32)
    return np.asarray(np.kron([[1, 1], [1, -1]], hadamard(size // 2)) / np.sqrt(2), np.float32)


def _divide(values: Floats, scales: Floats) -> Floats:
    return np.asarray(np.rint(values / np.where(scales == 0, np.float32(1), scales)[..., None]), np.float32)
