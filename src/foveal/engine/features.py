"""The vision cache: each medium's features, by its content and the settings that shaped them."""

from collections.abc import Hashable

from foveal.prompt.inputs import Layout
from foveal.runtime.devices.backend import Array

_MOST_WARNED_MEDIA = 4096


class FeatureCache:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.size_bytes = max_bytes, 0
        self._features: dict[Hashable, Array] = {}  # least recently used first
        self._warnings: dict[Hashable, tuple[str, ...]] = {}  # likewise

    def get(self, layout: Layout) -> Array | None:
        if layout.features is not None:
            return layout.features
        if layout.key in self._features:
            self._features[layout.key] = self._features.pop(layout.key)
        return self._features.get(layout.key)

    def add(self, layout: Layout, features: Array, warnings: tuple[str, ...]) -> None:
        self._keep_warnings(layout.key, warnings)
        if features.nbytes <= self.max_bytes and layout.key not in self._features:
            self._features[layout.key] = features
            self.size_bytes += features.nbytes
        while self.size_bytes > self.max_bytes:
            self.size_bytes -= self._features.pop(next(iter(self._features))).nbytes

    def warnings_of(self, layout: Layout) -> tuple[str, ...]:
        """The warnings from decoding the medium, which a request that found it in a cache needs too."""
        self._keep_warnings(layout.key, warnings := self._warnings.get(layout.key, ()))
        return warnings

    def _keep_warnings(self, key: Hashable, warnings: tuple[str, ...]) -> None:
        if warnings:
            self._warnings.pop(key, None)
            self._warnings[key] = warnings
            if len(self._warnings) > _MOST_WARNED_MEDIA:
                del self._warnings[next(iter(self._warnings))]
