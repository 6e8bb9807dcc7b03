"""Runs a graph for the CPU kernels, which takes a step's tokens packed as they are."""

from pathlib import Path

import numpy as np

from foveal.manifest import DecoderShape
from foveal.runtime.devices.backend import Array, Backend
from foveal.runtime.runners.runner import Runner, StepBatch
from foveal.runtime.state.paged import PagedMemory


class PagedRunner(Runner):
    memory: PagedMemory

    def __init__(self, graph: Path, backend: Backend, shape: DecoderShape, layers: range) -> None:
        super().__init__(backend, shape, layers)
        self.kernels = backend.kernels_for(graph)
        self.memory = PagedMemory(backend, shape, layers)
        self._session = backend.open(graph, busy=self._busy)
        self._input_names = [each.name for each in self._session.get_inputs()]

    def run(self, batch: StepBatch) -> list[Array]:
        counts, tokens, wanted = batch.counts, batch.positions.shape[1], batch.wanted
        feed = {name: self.backend.put(values)[None] for name, values in batch.inputs.items()}
        feed["position_ids"] = np.ascontiguousarray(batch.positions[:, None], np.int64)
        feed["rope_choices"] = np.repeat([[each.rope_choice for each in batch.segments]], counts, axis=1)
        feed["wanted"] = np.array(wanted, np.int64)
        feed["state_rows"] = np.arange(tokens if batch.keeps_states else 0, dtype=np.int64)
        feed |= self.memory.extend(batch.sequences, counts)

        # The kernels write into the pools, so those are bound by address and never copied.
        binding = self._session.io_binding()
        for name in self._input_names:
            binding.bind_input(name, *self.backend.where(feed[name]))
        shapes = {self._output: (len(wanted) if self._gives_logits else tokens, self._width)}
        shapes |= {"states": (tokens, self._states_width)} if batch.keeps_states else {}
        results = [np.empty(shape, np.float32) for shape in shapes.values()]
        for name, result in zip(shapes, results, strict=True):
            binding.bind_output(name, *self.backend.where(result[None]))
        self.backend.run(self._session, binding)
        return results
