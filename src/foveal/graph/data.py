"""Writes the weights of graphs, several tensors at once. Each thread holds no more than a chunk."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

_MAX_THREADS = 4  # each takes memory for its chunk


@dataclass(frozen=True)
class Place:
    """Where a tensor lies in the data file."""

    name: str
    shape: Sequence[int]
    dtype: np.dtype[Any]
    offset: int

    @property
    def length(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Pending:
    """Tensors that are computed together. Each of `chunks` has the next piece of every one."""

    file: Path
    places: Sequence[Place]
    chunks: Iterable[Sequence[NDArray[Any]]]

    def write(self, wrote: Callable[[int], object]) -> None:
        done = [0] * len(self.places)
        with self.file.open("r+b") as file:
            for pieces in self.chunks:
                for index, (place, piece) in enumerate(zip(self.places, pieces, strict=True)):
                    if piece.dtype != place.dtype:
                        raise TypeError(f"{place.name} is {place.dtype}, but a chunk of it is {piece.dtype}")
                    file.seek(place.offset + done[index])
                    done[index] += file.write(np.ascontiguousarray(piece).data.cast("B"))
                    wrote(piece.nbytes)
        for place, written in zip(self.places, done, strict=True):
            if written != place.length:
                raise ValueError(f"{place.name} has shape {place.shape}, but its chunks gave {written} bytes")


@contextmanager
def writing_all(pending: Sequence[Pending], wrote: Callable[[int], object]) -> Iterator[None]:
    """Write the tensors on background threads while the block runs, and wait for them when it ends."""
    ended = threading.Event()
    errors: list[BaseException] = []
    # The largest go first, so that none is left to one thread at the end.
    ordered = iter(sorted(pending, key=lambda each: each.places[0].length, reverse=True))

    def report_unless_ended(count: int) -> None:
        if ended.is_set():
            raise InterruptedError
        wrote(count)

    def work() -> None:
        try:
            while not ended.is_set() and (each := next(ordered, None)):
                each.write(report_unless_ended)
        except BaseException as error:
            errors.append(error)
            ended.set()

    for file in {each.file for each in pending}:
        file.touch()
    # These are plain threads, because a ThreadPoolExecutor refuses work once the main thread has returned.
    threads: list[threading.Thread] = []
    with threadpool_limits(1, "blas"):  # BLAS's own threads would compete for the same cores
        try:
            for _ in range(min(os.cpu_count() or 1, _MAX_THREADS)):
                (thread := threading.Thread(target=work, name="foveal-weights")).start()
                threads.append(thread)
            yield
            for thread in threads:
                thread.join()
        finally:
            ended.set()
            for thread in threads:
                thread.join()
    if errors:
        raise errors[0]
