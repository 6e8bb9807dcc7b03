"""One quantised tensor, whatever its format: levels, with a scale and perhaps a zero point for each group."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal.checkpoint.codes import BLOCK, BLOCK_SIZE, Blocks, Codes, pack_nibbles
from foveal.checkpoint.quantised.settings import Scheme
from foveal.checkpoint.stored import Stored, check_shape, finite
from foveal.checkpoint.weight import Floats, Seekable, Weight


class Levels(NamedTuple):
    """A chunk of rows. Its weights are (levels - zeros) * scales."""

    levels: NDArray[Any]  # [..., rows, inputs]; integer levels are never negative
    scales: Floats  # [..., rows, groups]
    zeros: NDArray[Any]  # as `scales`


@dataclass(frozen=True)
class Layout:
    scheme: Scheme  # the second number of its block is the size of a group
    levels: Callable[[slice], Iterator[Levels]]  # of some rows, a chunk at a time
    groups: Callable[[], NDArray[np.integer]] | None = None  # of each input, if the scheme is shuffled
    highest_zero: int = 0  # in a format whose zero points can lie above every level


@dataclass(frozen=True)
class Quantised:
    """Stands in for a `Stored` tensor of floats."""

    name: str
    shard: Path
    shape: tuple[int, ...]
    parts: Sequence[Stored]
    find_layout: Callable[[], Layout]  # checks the parts, and may read the small ones

    @cached_property
    def layout(self) -> Layout:
        return self.find_layout()

    @property
    def obstacle(self) -> str | None:
        """Why Foveal's products cannot take its codes as they are."""
        if obstacle := self.layout.scheme.obstacle:
            return obstacle
        if self.layout.highest_zero > 15:
            return "some of their zero points are 16, which needs a fifth bit"
        return (
            f"their rows are not multiples of {BLOCK_SIZE} weights" if self.shape[-1] % BLOCK_SIZE else None
        )

    def weight(self, shape: tuple[int, ...]) -> Weight:
        check_shape(self.name, self.shape, shape)
        layout, sources = self.layout, (self.name,)
        if self.obstacle:
            return Weight(self.name, shape, Seekable(self._floats, shape[0]), sources)
        has_zeros = layout.scheme.has_zeros or layout.scheme.bits != 4
        blocks = Seekable(lambda rows: map(self._blocks, layout.levels(rows)), shape[0])
        return Weight(self.name, shape, Codes(blocks, has_zeros), sources)

    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(part.digest() for part in self.parts)).digest()

    def _floats(self, rows: slice) -> Iterator[Floats]:
        layout, inputs = self.layout, self.shape[-1]
        size = layout.scheme.block[1]
        groups = layout.groups() if layout.groups else np.arange(inputs) // size
        for levels, scales, zeros in layout.levels(rows):
            values = levels.astype(np.float32, order="C", copy=False)
            if layout.groups or inputs % size:
                by_group, scales, zeros = values, scales[..., groups], zeros[..., groups]
            else:
                by_group, scales, zeros = (
                    values.reshape(*scales.shape, size),
                    scales[..., None],
                    zeros[..., None],
                )
            with np.errstate(all="ignore"):  # a damaged scale is reported below
                by_group -= zeros
                by_group *= scales
            yield finite(self.name, values)

    def _blocks(self, chunk: Levels) -> Blocks:
        groups = np.arange(0, self.shape[-1], BLOCK_SIZE) // self.layout.scheme.block[1]
        blocks = np.empty((*chunk.levels.shape[:-1], len(groups)), BLOCK)
        blocks["codes"] = pack_nibbles(chunk.levels).reshape(*blocks.shape, -1)
        blocks["scale"], blocks["zero"] = (
            finite(self.name, chunk.scales)[..., groups],
            chunk.zeros[..., groups],
        )
        return blocks
