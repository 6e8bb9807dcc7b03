"""A folder's graphs, each on its device, called with arrays."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from foveal.manifest import Manifest, find_tuned, stage_file, tuned
from foveal.runtime.devices.backend import Array, Backend, on_host
from foveal.runtime.embedding import Embedding
from foveal.runtime.runners.contiguous import ContiguousRunner
from foveal.runtime.runners.paged import PagedRunner
from foveal.runtime.runners.runner import Runner, Segment, StepBatch
from foveal.runtime.state.decoder import DecoderState
from foveal.runtime.static.embedding import StaticEmbedding
from foveal.runtime.static.runner import StaticRunner
from foveal.runtime.static.tower import StaticTower
from foveal.runtime.tower import Tower


class Graphs:
    """`backends` are those of each stage, and then of the vision encoder. Embeddings stay on the first."""

    def __init__(
        self, folder: Path, manifest: Manifest, backends: Sequence[Backend], max_batch: int, context: int
    ) -> None:
        self.folder, self.manifest, self.shape = folder, manifest, manifest.decoder
        self.backend, self.tower_backend = backends[0], backends[-1]
        for each in backends:
            each.free_with(self)
        self.devices = [each.name for each in backends]
        fixed = manifest.buckets
        self.max_batch = min(max_batch, fixed.batch_sizes[-1]) if fixed else max_batch
        self.chunk = fixed.prefill_chunk if fixed else min(each.prefill_chunk for each in backends[:-1])
        self.tower: Tower | StaticTower | None = None
        self._embedding: Embedding | StaticEmbedding | None = None
        if manifest.sees:
            self.tower = StaticTower(folder, manifest, backends[-1]) if fixed else Tower(folder, backends[-1])
        if not manifest.text_only:
            self._embedding = StaticEmbedding(folder, manifest) if fixed else Embedding(folder, self.backend)
        self.stages = [
            self._runner(index, backends[self.shape.place_of(layers.start)], context)
            for index, layers in enumerate(self.shape.stages)
        ]
        self.state = DecoderState([stage.memory for stage in self.stages])
        self._no_features = np.empty((0, self.shape.feature_width), self.backend.dtype)

    def _runner(self, index: int, backend: Backend, context: int) -> Runner:
        if self.manifest.buckets:
            return StaticRunner(self.folder, self.manifest, backend, index, self.max_batch, context)
        graph, layers = self.folder / stage_file(index), self.shape.stages[index]
        if backend.kernels_for(graph) and find_tuned(graph) != tuned(graph, 1):
            return PagedRunner(graph, backend, self.shape, layers)
        return ContiguousRunner(graph, backend, self.shape, layers, self.max_batch)

    @property
    def packs(self) -> bool:
        """Several prompts and answers can share one run of each graph."""
        return all(isinstance(stage, PagedRunner) for stage in self.stages)

    @property
    def is_batch_invariant(self) -> bool:
        """A token's logits are the same to the bit, whether it runs alone or among others."""
        return all(stage.kernels for stage in self.stages) and not (
            self.shape.has_experts or self.manifest.buckets
        )

    def encode(self, feed: Mapping[str, Array]) -> Array:
        """One pass of the vision encoder: [visual tokens, feature width], on the encoder's device."""
        assert self.tower is not None, "the prompt builder refuses pictures for a text model"
        return self.tower(feed)

    def embed(self, ids: Sequence[int], visual: Sequence[tuple[Array, Array]] = ()) -> Array:
        """[tokens, feature width], and then any per-layer embeddings.

        Each of `visual` is indices into `ids`, and the features for them. A decoder that holds the table
        itself is given the ids, [tokens].
        """
        if self._embedding is None:
            return np.array(ids, np.int64)
        rows = np.concatenate([np.empty(0, np.int64), *(rows for rows, _ in visual)])
        parts = [self.backend.put(features) for _, features in visual if len(features)]
        features = np.concatenate(parts) if parts else self._no_features
        return self._embedding(np.array(ids, np.int64), rows, features)

    def run(
        self, segments: Sequence[Segment], embeddings: Array, positions: Array, *, keep_states: bool = False
    ) -> list[Array]:
        """Appends what `embed` gave to the segments' sequences, at `positions` [axes, tokens].

        The first result is the wanted logits, or a retriever's vector for each token. With `keep_states`,
        the hidden states of each stage follow, [tokens, layers, width]. All are on the host.
        """
        width, name = self.shape.width, "inputs_embeds" if self._embedding else "input_ids"
        x, states = embeddings[:, :width] if self._embedding else embeddings, []
        lengths = [self.state.lengths[each.sequence] for each in segments]
        for stage in self.stages:
            inputs = {name: x}
            for layer in range(stage.layers.start, min(stage.layers.stop, self.shape.additions)):
                inputs[f"addition.{layer}"] = embeddings[:, (layer + 1) * width : (layer + 2) * width]
            if self.shape.layer_input_width and self._embedding:
                inputs["layer_embeds"] = embeddings[:, self.shape.feature_width :]
            own = positions
            if (held := [stage.memory.lengths[each.sequence] for each in segments]) != lengths:
                # A stage that holds only some of a sequence's tokens counts positions among those.
                own = own - np.repeat(np.subtract(lengths, held), [each.tokens for each in segments])
            x, *more = stage.run(StepBatch(segments, inputs, own, keep_states))
            states += [each.reshape(len(each), -1, width) for each in more]
            name = "inputs_embeds"
        with self.stages[-1].backend.active():
            return [on_host(x), *states]
