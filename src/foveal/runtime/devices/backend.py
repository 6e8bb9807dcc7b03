"""What the runtime asks of a device."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.manifest import mask_value
from foveal.options import Device, Precision
from foveal.runtime.host import usable_cores

Array = NDArray[Any]  # NumPy's, or on a GPU CuPy's
MemoryId = tuple[str, int]  # ONNX Runtime's name and number for a device's memory


class Backend(ABC):
    name: Device
    dtype: np.dtype[Any]  # of activations
    default_precision: Precision
    prefill_chunk: int  # tokens of a prompt in one step, unless the folder fixes that
    in_f16 = False  # it computes in f16, whatever the graph says
    memory_name = "cpu"  # ONNX Runtime's name and number for the memory that holds its arrays
    number = 0
    allocates_lazily = False  # an array from `zeros` takes memory only where it has been written

    def __init__(self, threads: int | None, unit: str = "") -> None:
        self.threads = threads or usable_cores()

    @property
    def memory_id(self) -> MemoryId:
        return self.memory_name, self.number

    @property
    def replays(self) -> bool:
        """It can record a run, and repeat it on the same arrays."""
        return False

    @property
    def mask_value(self) -> float:
        return mask_value(self.in_f16)

    def block_type(self, declared: str) -> str:
        """In which it wants the KV memory of a static graph."""
        return declared

    def kernels_for(self, graph: Path) -> str | None:
        """The build of Foveal's own kernels that `open` gives a graph; None for stock operators."""
        return None

    def active(self) -> AbstractContextManager[object]:
        """Its arrays are touched only inside this."""
        return nullcontext()

    def free_with(self, owner: object) -> None:  # noqa: B027
        """The attributes of `owner` hold sessions or arrays of this device. Free them safely when it dies."""

    def where(self, array: Array) -> tuple[Any, ...]:
        """As a binding of ONNX Runtime wants it."""
        return self.memory_name, self.number, array.dtype.type, array.shape, self.address(array)

    def bind_inputs(self, binding: Any, feed: Mapping[str, Array]) -> None:
        for name, array in feed.items():
            if isinstance(array, np.ndarray):
                binding.bind_cpu_input(name, array)
            else:
                binding.bind_input(name, *self.where(array))

    def run(self, session: Any, binding: Any, recording: int | None = None) -> None:
        """With a `recording`, the first run is recorded under that number, and later ones repeat it."""
        session.run_with_iobinding(binding)

    @abstractmethod
    def open(self, graph: Path, *, busy: bool = False) -> Any:
        """A session. A `busy` one decodes: it is called in a tight loop."""

    @abstractmethod
    def call(self, session: Any, feed: Mapping[str, Array]) -> list[Array]:
        """Every output, on this device."""

    @abstractmethod
    def put(self, array: Array) -> Array:
        """On this device and contiguous. Floats take the activations' type."""

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Memory that is kept for long. Raises MemoryError if there is not enough."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array: ...

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def discard(self, array: Any, rows: range) -> None:
        """Those rows of an array from `zeros` are not needed, so their memory can go back to the system."""

    @abstractmethod
    def wait(self) -> None:
        """Return when all writes to arrays are done."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def held_bytes(self) -> int:
        """In use by this process. Only its changes have a meaning."""


def on_host(array: Any) -> Array:
    return np.asarray(array if isinstance(array, np.ndarray) else array.get())
