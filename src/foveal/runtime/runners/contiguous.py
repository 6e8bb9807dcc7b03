"""Runs a graph that takes a padded batch over contiguous memory: stock operators, on a CPU or on CUDA."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from foveal.manifest import DecoderShape, cache_input
from foveal.runtime.devices.backend import Array, Backend, on_host
from foveal.runtime.kernels import CACHE_TYPE
from foveal.runtime.runners import two_way
from foveal.runtime.runners.recordings import Recordings, Step
from foveal.runtime.runners.runner import Runner, StepBatch, joined
from foveal.runtime.state.contiguous import ContiguousMemory


class ContiguousRunner(Runner):
    """Padding would change a recurrent state, so a graph that has one gets none."""

    memory: ContiguousMemory

    def __init__(self, graph: Path, backend: Backend, shape: DecoderShape, layers: range, rows: int) -> None:
        super().__init__(backend, shape, layers)
        backend.free_with(self)
        self.kernels = backend.kernels_for(graph)  # those of an older folder, which have no pages
        cache_type = CACHE_TYPE if self.kernels else backend.dtype
        self.memory = ContiguousMemory(backend, shape, layers, rows, cache_type)
        self._session = backend.open(graph, busy=self._busy)
        self._input_names: set[str] | None = None
        self._recordings: Recordings | None = None
        if backend.replays and self._busy:
            self._recordings = Recordings(backend, self._session, self.memory, has_experts=shape.has_experts)
        self._dtype = np.dtype(np.float32) if self._gives_logits else backend.dtype
        self._bound: tuple[range, int, bool] | None = None
        self._binding: Any = None
        self._has_two_way = shape.has_two_way_pictures

    def run(self, batch: StepBatch) -> list[Array]:
        with self.backend.active():
            return joined([self._run(part) for part in batch.split(pads=not self.memory.recurrent_bytes)])

    def _run(self, batch: StepBatch) -> list[Array]:
        counts, memory = batch.counts, self.memory
        tokens = max(counts)
        recordings = self._recordings if tokens == 1 and batch.segments[0].decodes else None
        rows = memory.arrange(batch.sequences, tokens, from_start=recordings is not None)
        window = recordings.rows_for(len(rows)) if recordings else range(min(rows), max(rows) + 1)
        rows = [row - window.start for row in rows]
        places = [row * tokens + at for row, count in zip(rows, counts, strict=True) for at in range(count)]
        wanted = [places[each] for each in batch.wanted]

        new_lengths, rope_choices = np.zeros(len(window), np.int32), np.zeros((len(window), 1), np.int64)
        new_lengths[rows], rope_choices[rows, 0] = counts, [each.rope_choice for each in batch.segments]
        size = (len(window), tokens)
        positions = _padded(batch.positions.T.astype(np.int64), places, size)
        feed = {name: _padded(self.backend.put(each), places, size) for name, each in batch.inputs.items()}
        feed |= {
            "position_ids": np.ascontiguousarray(positions.transpose(2, 0, 1)),
            "rope_choices": rope_choices,
            "new_lengths": new_lengths,
            "wanted": np.array(window if recordings else wanted, np.int64),
            "state_rows": np.arange(tokens if batch.keeps_states else 0, dtype=np.int64),
        }
        for windowed in (False, True) if memory.window else (False,):
            past = np.array(memory.lengths_of(window, windowed=windowed), np.int32)
            own = {"last_indices": np.maximum(past + new_lengths - 1, 0)}
            own["longest"] = np.array((past + new_lengths).max(), np.int32)
            if self._has_two_way:  # only a prompt has pictures, and it runs alone
                size_of_window = memory.window.size if memory.window and windowed else None
                own |= two_way.masked_keys(
                    batch.segments[0], past[rows[0]], size_of_window, self.backend.dtype
                )
            feed |= {cache_input(name, windowed=windowed): values for name, values in own.items()}
        feed |= two_way.rows(batch.segments[0], tokens) if self._has_two_way else {}
        shape = (1, len(feed["wanted"]), self._width) if self._gives_logits else (*size, self._width)
        self._input_names = self._input_names or {each.name for each in self._session.get_inputs()}
        feed = {name: values for name, values in feed.items() if name in self._input_names}
        states = np.empty((*size, self._states_width), np.float32) if batch.keeps_states else None

        def run_plainly() -> Array:
            return self._call(window, feed, shape, states)

        if recordings:
            result = recordings.run(Step(rows, window, feed, self._output, shape, self._dtype, run_plainly))
            self._recordings = recordings if recordings.usable else None
        else:
            result = run_plainly()
        for sequence, count in zip(batch.sequences, counts, strict=True):
            memory.lengths[sequence] += count
        if self._gives_logits:
            return [on_host(result[0, rows] if recordings else result[0])]
        return [each.reshape(-1, each.shape[-1])[places] for each in (result, states) if each is not None]

    def _call(
        self, rows: range, feed: Mapping[str, Array], shape: tuple[int, ...], states: Array | None
    ) -> Array:
        backend, wanted = self.backend, (rows, self.memory.moves, states is None)
        if self._bound != wanted:
            binding = self._session.io_binding()
            self.memory.bind(binding, rows)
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


def _padded(values: Array, places: list[int], size: tuple[int, int]) -> Array:
    """Packed `values` as a batch of that many rows and tokens, with zeros where `places` names none."""
    if places != list(range(size[0] * size[1])):
        batch = np.zeros((size[0] * size[1], *values.shape[1:]), values.dtype, like=values)
        batch[places] = values
        values = batch
    return values.reshape(*size, *values.shape[1:])
