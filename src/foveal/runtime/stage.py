"""One graph of the decoder, with the KV memory of its layers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.manifest import DecoderShape
from foveal.runtime.devices import Backend
from foveal.runtime.kernels import CACHE_TYPE
from foveal.runtime.memory import SlotMemory

Array = NDArray[Any]


class Stage:
    def __init__(self, graph: Path, backend: Backend, shape: DecoderShape, layers: range, slots: int) -> None:
        self.kernels = backend.kernels_for(graph)
        cache_type = CACHE_TYPE if self.kernels else backend.dtype
        self.memory = SlotMemory(backend, shape, layers, slots, cache_type)
        # Each session has its own threads, and those of one stage must not spin while another runs.
        self._session = backend.open(graph, busy=len(shape.stages) == 1)
        self._dtype = backend.dtype
        self._shape = shape
        self._last = layers.stop == shape.layers
        self._bound: tuple[range, int] | None = None
        self._binding: Any = None

    def extend(
        self,
        slots: Sequence[int],
        inputs: Mapping[str, Array],
        positions: Array,
        counts: Sequence[int] | None = None,
        *,
        logits: bool,
    ) -> Array:
        """Append tokens at positions [axes, len(slots), tokens]. Each of `inputs` has a row for each slot.

        The last stage returns logits, as `Graphs.extend` describes.
        The others return the stream, [len(slots), tokens, width].
        """
        batch = range(min(slots), max(slots) + 1)  # slots in between take part as idle rows
        rows, tokens = [slot - batch.start for slot in slots], positions.shape[2]
        before = self.memory.lengths[batch.start : batch.stop]
        self.memory.allocate(max(*before, 1) + tokens)
        fresh = [0] * len(batch)
        for row, count in zip(rows, counts or [tokens] * len(rows), strict=True):
            fresh[row] = count
        after = [old + new for old, new in zip(before, fresh, strict=True)]

        feed = {name: _placed(values, rows, len(batch), axis=0) for name, values in inputs.items()} | {
            "position_ids": _placed(positions.astype(np.int64, copy=False), rows, len(batch), axis=1),
            "new_lengths": np.array(fresh, np.int32),
            "last_indices": np.array([max(length - 1, 0) for length in after], np.int32),
            "longest": np.array(max(after), np.int32),
        }
        if self._last:
            first = 0 if counts else tokens - 1
            wanted = [row * tokens + at for row in rows for at in range(first, fresh[row])] if logits else []
            feed["wanted"] = np.array(wanted, np.int64)
            output, result = "logits", np.empty((1, len(feed["wanted"]), self._shape.vocabulary), np.float32)
        else:
            output, result = "hidden_states", np.empty((len(batch), tokens, self._shape.width), self._dtype)

        binding = self._binding_for(batch)
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(output, "cpu", 0, result.dtype.type, result.shape, result.ctypes.data)
        self._session.run_with_iobinding(binding)
        self.memory.lengths[batch.start : batch.stop] = after
        return np.asarray(result[0] if self._last else result[rows])

    def _binding_for(self, batch: range) -> Any:
        if self._bound != (batch, self.memory.capacity):
            binding = self._session.io_binding()
            self.memory.bind(binding, batch)
            self._binding, self._bound = binding, (batch, self.memory.capacity)
        return self._binding


def _placed(values: Array, rows: list[int], count: int, axis: int) -> Array:
    """`values` at those rows of a batch, with zeros in the others."""
    if rows == list(range(count)):
        return np.ascontiguousarray(values)
    batch = np.zeros((*values.shape[:axis], count, *values.shape[axis + 1 :]), values.dtype)
    batch.swapaxes(0, axis)[rows] = values.swapaxes(0, axis)
    return batch
