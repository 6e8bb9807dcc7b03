"""Where graphs run and where their KV memory lives."""

import math
import mmap
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from foveal.errors import FovealError, ModelError
from foveal.manifest import tuned
from foveal.options import Device
from foveal.runtime import kernels
from foveal.runtime.host import available_bytes, usable_cores

# ONNX Runtime's builds report usage over the network unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

_HOST = "CPUExecutionProvider"
_FATAL_ONLY = 4  # its errors reach us as exceptions


class Backend(ABC):
    name: Device
    dtype: np.dtype[Any]  # of activations
    prefill_chunk: int  # tokens of a prompt in one step

    def __init__(self, threads: int | None) -> None:
        self.threads = threads or usable_cores()

    def kernels_for(self, graph: Path) -> str | None:
        """The build of Foveal's own kernels that `open` gives a graph; None for stock operators."""
        return None

    @abstractmethod
    def open(self, graph: Path, *, busy: bool) -> Any:
        """A session. A `busy` one is called in a tight loop, so its threads stay awake between runs."""

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """An array on the device, with NumPy's indexing."""

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def discard(self, array: Any, index: int) -> None:
        """`array[index]` is no longer needed, so its memory may go back to the system."""

    @abstractmethod
    def wait(self) -> None:
        """Return when all writes to arrays are done."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def held_bytes(self) -> int:
        """In use by this process. Only its changes have a meaning."""


class Cpu(Backend):
    name = "cpu"
    dtype = np.dtype(np.float32)
    prefill_chunk = 256

    def __init__(self, threads: int | None) -> None:
        super().__init__(threads)
        self._kernels = kernels.chosen()

    def kernels_for(self, graph: Path) -> str | None:
        if not tuned(graph).is_file():
            return None
        kernels.warn_if_unbuilt()
        return self._kernels

    def open(self, graph: Path, *, busy: bool) -> Any:
        if build := self.kernels_for(graph):
            return _session(tuned(graph), self.threads, [_HOST], busy=busy, library=kernels.library(build))
        return open_on_host(graph, self.threads, busy=busy)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        # Mapped pages cost nothing until they are written. NumPy's own would be huge pages, which do.
        private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, **private)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        return np.ndarray(shape, dtype, pages)

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def discard(self, array: Any, index: int) -> None:
        size = array.strides[0]
        if hasattr(mmap, "MADV_DONTNEED") and size % mmap.PAGESIZE == 0:
            array.base.madvise(mmap.MADV_DONTNEED, index * size, size)

    def wait(self) -> None:
        pass

    def free_bytes(self) -> int:
        return available_bytes()

    def held_bytes(self) -> int:
        memory = psutil.Process().memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))  # mapped files already count as available


class Cuda(Backend):
    name = "cuda"
    dtype = np.dtype(np.float16)
    prefill_chunk = 2048
    _PROVIDER = "CUDAExecutionProvider"

    def __init__(self, threads: int | None) -> None:
        super().__init__(threads)
        try:
            if self._PROVIDER not in ort.get_available_providers():
                raise ImportError("this onnxruntime has no CUDA provider")
            import cupy

            cupy.cuda.runtime.getDeviceCount()
        except (ImportError, RuntimeError) as error:
            raise FovealError(
                f"CUDA is not available: {error}. It needs an NVIDIA GPU and the extra foveal[cuda]; "
                "see docs/devices.md."
            ) from error
        self._cupy = cupy
        ort.preload_dlls()

    def open(self, graph: Path, *, busy: bool) -> Any:
        session = _session(
            graph, self.threads, [(self._PROVIDER, {"arena_extend_strategy": "kSameAsRequested"})]
        )
        if self._PROVIDER not in session.get_providers():
            raise FovealError("ONNX Runtime could not load its CUDA libraries. See docs/devices.md.")
        return session

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        with self._cupy.cuda.using_allocator(None):  # no pool, so that a dropped array is really freed
            return self._cupy.zeros(shape, dtype)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def discard(self, array: Any, index: int) -> None:
        pass

    def wait(self) -> None:
        self._cupy.cuda.get_current_stream().synchronize()

    def free_bytes(self) -> int:
        return int(self._cupy.cuda.runtime.memGetInfo()[0])

    def held_bytes(self) -> int:
        return -self.free_bytes()  # CUDA does not say who holds what


BACKENDS: dict[Device, type[Backend]] = {"cpu": Cpu, "cuda": Cuda}


def open_on_host(graph: Path, threads: int, *, busy: bool = False) -> Any:
    return _session(graph, threads, [_HOST], busy=busy)


def _session(
    graph: Path, threads: int, providers: list[Any], *, busy: bool = False, library: Path | None = None
) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    options.enable_mem_pattern = False  # it keeps a plan for each input shape, and prompts have many
    if not busy:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    slower = ["SkipLayerNormFusion"] if providers == [_HOST] else []  # see Residual.layer_norm
    try:
        if library is not None:
            options.register_custom_ops_library(str(library))
        return ort.InferenceSession(
            graph, options, providers, enable_fallback=False, disabled_optimizers=slower
        )
    except Exception as error:  # its exceptions share no narrower base
        raise ModelError(f"ONNX Runtime cannot load {graph}: {error}") from error
