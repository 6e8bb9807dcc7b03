"""A checkpoint's own 4-bit codes, in the blocks that Foveal's products take."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BLOCK_SIZE = 32
MIDDLE = 8  # the zero point of codes that state none
# A block's weights are (code - zero) * scale. Two codes share a byte, with the first in its low half.
BLOCK = np.dtype([("codes", np.uint8, BLOCK_SIZE // 2), ("scale", np.float32), ("zero", np.uint8)])

Blocks = NDArray[np.void]  # of BLOCK. It has the axes of the weights, so it can be cut and stacked like them.


@dataclass(frozen=True)
class Codes:
    """Calling it gives the weights in float32, so it serves as the `chunks` of a `Weight`.

    Whatever changes the weights must replace their `chunks`. So codes never outlive their values.
    """

    blocks: Callable[[], Iterator[Blocks]]
    has_zeros: bool  # False if every zero point is MIDDLE

    def __call__(self) -> Iterator[NDArray[np.float32]]:
        for blocks in self.blocks():
            values = unpack(blocks["codes"], 4).astype(np.float32)
            values -= blocks["zero"][..., None]
            values *= blocks["scale"][..., None]
            yield values.reshape(*blocks.shape[:-1], -1)


def pack_nibbles(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Joins neighbours along the last axis. An odd one at the end gets a byte to itself."""
    joined = codes[..., 0::2].copy()
    joined[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return joined


def unpack(words: NDArray[np.integer], bits: int) -> NDArray[np.uint8]:
    """The unsigned fields of 2, 4 or 8 bits along the last axis. Each word starts with its lowest bits."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    fields = np.empty((*octets.shape, 8 // bits), np.uint8)
    for place in range(8 // bits):
        fields[..., place] = (octets >> place * bits) & ((1 << bits) - 1)
    return fields.reshape(*octets.shape[:-1], -1)
