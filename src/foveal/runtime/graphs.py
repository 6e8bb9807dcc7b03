"""A folder's graphs, each on its device, called with arrays."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from foveal import manifest as files
from foveal.architecture import Drop
from foveal.manifest import Manifest
from foveal.runtime.devices.backend import Array, Backend, on_host
from foveal.runtime.embedding import Embedding
from foveal.runtime.memory import StagedMemory
from foveal.runtime.stage import Stage
from foveal.runtime.static.embedding import StaticEmbedding
from foveal.runtime.static.stage import StaticStage
from foveal.runtime.static.tower import StaticTower
from foveal.runtime.tower import Tower


class Graphs:
    """`backends` are those of each stage, and then of the tower. Embeddings stay on the first."""

    def __init__(
        self, folder: Path, manifest: Manifest, backends: Sequence[Backend], slots: int, context: int
    ) -> None:
        self.backend, self.tower_backend = backends[0], backends[-1]
        for each in backends:
            each.free_with(self)
        self.devices = [each.name for each in backends]
        self.shape = shape = manifest.decoder
        self.manifest = manifest
        self.tower: Tower | StaticTower | None = None
        self._embedding: Embedding | StaticEmbedding | None = None
        self.stages: list[Stage | StaticStage] = []
        fixed = manifest.buckets
        self.chunk = fixed.prefill_chunk if fixed else min(each.prefill_chunk for each in backends[:-1])
        if manifest.sees:
            self.tower = StaticTower(folder, manifest, backends[-1]) if fixed else Tower(folder, backends[-1])
        if not manifest.text_only:
            self._embedding = StaticEmbedding(folder, manifest) if fixed else Embedding(folder, self.backend)
        for index, layers in enumerate(shape.stages):
            backend = backends[shape.place_of(layers.start)]
            self.stages.append(
                StaticStage(folder, manifest, backend, index, min(slots, fixed.batch_sizes[-1]), context)
                if fixed
                else Stage(folder / files.stage_file(index), backend, shape, layers, slots)
            )
        self.memory = StagedMemory([stage.memory for stage in self.stages])
        self._rankings = {
            drop: (
                backend := backends[shape.place_of(drop.layer)],
                backend.open(folder / files.ranking_file(drop)),
            )
            for drop in shape.drops
            if drop.by_attention
        }
        self._no_features = np.empty((0, shape.feature_width), self.backend.dtype)

    @property
    def rounds_alike(self) -> bool:
        """A token's logits are the same to the bit, whether it runs alone or among others."""
        return all(stage.kernels for stage in self.stages) and not (
            self.shape.has_experts or self.manifest.buckets
        )

    def see(self, feed: Mapping[str, Array]) -> Array:
        """One pass of the vision graph: [visual tokens, feature width]."""
        assert self.tower is not None, "the prompt builder refuses pictures for a text model"
        return self.backend.put(self.tower(feed))

    def embed(self, ids: Sequence[int], visual: Sequence[tuple[Array, Array]] = ()) -> Array:
        """[tokens, feature width]. Each of `visual` is indices into `ids`, and the features for them.

        A decoder that holds the table itself is given the ids, [tokens].
        """
        if self._embedding is None:
            return np.array(ids, np.int64)
        rows = np.concatenate([np.empty(0, np.int64), *(rows for rows, _ in visual)])
        parts = [self.backend.put(features) for _, features in visual if len(features)]
        features = np.concatenate(parts) if parts else self._no_features
        return self._embedding(np.array(ids, np.int64), rows, features)

    def extend(
        self,
        slots: Sequence[int],
        embeddings: Array,
        positions: Array,
        rope_choices: Sequence[int],
        counts: Sequence[int] | None = None,
        *,
        logits: bool,
        states: list[Array] | None = None,
    ) -> Array:
        """Append what `embed` gave, [len(slots), tokens, ...], at positions [axes, len(slots), tokens].

        Returns the logits after each slot's last token, or no rows if `logits` is false. With `counts`,
        only that many of each slot's tokens are real, and the logits are those after every real token.

        A retriever returns its vectors, [len(slots), tokens, width], and each of its stages appends to
        `states` those of its layers, side by side.
        """
        shared = {"rope_choices": np.array(rope_choices, np.int64)[:, None]} if self.shape.rope_steps else {}
        lengths = [np.array([[stage.memory.lengths[slot]] for slot in slots]) for stage in self.stages]
        width, name = self.shape.width, "inputs_embeds" if self._embedding else "input_ids"
        x = embeddings[..., :width] if self._embedding else embeddings
        for stage, held in zip(self.stages, lengths, strict=True):
            inputs = {name: x} | shared
            for layer in range(stage.layers.start, min(stage.layers.stop, self.shape.additions)):
                inputs[f"addition.{layer}"] = embeddings[..., (layer + 1) * width : (layer + 2) * width]
            dropped = lengths[0] - held
            x = stage.extend(slots, inputs, positions - dropped, counts, logits=logits, states=states)
            name = "inputs_embeds"
        return x

    def project(self, slot: int, embeddings: Array, positions: Array, keep_states: bool) -> list[Array]:
        """A retriever's vectors for [tokens, ...], then any stages' states, [tokens, layers, width]."""
        states: list[Array] | None = [] if keep_states else None
        vectors = self.extend([slot], embeddings[None], positions, [0], logits=False, states=states)
        with self.stages[-1].backend.active():
            vectors = on_host(vectors)[0]
        return [vectors, *(each.reshape(len(vectors), -1, self.shape.width) for each in states or ())]

    def rank(self, drop: Drop, stream: Array) -> Array:
        """The attention that the last row of `stream` [tokens, width] pays to each, in the drop's layer."""
        backend, session = self._rankings[drop]
        feed = {
            "hidden_states": backend.put(stream[None]),
            "position_ids": np.arange(len(stream))[None, None],
        }
        return on_host(backend.call(session, feed)[0])
