"""A tensor that is read a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Weight:
    """A tensor that is not in memory. `chunks()` yields it in float32, cut along its first axis."""

    name: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterator[Floats]]

    def map(self, change: Callable[[Floats], Floats], shape: tuple[int, ...] | None = None) -> "Weight":
        """Apply `change` to each chunk. Pass `shape` if the result has a different shape."""
        return Weight(self.name, shape or self.shape, lambda: map(change, self.chunks()))

    def map_rows(self, change: Callable[[Floats, slice], Floats]) -> "Weight":
        """Like `map`, but `change` also gets the slice of rows that the chunk covers."""

        def chunks() -> Iterator[Floats]:
            start = 0
            for rows in self.chunks():
                yield change(rows, slice(start, start := start + len(rows)))

        return Weight(self.name, self.shape, chunks)

    def rows(self, start: int, stop: int) -> "Weight":
        cut = self.map_rows(
            lambda rows, where: rows[max(start - where.start, 0) : max(stop - where.start, 0)]
        )
        shape = (stop - start, *self.shape[1:])
        return Weight(f"{self.name}[{start}:{stop}]", shape, lambda: filter(len, cut.chunks()))

    def as_matrix(self) -> "Weight":
        columns = math.prod(self.shape[1:])
        return self.map(lambda rows: rows.reshape(-1, columns), (self.shape[0], columns))

    def whole(self) -> Floats:
        return np.concatenate(list(self.chunks()))

    def equals(self, other: "Weight") -> bool:
        return self.shape == other.shape and all(map(np.array_equal, self.chunks(), other.chunks()))


def stack(parts: Sequence[Weight]) -> Weight:
    """The parts' rows, one after another."""
    name = "+".join(part.name for part in parts)
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Weight(name, shape, lambda: (rows for part in parts for rows in part.chunks()))
