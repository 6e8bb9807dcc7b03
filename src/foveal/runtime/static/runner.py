"""Runs one stage of the decoder with fixed shapes: a graph for each bucket, over one KV cache."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from foveal.buckets import Buckets, GraphSettings
from foveal.manifest import Manifest, block_type
from foveal.runtime.devices.backend import Array, Backend
from foveal.runtime.runners.runner import Runner, StepBatch, joined
from foveal.runtime.static.angles import angles
from foveal.runtime.static.blocks import BlockMemory


class StaticRunner(Runner):
    memory: BlockMemory

    def __init__(
        self, folder: Path, manifest: Manifest, backend: Backend, index: int, max_batch: int, context: int
    ) -> None:
        shape, buckets = manifest.decoder, manifest.buckets or Buckets()
        super().__init__(backend, shape, shape.stages[index])
        dtype = backend.block_type(block_type(manifest.precision))
        self.memory = BlockMemory(backend, shape, self.layers, buckets.blocks, dtype)
        used = used_graphs(manifest, index, max_batch, context)
        self.kernels = backend.kernels_for(folder / next(iter(used)))
        self._graphs = [(settings, backend.open(folder / name)) for name, settings in used.items()]
        self._chunk = buckets.prefill_chunk
        causal = np.where(np.tri(self._chunk, dtype=bool), np.float32(0), np.float32(backend.mask_value))
        self._own_mask = causal.repeat(shape.heads // shape.kv_heads, axis=0)

    def run(self, batch: StepBatch) -> list[Array]:
        return joined([self._run(part) for part in batch.split(pads=False)])

    def _run(self, batch: StepBatch) -> list[Array]:
        """Either one token for each of several sequences, or several tokens for one."""
        rows, tokens = len(batch.segments), batch.counts[0]
        inputs = {name: each.reshape(rows, tokens, *each.shape[1:]) for name, each in batch.inputs.items()}
        positions = batch.positions.reshape(-1, rows, tokens)
        choices = np.array([[each.rope_choice] for each in batch.segments])
        results = []
        for start in range(0, tokens, self._chunk):
            chunk = slice(start, start + self._chunk)
            some = {name: values[:, chunk] for name, values in inputs.items()}
            results.append(self._call(batch.sequences, some, positions[..., chunk], choices))
        if self._gives_logits:
            return [np.asarray(results[-1][0][0, : len(batch.wanted)])]
        outputs = [np.concatenate(chunks, axis=1) for chunks in zip(*results, strict=True)]
        return [each[:rows, :tokens].reshape(rows * tokens, -1) for each in outputs[: 1 + batch.keeps_states]]

    def _call(
        self, sequences: Sequence[int], inputs: Mapping[str, Array], positions: Array, choices: Array
    ) -> list[Array]:
        memory, tokens = self.memory, positions.shape[2]
        lengths = [memory.lengths[each] for each in sequences]
        settings, session = next(
            (each, session)
            for each, session in self._graphs
            if each.tokens >= tokens
            and each.batch >= len(lengths)
            and _context(each) >= max(lengths) + tokens
        )
        assert settings.rope is not None
        given = {**inputs, **angles(settings.rope, positions, choices)}
        feed = {name: _padded(values, settings) for name, values in given.items()}
        feed["block_table"] = memory.table(sequences, settings.batch, _context(settings))
        feed["past_mask"] = np.full(
            (1, settings.batch, 1, _context(settings)), self.backend.mask_value, np.float32
        )
        for row, length in enumerate(lengths):
            feed["past_mask"][0, row, 0, :length] = 0
        if settings.tokens > 1:
            feed["own_mask"] = self._own_mask
        if self._gives_logits:
            feed["wanted"] = np.arange(settings.batch, dtype=np.int64) * settings.tokens + tokens - 1
        entries, *results = self.backend.call(session, feed | memory.inputs)
        for row, sequence in enumerate(sequences):
            memory.append(sequence, entries[:, row, :tokens])
        return results


def used_graphs(manifest: Manifest, stage: int, max_batch: int, context: int) -> dict[str, GraphSettings]:
    """The graphs that so many sequences of that length can need, the smallest first."""
    own = {name: each for name, each in manifest.graphs.items() if each.context and each.stage == stage}
    batch = min(each.batch for each in own.values() if each.batch >= max_batch)
    longest = min(_context(each) for each in own.values() if _context(each) >= context)
    reached = [name for name, each in own.items() if each.batch <= batch and _context(each) <= longest]
    reached.sort(key=lambda name: (own[name].tokens, own[name].batch, own[name].context))
    return {name: own[name] for name in reached}


def _context(settings: GraphSettings) -> int:
    return settings.context or 0


def _padded(values: Array, settings: GraphSettings) -> Array:
    padded = np.zeros((settings.batch, settings.tokens, *values.shape[2:]), values.dtype)
    padded[: values.shape[0], : values.shape[1]] = values
    return padded
