"""Quantises a page's vectors to 3 bits a value. Nothing is trained, so the codes depend only on that page.

A vector is the page's mean plus `step * (code - 3.5)`. With the width padded to a multiple of 32, and
the last vector repeated up to a multiple of 16, the bytes are:

    mean    float32 [width]
    steps   float16 [vectors]
    planes  uint8   [vectors / 16, width / 32, 3, 16, 4]

The three bytes at [block, group, :, row, i] hold values i, 4 + i, ... 28 + i of that row's group. Byte p has
values 2p and 2p + 1 of those eight in its low six bits. The top two of bytes 0 and 1 are the low bits of
the last two values, and the top two of byte 2 are their high bits.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_BLOCK, _GROUP = 16, 32
_MIDDLE = np.float32(3.5)
_BEST_STEP = 0.586  # in standard deviations, for eight even levels over a normal distribution


def encode(vectors: Floats) -> bytes:
    """Quantise unit vectors. Each step is chosen to bring the decoded vector's length close to 1."""
    vectors = np.pad(padded(vectors), ((0, -len(vectors) % _BLOCK), (0, 0)), "edge")
    mean = vectors.mean(axis=0)
    rest = vectors - mean
    spread = np.sqrt(np.mean(rest * rest, axis=1, keepdims=True))
    codes = (np.floor(rest / (_BEST_STEP * spread).clip(1e-12)) + 4).clip(0, 7)
    levels = codes - _MIDDLE
    square, along = np.sum(levels * levels, axis=1), np.sum(levels * mean, axis=1)
    closest = np.sum(levels * rest, axis=1) / square
    root = np.sqrt((along * along + square * (1 - np.sum(mean * mean))).clip(0))
    steps = ((root - along) / square).clip(closest, 1.15 * closest)

    parts = (
        codes.astype(np.uint8).reshape(-1, _BLOCK, vectors.shape[1] // _GROUP, 8, 4).transpose(3, 0, 2, 1, 4)
    )
    tops = np.stack([parts[6] & 3, parts[7] & 3, parts[6] >> 2 | parts[7] >> 2 << 1])
    planes = np.moveaxis(parts[0:6:2] | parts[1:6:2] << 3 | tops << 6, 0, 2)
    return b"".join(part.tobytes() for part in (mean.astype("<f4"), steps.astype("<f2"), planes))


def decode(page: bytes | Bytes, width: int) -> Floats:
    """A page's approximate vectors, including the repeats of the last one that pad it."""
    data, full = np.frombuffer(page, np.uint8), width + -width % _GROUP
    count = (len(data) - 4 * full) // (2 + 3 * full // 8)
    mean, steps, packed = np.split(data, [4 * full, 4 * full + 2 * count])
    planes = np.moveaxis(packed.reshape(count // _BLOCK, -1, 3, _BLOCK, 4), 2, 0)
    parts = [plane >> shift & 7 for plane in planes for shift in (0, 3)]
    parts += [planes[0] >> 6 | planes[2] >> 4 & 4, planes[1] >> 6 | planes[2] >> 5 & 4]
    words = np.stack([part.view(np.uint32)[..., 0].swapaxes(1, 2) for part in parts], axis=-1)
    vectors: Floats = np.ascontiguousarray(words).view(np.uint8).reshape(count, full) - _MIDDLE
    vectors *= steps.view("<f2").astype(np.float32)[:, None]
    vectors += mean.view("<f4")
    return vectors[:, :width]


def coded_count(count: int) -> int:
    """How many vectors `decode` returns for a page that had `count`."""
    return count + -count % _BLOCK


def padded(vectors: Floats) -> Floats:
    return np.pad(vectors, ((0, 0), (0, -vectors.shape[1] % _GROUP)))
