"""One graph of the decoder, with the KV memory of its layers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.manifest import DecoderShape
from foveal.runtime.devices import Backend
from foveal.runtime.memory import SlotMemory

Array = NDArray[Any]


class Stage:
    def __init__(self, graph: Path, backend: Backend, shape: DecoderShape, layers: range, slots: int) -> None:
        self.memory = SlotMemory(backend, shape, layers, slots)
        # Each session has its own threads, and those of one stage must not spin while another runs.
        self._session = backend.open(graph, busy=len(shape.stages) == 1)
        self._dtype = backend.dtype
        self._shape = shape
        self._last = layers.stop == shape.layers
        self._bound: tuple[range, int] | None = None
        self._binding: Any = None

    def extend(
        self, slots: Sequence[int], inputs: Mapping[str, Array], positions: Array, *, logits: bool
    ) -> Array:
        """Append tokens at positions [axes, len(slots), tokens]. Each of `inputs` has a row for each slot.

        The last stage returns the logits after each slot's last token, or no rows if `logits` is false.
        The others return the stream, [len(slots), tokens, width].
        """
        batch = range(min(slots), max(slots) + 1)  # slots in between take part as idle rows
        rows = np.array(slots) - batch.start
        tokens = positions.shape[2]
        before = np.array(self.memory.lengths[batch.start : batch.stop], np.int32)
        self.memory.allocate(max(before.max(), 1) + tokens)

        feed: dict[str, Array] = {
            "position_ids": np.zeros((len(positions), len(batch), tokens), np.int64),
            "new_lengths": np.zeros(len(batch), np.int32),
        }
        feed["position_ids"][:, rows] = positions
        feed["new_lengths"][rows] = tokens
        for name, values in inputs.items():
            feed[name] = np.zeros((len(batch), *values.shape[1:]), values.dtype)
            feed[name][rows] = values
        after = before + feed["new_lengths"]
        feed["last_indices"] = np.maximum(after - 1, 0)
        feed["longest"] = np.array(after.max())
        if self._last:
            feed["wanted"] = (rows + 1) * tokens - 1 if logits else rows[:0]
            output, result = "logits", np.empty((1, len(feed["wanted"]), self._shape.vocabulary), np.float32)
        else:
            output, result = "hidden_states", np.empty((len(batch), tokens, self._shape.width), self._dtype)

        binding = self._binding_for(batch)
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(output, "cpu", 0, result.dtype.type, result.shape, result.ctypes.data)
        self._session.run_with_iobinding(binding)
        self.memory.lengths[batch.start : batch.stop] = after.tolist()
        return np.asarray(result[0] if self._last else result[rows])

    def _binding_for(self, batch: range) -> Any:
        if self._bound != (batch, self.memory.capacity):
            binding = self._session.io_binding()
            self.memory.bind(binding, batch)
            self._binding, self._bound = binding, (batch, self.memory.capacity)
        return self._binding
