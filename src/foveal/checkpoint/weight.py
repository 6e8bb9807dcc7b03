"""A tensor that is read a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.checkpoint.codes import Codes

Floats = NDArray[np.float32]
_Chunks = Callable[[], Iterator[NDArray[Any]]]


@dataclass(frozen=True)
class Seekable:
    """The `chunks` of a tensor that can give some of its rows without reading those before them."""

    between: Callable[[slice], Iterator[NDArray[Any]]]
    length: int

    def __call__(self) -> Iterator[NDArray[Any]]:
        return self.between(slice(0, self.length))


@dataclass(frozen=True)
class Weight:
    """A tensor that is not in memory. `chunks()` yields it in float32, cut along its first axis.

    A quantised checkpoint's tensor may also have `codes`. They last through whatever only moves whole rows:
    `rows`, `matrix`, `reorder_rows`, `stack` and `gather`. After `map` or `map_rows`, it is rounded again.
    """

    name: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterator[Floats]]
    sources: tuple[str, ...] = ()  # the quantised tensors that it is made from

    @property
    def codes(self) -> Codes | None:
        return self.chunks if isinstance(self.chunks, Codes) else None

    def map(self, change: Callable[[Floats], Floats], shape: tuple[int, ...] | None = None) -> "Weight":
        """Apply `change` to each chunk. Pass `shape` if the result has a different shape."""
        shape, chunks = shape or self.shape, self.chunks
        if isinstance(chunks, Seekable) and len(shape) == len(self.shape) == 3 and shape[0] == chunks.length:
            # A stack of matrices still gives each one without reading the others.
            changed = Seekable(lambda some: map(change, chunks.between(some)), chunks.length)
            return replace(self, shape=shape, chunks=changed)
        return replace(self, shape=shape, chunks=lambda: map(change, chunks()))

    def map_rows(self, change: Callable[[Floats, slice], Floats]) -> "Weight":
        """Like `map`, but `change` also gets the slice of rows that the chunk covers."""
        return replace(self, chunks=lambda: (change(*each) for each in _placed(self.chunks())))

    def rows(self, start: int, stop: int) -> "Weight":
        shape = (stop - start, *self.shape[1:])
        return _moved(
            [self], f"{self.name}[{start}:{stop}]", shape, lambda each: partial(_cut, each, start, stop)
        )

    def matrix(self, index: int) -> "Weight":
        """One of the matrices of a tensor with three axes, such as an expert's."""

        def alone(chunks: _Chunks) -> Iterator[NDArray[Any]]:
            place = slice(index, index + 1)
            found = chunks.between(place) if isinstance(chunks, Seekable) else _cut(chunks, index, index + 1)
            yield next(found)[0]

        return _moved([self], f"{self.name}[{index}]", self.shape[1:], lambda each: partial(alone, each))

    def reorder_rows(self, order: NDArray[np.integer]) -> "Weight":
        """Row i becomes what row `order[i]` was. With three axes, that holds for each matrix."""

        def reordered(chunks: _Chunks) -> Iterator[NDArray[Any]]:
            if len(self.shape) == 3:
                yield from map(partial(np.take, indices=order, axis=1), chunks())
            else:
                yield _whole(chunks)[order]

        return _moved([self], self.name, self.shape, lambda each: partial(reordered, each))

    def as_matrix(self) -> "Weight":
        columns = math.prod(self.shape[1:])
        return self.map(lambda rows: rows.reshape(-1, columns), (self.shape[0], columns))

    def whole(self) -> Floats:
        return _whole(self.chunks)

    def equals(self, other: "Weight") -> bool:
        return self.shape == other.shape and all(map(np.array_equal, self.chunks(), other.chunks()))


def stack(parts: Sequence[Weight]) -> Weight:
    """The parts' rows, one after another."""
    name = "+".join(part.name for part in parts)
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return _moved(parts, name, shape, lambda *each: lambda: (rows for chunks in each for rows in chunks()))


def gather(name: str, parts: Sequence[Weight]) -> Weight:
    """Matrices of one shape along a new first axis. Each is one chunk."""

    def together(*each: _Chunks) -> _Chunks:
        return Seekable(lambda some: (_whole(chunks)[None] for chunks in each[some]), len(each))

    return _moved(parts, name, (len(parts), *parts[0].shape), together)


def _moved(
    parts: Sequence[Weight], name: str, shape: tuple[int, ...], move: Callable[..., _Chunks]
) -> Weight:
    """`move` makes the result's chunks from the parts'. It only moves whole rows, so it suits codes too."""
    sources = tuple(source for part in parts for source in part.sources)
    codes = [part.codes for part in parts if part.codes]
    if len(codes) < len(parts):
        return Weight(name, shape, move(*(part.chunks for part in parts)), sources)
    moved = Codes(move(*(each.blocks for each in codes)), any(each.has_zeros for each in codes))
    return Weight(name, shape, moved, sources)


def _whole(chunks: _Chunks) -> NDArray[Any]:
    return np.concatenate(list(chunks()))


def _cut(chunks: _Chunks, start: int, stop: int) -> Iterator[NDArray[Any]]:
    for rows, where in _placed(chunks()):
        if len(kept := rows[max(start - where.start, 0) : max(stop - where.start, 0)]):
            yield kept


def _placed(chunks: Iterator[NDArray[Any]]) -> Iterator[tuple[NDArray[Any], slice]]:
    start = 0
    for rows in chunks:
        yield rows, slice(start, start := start + len(rows))
