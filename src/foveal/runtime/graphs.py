"""A folder's graphs, called with arrays."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal import manifest as files
from foveal.architecture import Drop
from foveal.manifest import Manifest
from foveal.runtime.devices import Backend, open_on_host
from foveal.runtime.memory import StagedMemory
from foveal.runtime.stage import Stage

Array = NDArray[Any]


class Graphs:
    def __init__(self, folder: Path, manifest: Manifest, backend: Backend, slots: int) -> None:
        self.backend = backend
        self.shape = shape = manifest.decoder
        self._vision = backend.open(folder / files.VISION, busy=False) if manifest.sees else None
        # On the host, the table is mapped, and only the rows that are looked up take memory.
        self._embedding = None if manifest.text_only else open_on_host(folder / files.EMBEDDING, threads=1)
        self.stages = [
            Stage(folder / files.stage_file(index), backend, shape, layers, slots)
            for index, layers in enumerate(shape.stages)
        ]
        self.memory = StagedMemory([stage.memory for stage in self.stages])
        self._rankings = {
            drop: backend.open(folder / files.ranking_file(drop), busy=False)
            for drop in shape.drops
            if drop.by_attention
        }
        self._no_features = np.empty((0, shape.feature_width), backend.dtype)

    @property
    def rounds_alike(self) -> bool:
        """A token's logits are the same to the bit, whether it runs alone or among others."""
        return all(stage.kernels for stage in self.stages) and not self.shape.has_experts

    def see(self, feed: Mapping[str, Array]) -> Array:
        """One pass of the vision graph: [visual tokens, feature width]."""
        assert self._vision is not None, "the prompt builder refuses pictures for a text model"
        features: Array = self._vision.run(None, feed)[0]
        return features

    def embed(self, ids: Sequence[int], visual: Sequence[tuple[Array, Array]] = ()) -> Array:
        """[tokens, feature width]. Each of `visual` is indices into `ids`, and the features for them.

        A decoder that holds the table itself is given the ids, [tokens].
        """
        if self._embedding is None:
            return np.array(ids, np.int64)
        rows = np.concatenate([np.empty(0, np.int64), *(rows for rows, _ in visual)])
        features = np.concatenate(
            [self._no_features, *(features for _, features in visual)], dtype=self._no_features.dtype
        )
        feed = {"input_ids": np.array(ids, np.int64), "features": features, "feature_rows": rows[:, None]}
        embeddings: Array = self._embedding.run(None, feed)[0]
        return embeddings

    def extend(
        self,
        slots: Sequence[int],
        embeddings: Array,
        positions: Array,
        rope_choices: Sequence[int],
        counts: Sequence[int] | None = None,
        *,
        logits: bool,
    ) -> Array:
        """Append what `embed` gave, [len(slots), tokens, ...], at positions [axes, len(slots), tokens].

        Returns the logits after each slot's last token, or no rows if `logits` is false. With `counts`,
        only that many of each slot's tokens are real, and the logits are those after every real token.
        """
        shared = {"rope_choices": np.array(rope_choices, np.int64)[:, None]} if self.shape.rope_steps else {}
        first, *later = self.stages
        dropped = [
            np.array([[first.memory.lengths[slot] - stage.memory.lengths[slot]] for slot in slots])
            for stage in later
        ]
        x = first.extend(slots, self._first_inputs(embeddings) | shared, positions, counts, logits=logits)
        for stage, count in zip(later, dropped, strict=True):
            x = stage.extend(slots, {"inputs_embeds": x} | shared, positions - count, counts, logits=logits)
        return x

    def rank(self, drop: Drop, stream: Array) -> Array:
        """The attention that the last row of `stream` [tokens, width] pays to each, in the drop's layer."""
        feed = {"hidden_states": stream[None], "position_ids": np.arange(len(stream))[None, None]}
        attention: Array = self._rankings[drop].run(None, feed)[0]
        return attention

    def _first_inputs(self, embeddings: Array) -> dict[str, Array]:
        if self._embedding is None:
            return {"input_ids": embeddings}
        names = ["inputs_embeds", *(f"addition.{layer}" for layer in range(self.shape.additions))]
        width = self.shape.width
        return {
            name: embeddings[..., index * width : (index + 1) * width]
            for index, name in enumerate(names[: 1 + self.shape.layers])
        }
