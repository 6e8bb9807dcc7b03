"""An NVIDIA GPU. ONNX Runtime runs the graphs, and CuPy holds the arrays between them."""

import math
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from foveal.errors import FovealError
from foveal.runtime.devices.backend import Array, Backend, on_host
from foveal.runtime.devices.sessions import open_session, ort, session_options
from foveal.runtime.threads import ThreadPool

_PROVIDER = "CUDAExecutionProvider"
_SWITCH = "FOVEAL_CUDA_GRAPHS"
_UNRECORDED = -1
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_RUNNER_NAME = "foveal-cuda"
_IN_USE = threading.RLock()  # allocating or freeing on any thread spoils a CUDA graph that is being recorded
_RUNNER = ThreadPool(1, _RUNNER_NAME)  # ONNX Runtime keeps its handles and recordings for each thread


def _unlock_after_fork() -> None:
    """The thread that held the lock does not exist in the child."""
    global _IN_USE
    _IN_USE = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


class Cuda(Backend):
    name = "cuda"
    dtype = np.dtype(np.float16)
    default_precision = "f16"
    prefill_chunk = 2048
    in_f16 = True
    memory_name = "cuda"

    def __init__(self, threads: int | None, unit: str = "") -> None:
        super().__init__(threads)
        try:
            if _PROVIDER not in ort.get_available_providers():
                raise ImportError("this onnxruntime has no CUDA provider")
            import cupy

            count = cupy.cuda.runtime.getDeviceCount()
        except (ImportError, RuntimeError) as error:
            raise FovealError(
                f"CUDA is not available: {error}. It needs an NVIDIA GPU and the extra foveal[cuda]; "
                "see docs/devices.md."
            ) from error
        self.number, self._cupy = int(unit or 0), cupy
        if self.number >= count:
            raise FovealError(
                f"There is no cuda:{self.number}, as this machine has {count} GPU{'s' * (count != 1)}. "
                "Name a device for each stage, as in --device cuda:0,cpu, or one for all, as in cuda:0."
            )
        ort.preload_dlls()

    @property
    def replays(self) -> bool:
        if (asked := os.environ.get(_SWITCH) or "on") not in ("on", "off"):
            raise FovealError(f"{_SWITCH} is {asked!r:.40}. Set it to on or off.")
        return asked == "on"

    @contextmanager
    def active(self) -> Iterator[None]:
        with _IN_USE, self._cupy.cuda.Device(self.number):
            yield

    def free_with(self, owner: object) -> None:
        """An open stream keeps a closed model's parts alive, so they can die at any time, on any thread."""
        weakref.finalize(owner, self._free, vars(owner)).atexit = False

    def _free(self, attributes: dict[str, Any]) -> None:
        # The garbage collector can call this on the runner, while the lock's holder waits for it. That is
        # safe without the lock, because only the runner records, and it is not recording now.
        on_runner = threading.current_thread().name == _RUNNER_NAME
        with nullcontext() if on_runner else _IN_USE, self._cupy.cuda.Device(self.number):
            attributes.clear()
            self._cupy.get_default_memory_pool().free_all_blocks()

    def open(self, graph: Path, *, busy: bool = False) -> Any:
        settings = {"device_id": self.number, "arena_extend_strategy": "kSameAsRequested"}
        settings["enable_cuda_graph"] = int(busy and self.replays)
        with self.active():
            session = open_session(graph, session_options(self.threads), [(_PROVIDER, settings)])
        if _PROVIDER not in session.get_providers():
            raise FovealError("ONNX Runtime could not load its CUDA libraries. See docs/devices.md.")
        return session

    def run(self, session: Any, binding: Any, recording: int | None = None) -> None:
        options = ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(_UNRECORDED if recording is None else recording))
        self.wait()  # the session has a stream of its own
        _RUNNER.submit(session.run_with_iobinding, binding, options).result()

    def call(self, session: Any, feed: Mapping[str, Array]) -> list[Array]:
        with self.active():
            binding = session.io_binding()
            self.bind_inputs(binding, feed)
            for each in session.get_outputs():
                binding.bind_output(each.name, self.memory_name, self.number)
            self.run(session, binding)
            results = list(map(self._copied, binding.get_outputs()))
            self.wait()
            return results

    def _copied(self, value: Any) -> Array:
        """Out of the session's memory, which it takes back with the binding."""
        cupy, shape = self._cupy, value.shape()
        dtype = np.dtype(np.float16 if value.data_type() == "tensor(float16)" else np.float32)
        memory = cupy.cuda.UnownedMemory(
            value.data_ptr(), math.prod(shape) * dtype.itemsize, None, self.number
        )
        copy: Array = cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0)).copy()
        return copy

    def put(self, array: Any) -> Array:
        here = not isinstance(array, np.ndarray) and array.device.id == self.number
        dtype = self.dtype if array.dtype.kind == "f" else None
        with self.active():
            moved: Array = self._cupy.ascontiguousarray(
                self._cupy.asarray(array if here else on_host(array)), dtype
            )
        return moved

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        try:
            with self._cupy.cuda.using_allocator(None):  # no pool, so that a dropped array is really freed
                array: Array = self._cupy.zeros(shape, dtype)
        except self._cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError(str(error)) from error
            raise
        return array

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        array: Array = self._cupy.empty(shape, dtype)
        return array

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def discard(self, array: Any, rows: range) -> None:
        pass

    def wait(self) -> None:
        self._cupy.cuda.get_current_stream().synchronize()

    def free_bytes(self) -> int:
        with self._cupy.cuda.Device(self.number):
            return int(self._cupy.cuda.runtime.memGetInfo()[0])

    def held_bytes(self) -> int:
        return -self.free_bytes()  # CUDA does not say who holds what
