"""One stage of the decoder: a graph for each bucket, over one KV memory."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from foveal.buckets import Buckets, GraphSettings
from foveal.manifest import Manifest, block_type
from foveal.runtime.devices.backend import Array, Backend
from foveal.runtime.static.angles import angles
from foveal.runtime.static.blocks import BlockMemory


class StaticStage:
    def __init__(
        self, folder: Path, manifest: Manifest, backend: Backend, index: int, slots: int, context: int
    ) -> None:
        shape, buckets = manifest.decoder, manifest.buckets or Buckets()
        self.backend, self.layers = backend, shape.stages[index]
        dtype = backend.block_type(block_type(manifest.precision))
        self.memory = BlockMemory(backend, shape, self.layers, slots, buckets.blocks, dtype)
        used = used_graphs(manifest, index, slots, context)
        self.kernels = backend.kernels_for(folder / next(iter(used)))
        self._graphs = [(settings, backend.open(folder / name)) for name, settings in used.items()]
        self._chunk = buckets.prefill_chunk
        self._gives_logits = self.layers.stop == shape.layers and not shape.vector_width
        causal = np.where(np.tri(self._chunk, dtype=bool), np.float32(0), np.float32(backend.mask_value))
        self._own_mask = causal.repeat(shape.heads // shape.kv_heads, axis=0)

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
        """As `Stage.extend`, for one token in each of several slots, or for several tokens in one."""
        inputs = dict(inputs)
        choices, results = inputs.pop("rope_choices", None), []
        for start in range(0, positions.shape[2], self._chunk):
            piece = slice(start, start + self._chunk)
            some = {name: values[:, piece] for name, values in inputs.items()}
            results.append(self._run(slots, some, positions[..., piece], choices))
        if self._gives_logits:
            return np.asarray(results[-1][0][0, : len(slots) if logits else 0])

        def joined(output: int) -> Array:
            whole = np.concatenate([each[output] for each in results], axis=1)
            return whole[: len(slots), : positions.shape[2]]

        if states is not None:
            states.append(joined(1))
        return joined(0)

    def _run(
        self, slots: Sequence[int], inputs: Mapping[str, Array], positions: Array, choices: Array | None
    ) -> list[Array]:
        memory, tokens = self.memory, positions.shape[2]
        lengths = [memory.lengths[slot] for slot in slots]
        settings, session = next(
            (each, session)
            for each, session in self._graphs
            if each.tokens >= tokens and each.batch >= len(slots) and _context(each) >= max(lengths) + tokens
        )
        assert settings.rope is not None
        given = {**inputs, **angles(settings.rope, positions, choices)}
        feed = {name: _padded(values, settings) for name, values in given.items()}
        feed["block_table"] = memory.table(slots, settings.batch, _context(settings))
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
        for row, slot in enumerate(slots):
            memory.append(slot, entries[:, row, :tokens])
        return results


def used_graphs(manifest: Manifest, stage: int, slots: int, context: int) -> dict[str, GraphSettings]:
    """Those that so many sequences of that length can reach, the smallest first."""
    own = {name: each for name, each in manifest.graphs.items() if each.context and each.stage == stage}
    batch = min(each.batch for each in own.values() if each.batch >= slots)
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
