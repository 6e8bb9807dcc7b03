"""One graph of the decoder, with the KV memory of its layers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from foveal.manifest import DecoderShape
from foveal.runtime.devices.backend import Array, Backend, on_host
from foveal.runtime.kernels import CACHE_TYPE
from foveal.runtime.memory import SlotMemory
from foveal.runtime.recordings import Recordings


class Stage:
    def __init__(self, graph: Path, backend: Backend, shape: DecoderShape, layers: range, slots: int) -> None:
        self.backend, self.layers = backend, layers
        self.kernels = backend.kernels_for(graph)
        cache_type = CACHE_TYPE if self.kernels else backend.dtype
        self.memory = SlotMemory(backend, shape, layers, slots, cache_type)
        # Each session has its own threads, and those of one stage must not spin while another runs.
        self._session = backend.open(graph, busy=backend.replays or len(shape.stages) == 1)
        self._recordings = Recordings(backend, self._session, self.memory) if backend.replays else None
        self._last = layers.stop == shape.layers
        self._output = "logits" if self._last else "hidden_states"
        self._width = shape.vocabulary if self._last else shape.width
        self._dtype = np.dtype(np.float32) if self._last else backend.dtype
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
        The others return the stream, [len(slots), tokens, width], on their own device.
        """
        tokens = positions.shape[2]
        recordings = self._recordings if tokens == 1 and logits else None
        # Slots in between take part as idle rows.
        batch = recordings.batch(slots) if recordings else range(min(slots), max(slots) + 1)
        rows = [slot - batch.start for slot in slots]
        before = self.memory.lengths[batch.start : batch.stop]
        fresh = [0] * len(batch)
        for row, count in zip(rows, counts or [tokens] * len(rows), strict=True):
            fresh[row] = count
        after = [old + new for old, new in zip(before, fresh, strict=True)]
        feed = {
            "position_ids": placed(positions.astype(np.int64, copy=False), rows, len(batch), axis=1),
            "new_lengths": np.array(fresh, np.int32),
            "last_indices": np.array([max(length - 1, 0) for length in after], np.int32),
        }
        shape = (len(batch), tokens, self._width)
        if self._last:
            first = 0 if counts else tokens - 1
            wanted = [row * tokens + at for row in rows for at in range(first, fresh[row])] if logits else []
            feed["wanted"] = np.array(batch if recordings else wanted, np.int64)
            shape = (1, len(feed["wanted"]), self._width)

        with self.backend.active():
            self.memory.allocate(max(*before, 1) + tokens)
            for name, values in inputs.items():
                feed[name] = placed(self.backend.put(values), rows, len(batch), axis=0)
            if recordings:
                result = recordings.run(batch, feed, self._output, shape, self._dtype)
                result = on_host(result[0, rows]) if self._last else result[rows]
            else:
                result = self._run(batch, feed | {"longest": np.array(max(after), np.int32)}, shape)
                result = result[0] if self._last else result[rows]
        self.memory.lengths[batch.start : batch.stop] = after
        return np.asarray(result) if self._last else result

    def _run(self, batch: range, feed: Mapping[str, Array], shape: tuple[int, ...]) -> Array:
        backend = self.backend
        if self._bound != (batch, self.memory.capacity):
            binding = self._session.io_binding()
            self.memory.bind(binding, batch)
            self._binding, self._bound = binding, (batch, self.memory.capacity)
        backend.bind_inputs(self._binding, feed)
        if self._last:
            result = np.empty(shape, self._dtype)
            self._binding.bind_output(self._output, "cpu", 0, result.dtype.type, shape, result.ctypes.data)
        else:
            result = backend.empty(shape, self._dtype)
            self._binding.bind_output(self._output, *backend.where(result))
        backend.run(self._session, self._binding)
        return result


def placed(values: Array, rows: list[int], count: int, axis: int) -> Array:
    """`values` at those rows of a batch, with zeros in the others."""
    if rows == list(range(count)):
        return values if values.flags.c_contiguous else values.copy()
    batch = np.zeros((*values.shape[:axis], count, *values.shape[axis + 1 :]), values.dtype, like=values)
    batch.swapaxes(0, axis)[rows] = values.swapaxes(0, axis)
    return batch
