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
        self._input_names = {each.name for each in self._session.get_inputs()}
        self._binding = self._session.io_binding()
        self._bound_pools: dict[str, Array] = {}

    def run(self, batch: StepBatch) -> list[Array]:
        counts, tokens, wanted = batch.counts, batch.positions.shape[1], batch.wanted
        feed = {name: self.backend.put(values)[None] for name, values in batch.inputs.items()}
        feed["position_ids"] = np.ascontiguousarray(batch.positions[:, None], np.int64)
        feed["wanted"] = np.array(wanted, np.int64)
        if "rope_choices" in self._input_names:
            feed["rope_choices"] = np.repeat([[each.rope_choice for each in batch.segments]], counts, axis=1)
        if self._states_width:
            feed["state_rows"] = np.arange(tokens if batch.keeps_states else 0, dtype=np.int64)
        if "lookaheads" in self._input_names:
            feed["lookaheads"] = np.concatenate([each.lookaheads for each in batch.segments])
        feed |= self.memory.extend(batch.sequences, counts)
        if "wanted_token_offsets" in self._input_names:
            logits = np.array([each.logits for each in batch.segments], np.int32)
            feed["wanted_token_offsets"] = np.cumsum([0, *logits], dtype=np.int32)
            feed["wanted_past_lengths"] = feed["past_lengths"] + np.array(counts, np.int32) - logits
        for name in self._input_names & feed.keys():
            self._binding.bind_cpu_input(name, feed[name])
        for name, pool in self.memory.pools.items():
            if name in self._input_names and self._bound_pools.get(name) is not pool:
                self._binding.bind_input(name, *self.backend.where(pool))  # the kernels write into it
                self._bound_pools[name] = pool

        shapes = {self._output: (1, len(wanted) if self._gives_logits else tokens, self._width)}
        if self._states_width:
            shapes["states"] = (1, len(feed["state_rows"]), self._states_width)
        results = [np.empty(shape, np.float32) for shape in shapes.values()]
        for name, result in zip(shapes, results, strict=True):
            self._binding.bind_output(name, *self.backend.where(result))
        self.backend.run(self._session, self._binding)
        return [each[0] for each in results[: 1 + batch.keeps_states]]
