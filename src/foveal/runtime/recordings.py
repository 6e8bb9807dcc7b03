"""Decode steps as CUDA graphs. Each is recorded once, and then launched as a whole on the same arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from foveal.runtime.devices.backend import Array, Backend
from foveal.runtime.memory import SlotMemory


@dataclass(frozen=True)
class _Recording:
    number: int
    binding: Any
    inputs: dict[str, Any]
    output: Array


class Recordings:
    def __init__(self, backend: Backend, session: Any, memory: SlotMemory) -> None:
        self._backend, self._session, self._memory = backend, session, memory
        self._capacity = 0
        self._numbers = count()  # none is used twice, as a provider may ignore a release
        self._by_size: dict[int, _Recording] = {}

    def batch(self, slots: Sequence[int]) -> range:
        """From the first slot to a power of two, so that a few recordings serve every step."""
        return range(min(1 << max(slots).bit_length(), len(self._memory.lengths)))

    def run(
        self,
        batch: range,
        feed: Mapping[str, Array],
        output: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> Array:
        """The result holds until the next run."""
        if self._capacity != self._memory.capacity:  # the KV memory has moved
            for stale in self._by_size.values():
                self._session.release_captured_graph(stale.number)
            self._by_size, self._capacity = {}, self._memory.capacity
        if len(batch) not in self._by_size:
            self._by_size[len(batch)] = self._bound(batch, feed, output, self._backend.empty(shape, dtype))
        recording = self._by_size[len(batch)]
        for name, values in feed.items():
            if isinstance(values, np.ndarray):
                recording.inputs[name].set(values)
            else:
                recording.inputs[name][...] = values
        self._backend.run(self._session, recording.binding, recording.number)
        return recording.output

    def _bound(self, batch: range, feed: Mapping[str, Array], name: str, output: Array) -> _Recording:
        backend, binding = self._backend, self._session.io_binding()
        inputs = {name: backend.empty(values.shape, values.dtype) for name, values in feed.items()}
        # The host reads `longest` while it records. It is only an upper bound.
        backend.bind_inputs(binding, inputs | {"longest": np.array(self._capacity, np.int32)})
        binding.bind_output(name, *backend.where(output))
        self._memory.bind(binding, batch)
        return _Recording(next(self._numbers), binding, inputs, output)
