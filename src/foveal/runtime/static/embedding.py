"""The embedding graphs. They run on the host, where the table stays mapped."""

from pathlib import Path

import numpy as np

from foveal.manifest import Manifest
from foveal.runtime.devices.backend import Array
from foveal.runtime.devices.sessions import open_on_host


class StaticEmbedding:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        files = {each.tokens: name for name, each in manifest.graphs.items() if each.kind == "embedding"}
        self._sessions = {size: open_on_host(folder / name, threads=1) for size, name in files.items()}

    def __call__(self, ids: Array, rows: Array, features: Array) -> Array:
        most, pieces = max(self._sessions), []
        for start in range(0, len(ids), most):
            inside = (start <= rows) & (rows < start + most)
            pieces.append(self._merged(ids[start : start + most], rows[inside] - start, features[inside]))
        return np.concatenate(pieces)

    def _merged(self, ids: Array, rows: Array, features: Array) -> Array:
        size = min(each for each in self._sessions if each >= len(ids))
        feed: dict[str, Array] = {
            "input_ids": np.zeros(size, np.int64),
            "features": np.zeros((size, features.shape[1]), np.float32),
            "feature_rows": np.arange(size, 2 * size, dtype=np.int64)[:, None],  # the scratch rows
        }
        feed["input_ids"][: len(ids)], feed["features"][: len(rows)] = ids, features
        feed["feature_rows"][: len(rows), 0] = rows
        return np.asarray(self._sessions[size].run(None, feed)[0][: len(ids)])
