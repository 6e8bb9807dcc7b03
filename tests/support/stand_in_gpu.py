"""The CUDA backend with no GPU: the CPU provider runs its graphs, on arrays that are as strict as CuPy's."""

import ctypes
import math
import threading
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
        if name in ("all", "dtype", "fill", "flags", "nbytes", "shape"):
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


POOL = SimpleNamespace(free_all_blocks=lambda: None)
_CUPY = SimpleNamespace(
    get_default_memory_pool=lambda: POOL,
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


class Binding:
    """Remembers where its inputs and outputs are, so that a test can make a replay misread or skip them."""

    def __init__(self, real):
        self.real, self.inputs, self.outputs = real, {}, {}

    def __getattr__(self, name):
        return getattr(self.real, name)

    def bind_input(self, name, *place):
        self.real.bind_input(name, *place)
        self.inputs[name] = place

    def bind_output(self, name, *place):
        self.real.bind_output(name, *place)
        self.outputs[name] = place


def array_at(place):
    *_, dtype, shape, address = place
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(address))


class Replaying:
    """A session that treats `gpu_graph_id` as ONNX Runtime's CUDA provider does.

    The first run with a number records, and ties the number to its binding and its thread for good. If that
    run fails, the number counts as recorded all the same, and its replays compute nothing.
    """

    def __init__(self, session):
        self._session, self._recorded, self._whole = session, {}, set()
        self.runs = []  # each is "plain", "record" or "replay"

    def __getattr__(self, name):
        return getattr(self._session, name)

    def io_binding(self):
        return Binding(self._session.io_binding())

    def run_with_iobinding(self, binding, options):
        number = options.get_run_config_entry("gpu_graph_id")
        if number == "-1":
            self.runs.append("plain")
            self.compute(binding)
        elif number not in self._recorded:
            self.runs.append("record")
            self._recorded[number] = binding, threading.get_ident()
            self.record(binding)
            self._whole.add(number)
        else:
            self.runs.append("replay")
            assert self._recorded[number] == (binding, threading.get_ident())
            if number in self._whole:
                self.replay(binding)

    def compute(self, binding):
        self._session.run_with_iobinding(binding.real)

    def record(self, binding):
        self.compute(binding)

    def replay(self, binding):
        self.compute(binding)


class StandIn(Cuda):
    memory_name = "cpu"

    def __init__(self, threads, unit=""):
        Backend.__init__(self, threads)
        self._cupy = _CUPY

    def open(self, graph, *, busy=False):
        return Replaying(open_on_host(graph, 1))
