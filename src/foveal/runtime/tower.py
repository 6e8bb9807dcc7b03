"""The vision graph."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from foveal.manifest import VISION, WIDE_VISION
from foveal.progress import log
from foveal.runtime.devices.backend import Array, Backend

_TILES_AT_ONCE = 8


class Tower:
    """If it overflows in f16, it goes on in f32."""

    def __init__(self, folder: Path, backend: Backend) -> None:
        self._backend = backend
        backend.free_with(self)
        self._session = backend.open(folder / VISION)
        self._wider = folder / WIDE_VISION if (folder / WIDE_VISION).is_file() else None

    @cached_property
    def tiles_at_once(self) -> int:
        """How many passes can run as one. A graph that takes a batch of tiles says so by its first axis."""
        return _TILES_AT_ONCE if self._session.get_inputs()[0].shape[0] == "tiles" else 1

    def __call__(self, feed: Mapping[str, Array]) -> Array:
        with self._backend.active():
            (features,) = self._backend.call(self._session, feed)
            if self._wider is None or np.isfinite(features).all():
                return features
        log.warning("The vision encoder overflows in f16 on this image, so from now on it runs in f32.")
        with self._backend.active():  # the old session is freed here
            self._session, self._wider = self._backend.open(self._wider), None
        return self(feed)
