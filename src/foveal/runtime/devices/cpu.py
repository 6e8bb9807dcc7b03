"""The CPU, and the main memory that it shares with accelerators."""

import math
import mmap
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from foveal.manifest import find_tuned
from foveal.options import Precision
from foveal.runtime import kernels
from foveal.runtime.devices.backend import Array, Backend, on_host
from foveal.runtime.devices.sessions import open_on_host
from foveal.runtime.host import available_bytes


class InMainMemory(Backend):
    dtype = np.dtype(np.float32)
    default_precision: Precision = "int8"
    prefill_chunk = 256
    allocates_lazily = True

    def call(self, session: Any, feed: Mapping[str, Array]) -> list[Array]:
        return list(session.run(None, feed))

    def put(self, array: Array) -> Array:
        return np.ascontiguousarray(on_host(array), self.dtype if array.dtype.kind == "f" else None)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        # Mapped pages cost nothing until they are written. NumPy's own would be huge pages, which do.
        private: dict[str, Any] = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        try:
            pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, **private)
        except OSError as error:
            raise MemoryError(str(error)) from error
        if sys.platform == "linux" and hasattr(mmap, "MADV_NOHUGEPAGE"):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        return np.ndarray(shape, dtype, pages)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def discard(self, array: Any, rows: range) -> None:
        start, stop = (each * array.strides[0] for each in (rows.start, rows.stop))
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if hasattr(mmap, "MADV_DONTNEED") and start < stop:
            array.base.madvise(mmap.MADV_DONTNEED, start, stop - start)

    def wait(self) -> None:
        pass

    def free_bytes(self) -> int:
        return available_bytes()

    def held_bytes(self) -> int:
        memory = psutil.Process().memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))  # mapped files already count as available


class Cpu(InMainMemory):
    name = "cpu"

    def __init__(self, threads: int | None, unit: str = "") -> None:
        super().__init__(threads)
        self._kernels = kernels.chosen()

    def kernels_for(self, graph: Path) -> str | None:
        if not find_tuned(graph):
            return None
        kernels.warn_if_unbuilt()
        return self._kernels

    def open(self, graph: Path, *, busy: bool = False) -> Any:
        if (build := self.kernels_for(graph)) and (tuned := find_tuned(graph)):
            return open_on_host(tuned, self.threads, busy=busy, library=kernels.library(build))
        return open_on_host(graph, self.threads, busy=busy)
