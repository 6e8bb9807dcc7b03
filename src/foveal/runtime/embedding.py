"""The embedding graph."""

from pathlib import Path

import numpy as np

from foveal.manifest import EMBEDDING
from foveal.runtime.devices.backend import Array, Backend
from foveal.runtime.devices.sessions import open_on_host


class Embedding:
    def __init__(self, folder: Path, backend: Backend) -> None:
        self._backend, graph = backend, folder / EMBEDDING
        backend.free_with(self)
        # On the host, the table is mapped, and only the rows that are looked up take memory.
        self._session = open_on_host(graph, threads=1) if backend.name == "cpu" else backend.open(graph)

    def __call__(self, ids: Array, rows: Array, features: Array) -> Array:
        feed = {"input_ids": ids, "features": features, "feature_rows": rows[:, np.newaxis]}
        return self._backend.call(self._session, feed)[0]
