"""A folder's graphs, called with arrays."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal import manifest as files
from foveal.manifest import Manifest
from foveal.runtime.devices import Backend, open_on_host
from foveal.runtime.memory import SlotMemory

Array = NDArray[Any]


class Graphs:
    def __init__(self, folder: Path, manifest: Manifest, backend: Backend, slots: int) -> None:
        self.backend = backend
        self.memory = SlotMemory(backend, manifest.decoder, slots)
        self._vision = backend.open(folder / files.VISION, busy=False) if manifest.inputs else None
        # On the host, the table is mapped, and only the rows that are looked up take memory.
        self._embedding = open_on_host(folder / files.EMBEDDING, threads=1)
        self._decoder = backend.open(folder / files.DECODER, busy=True)
        self._no_features = np.empty((0, manifest.decoder.feature_width), backend.dtype)
        self._shape = manifest.decoder
        self._bound: tuple[range, int] | None = None
        self._binding: Any = None

    def see(self, feed: Mapping[str, Array]) -> Array:
        """One pass of the vision graph: [visual tokens, feature width]."""
        assert self._vision is not None, "the prompt builder refuses pictures for a text model"
        features: Array = self._vision.run(None, feed)[0]
        return features

    def embed(self, ids: Sequence[int], visual: Sequence[tuple[Array, Array]] = ()) -> Array:
        """[tokens, feature width]. Each of `visual` is indices into `ids`, and the features for them."""
        rows = np.concatenate([np.empty(0, np.int64), *(rows for rows, _ in visual)])
        features = np.concatenate(
            [self._no_features, *(features for _, features in visual)], dtype=self._no_features.dtype
        )
        feed = {"input_ids": np.array(ids, np.int64), "features": features, "feature_rows": rows[:, None]}
        embeddings: Array = self._embedding.run(None, feed)[0]
        return embeddings

    def extend(self, slots: Sequence[int], embeddings: Array, positions: Array, *, logits: bool) -> Array:
        """Append embeddings [len(slots), tokens, feature width] at positions [axes, len(slots), tokens].

        Returns the logits after each slot's last token, or no rows if `logits` is false.
        """
        batch = range(min(slots), max(slots) + 1)  # slots in between take part as idle rows
        rows = np.array(slots) - batch.start
        tokens = embeddings.shape[1]
        before = np.array(self.memory.lengths[batch.start : batch.stop], np.int32)
        self.memory.allocate(max(before.max(), 1) + tokens)

        shape = self._shape
        streams = np.zeros((1 + shape.additions, len(batch), tokens, shape.width), embeddings.dtype)
        streams[:, rows] = embeddings.reshape(len(slots), tokens, -1, shape.width).transpose(2, 0, 1, 3)
        feed = {
            "inputs_embeds": streams[0],
            **{f"addition.{layer}": each for layer, each in enumerate(streams[1 : 1 + shape.layers])},
            "position_ids": np.zeros((len(positions), len(batch), tokens), np.int64),
            "new_lengths": np.zeros(len(batch), np.int32),
            "wanted": (rows + 1) * tokens - 1 if logits else rows[:0],
        }
        feed["position_ids"][:, rows] = positions
        feed["new_lengths"][rows] = tokens
        after = before + feed["new_lengths"]
        feed["last_indices"] = np.maximum(after - 1, 0)
        feed["longest"] = np.array(after.max())

        binding = self._binding_for(batch)
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        result = np.empty((len(feed["wanted"]), self._shape.vocabulary), np.float32)
        binding.bind_output("logits", "cpu", 0, np.float32, (1, *result.shape), result.ctypes.data)
        self._decoder.run_with_iobinding(binding)
        self.memory.lengths[batch.start : batch.stop] = after.tolist()
        return result

    def _binding_for(self, batch: range) -> Any:
        if self._bound != (batch, self.memory.capacity):
            binding = self._decoder.io_binding()
            self.memory.bind(binding, batch)
            self._binding, self._bound = binding, (batch, self.memory.capacity)
        return self._binding
