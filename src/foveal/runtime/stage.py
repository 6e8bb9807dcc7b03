"""One graph of the decoder, with the KV memory of its layers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from foveal.manifest import DecoderShape
from foveal.runtime.devices.backend import Array, Backend, on_host
from foveal.runtime.kernels import CACHE_TYPE
from foveal.runtime.memory import SlotMemory
from foveal.runtime.recordings import Recordings, Step


class Stage:
    def __init__(self, graph: Path, backend: Backend, shape: DecoderShape, layers: range, slots: int) -> None:
        self.backend, self.layers = backend, layers
        backend.free_with(self)
        self.kernels = backend.kernels_for(graph)
        cache_type = CACHE_TYPE if self.kernels else backend.dtype
        self.memory = SlotMemory(backend, shape, layers, slots, cache_type)
        # Each session has its own threads, and those of one stage must not spin while another runs.
        busy = (backend.replays or len(shape.stages) == 1) and not shape.vector_width
        self._session = backend.open(graph, busy=busy)
        self._recordings: Recordings | None = None
        if backend.replays and busy:
            self._recordings = Recordings(backend, self._session, self.memory, has_experts=shape.has_experts)
        self._output, self._width = "hidden_states", shape.width
        if ends := layers.stop == shape.layers:
            self._output = "vectors" if shape.vector_width else "logits"
            self._width = shape.vector_width or shape.vocabulary
        self._gives_logits = self._output == "logits"
        self._state_width = (len(layers) + ends) * shape.width if shape.vector_width else 0
        self._dtype = np.dtype(np.float32) if self._gives_logits else backend.dtype
        self._bound: tuple[range, int, bool] | None = None
        self._binding: Any = None

    def extend(
        self,
        slots: Sequence[int],
        inputs: Mapping[str, Array],
        positions: Array,
        counts: Sequence[int] | None = None,
        *,
        logits: bool,
        states: list[Array] | None = None,
    ) -> Array:
        """Append tokens at positions [axes, len(slots), tokens]. Each of `inputs` has a row for each slot.

        The last stage of a generating model returns logits, as `Graphs.extend` describes.
        Any other returns its stream or its vectors, [len(slots), tokens, width], on its own device.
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
        if self._gives_logits:
            first = 0 if counts else tokens - 1
            wanted = [row * tokens + at for row in rows for at in range(first, fresh[row])] if logits else []
            feed["wanted"] = np.array(batch if recordings else wanted, np.int64)
            shape = (1, len(feed["wanted"]), self._width)
        kept = None if states is None else np.empty((len(batch), tokens, self._state_width), np.float32)
        if self._state_width:
            feed["state_rows"] = np.arange(0 if kept is None else tokens, dtype=np.int64)

        def run_plainly() -> Array:
            return self._run(batch, feed | {"longest": np.array(max(after), np.int32)}, shape, kept)

        with self.backend.active():
            self.memory.allocate(max(*before, 1) + tokens)
            for name, values in inputs.items():
                feed[name] = placed(self.backend.put(values), rows, len(batch), axis=0)
            if recordings:
                result = recordings.run(
                    Step(rows, batch, feed, self._output, shape, self._dtype, run_plainly)
                )
                result = on_host(result[0, rows]) if self._gives_logits else result[rows]
                if not recordings.usable:
                    self._recordings = None
            else:
                result = run_plainly()
                result = result[0] if self._gives_logits else result[rows]
        self.memory.lengths[batch.start : batch.stop] = after
        if states is not None and kept is not None:
            states.append(kept[rows])
        return np.asarray(result) if self._gives_logits else result

    def _run(
        self, batch: range, feed: Mapping[str, Array], shape: tuple[int, ...], states: Array | None
    ) -> Array:
        backend, wanted = self.backend, (batch, self.memory.capacity, states is None)
        if self._bound != wanted:
            binding = self._session.io_binding()
            self.memory.bind(binding, batch)
            self._binding, self._bound = binding, wanted
        backend.bind_inputs(self._binding, feed)
        if states is not None:
            self._bind_on_host("states", states)
        if self._gives_logits:
            self._bind_on_host(self._output, result := np.empty(shape, self._dtype))
        else:
            result = backend.empty(shape, self._dtype)
            self._binding.bind_output(self._output, *backend.where(result))
        backend.run(self._session, self._binding)
        return result

    def _bind_on_host(self, output: str, array: Array) -> None:
        self._binding.bind_output(output, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)


def placed(values: Array, rows: list[int], count: int, axis: int) -> Array:
    """`values` at those rows of a batch, with zeros in the others."""
    if rows == list(range(count)):
        return values if values.flags.c_contiguous else values.copy()
    batch = np.zeros((*values.shape[:axis], count, *values.shape[axis + 1 :]), values.dtype, like=values)
    batch.swapaxes(0, axis)[rows] = values.swapaxes(0, axis)
    return batch
