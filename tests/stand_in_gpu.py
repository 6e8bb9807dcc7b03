"""The CUDA backend with no GPU: the CPU provider runs its graphs, on arrays that are as strict as CuPy's."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

from foveal.runtime.devices import Backend, Cuda
from foveal.runtime.devices.sessions import open_on_host


def own(value):
    if isinstance(value, list | tuple):
        return type(value)(map(own, value))
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array among the GPU's")
    return value.held if isinstance(value, OnGpu) else value


def wrapped(result):
    return OnGpu(result) if isinstance(result, np.ndarray) else result


class OnGpu:
    device = SimpleNamespace(id=0)

    def __init__(self, held):
        self.held, self.data = held, SimpleNamespace(ptr=held.ctypes.data)

    def __getattr__(self, name):
        if name in ("copy", "reshape", "swapaxes"):
            return lambda *given: OnGpu(getattr(self.held, name)(*given))
        if name in ("all", "dtype", "flags", "nbytes", "shape"):
            return getattr(self.held, name)
        raise AttributeError(name)

    def __array__(self, *_, **__):
        raise TypeError("an array left the GPU unasked")

    def __array_function__(self, function, _, given, options):
        return wrapped(function(*own(given), **options))

    def __array_ufunc__(self, function, _, *given):
        return wrapped(function(*own(given)))

    def __len__(self):
        return len(self.held)

    def __getitem__(self, index):
        return OnGpu(self.held[index])

    def __setitem__(self, index, values):
        self.held[index] = own(values)

    def get(self):
        return self.held.copy()

    def set(self, values):
        assert (values.shape, values.dtype) == (self.shape, self.dtype)
        self.held[...] = values


_CUPY = SimpleNamespace(
    asarray=lambda array: array if isinstance(array, OnGpu) else OnGpu(array.copy()),
    ascontiguousarray=lambda array, dtype: OnGpu(np.ascontiguousarray(own(array), dtype)),
    zeros=lambda *form: OnGpu(np.zeros(*form)),
    empty=lambda shape, dtype: OnGpu(np.full(shape, 77, dtype)),
    ndarray=lambda shape, dtype, memory: OnGpu(np.ndarray(shape, dtype, memory)),
    cuda=SimpleNamespace(
        Device=nullcontext,
        using_allocator=nullcontext,
        UnownedMemory=lambda address, size, *_: (ctypes.c_char * size).from_address(address),
        MemoryPointer=lambda memory, _: memory,
        get_current_stream=lambda: SimpleNamespace(synchronize=int),
        runtime=SimpleNamespace(memGetInfo=lambda: (8 << 30, 8 << 30)),
    ),
)


class Replaying:
    """A recording's number is tied to its first binding for good."""

    def __init__(self, session):
        self._session, self._recorded = session, {}

    def __getattr__(self, name):
        return getattr(self._session, name)

    def run_with_iobinding(self, binding, options):
        number = options.get_run_config_entry("gpu_graph_id")
        assert number == "-1" or self._recorded.setdefault(number, binding) is binding
        self._session.run_with_iobinding(binding)


class StandIn(Cuda):
    memory_name = "cpu"

    def __init__(self, threads, unit=""):
        Backend.__init__(self, threads)
        self._cupy = _CUPY

    def open(self, graph, *, busy=False):
        return Replaying(open_on_host(graph, 1))
