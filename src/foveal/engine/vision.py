"""Visual features: computed a pass at a time, and cached by content."""

import hashlib
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from foveal.cancellation import Cancelled, cancelled_when
from foveal.errors import RequestError
from foveal.notices import collected_warnings
from foveal.prompt.inputs import Feed, Layout
from foveal.runtime.devices.backend import Array

_MOST_WARNED_MEDIA = 4096


class NotFiniteError(RequestError):
    """A graph's numbers overflowed."""


class Vision:
    def __init__(self, see: Callable[[Feed], Array], cache_bytes: int) -> None:
        self.cached_bytes = 0
        self._see = see
        self.limit = cache_bytes
        self._cache: dict[Hashable, Array] = {}  # least recently used first
        self._warnings: dict[Hashable, tuple[str, ...]] = {}  # likewise

    def passes(self, layout: Layout, cancelled: Callable[[], bool] = lambda: False) -> Iterator[Array | None]:
        """Each `next` runs at most one pass. The last gives the features, and those before it None.

        Cancelling or Ctrl-C ends a pass that is waiting for its pixels. Another `next` then starts over.
        """
        features, passes, warnings = None, self._passes(layout), list[str]()
        while features is None:
            try:
                with cancelled_when(cancelled), collected_warnings() as given:
                    features = next(passes)
            except Cancelled:
                passes = self._passes(layout)
            warnings += given
            if features is not None and warnings:
                self._keep_warnings(layout.key, tuple(warnings))
            yield features

    def warnings_of(self, layout: Layout) -> tuple[str, ...]:
        """Those given while the medium was decoded, which a request that found it in a cache needs too."""
        if warnings := self._warnings.get(layout.key, ()):
            self._keep_warnings(layout.key, warnings)
        return warnings

    def _keep_warnings(self, key: Hashable, warnings: tuple[str, ...]) -> None:
        self._warnings.pop(key, None)
        self._warnings[key] = warnings
        for oldest in list(self._warnings)[:-_MOST_WARNED_MEDIA]:
            self._warnings.pop(oldest, None)

    def _passes(self, layout: Layout) -> Iterator[Array | None]:
        if layout.features is not None:
            yield layout.features
            return
        if layout.key in self._cache:
            self._cache[layout.key] = features = self._cache.pop(layout.key)
            yield features
            return
        seen: dict[Hashable, Array] = {}
        for index, feed in enumerate(layout.feeds()):
            pixels = hashlib.sha256(feed["pixel_values"].data).digest() if layout.skips_repeats else index
            part = seen[pixels] if pixels in seen else check_finite(self._see(feed), "vision tower")
            if index == 0:
                features = np.empty((layout.tokens, part.shape[1]), part.dtype, like=part)
            seen[pixels] = features.reshape(layout.passes, *part.shape)[index]
            seen[pixels][:] = part
            if index + 1 < layout.passes:
                yield None
        if layout.order is not None:
            features = features[layout.order]
        self._keep(layout.key, features)
        yield features

    def _keep(self, key: Hashable, features: Array) -> None:
        if features.nbytes <= self.limit and key not in self._cache:
            self._cache[key] = features
            self.cached_bytes += features.nbytes
        while self.cached_bytes > self.limit:
            self.cached_bytes -= self._cache.pop(next(iter(self._cache))).nbytes


def check_finite(values: Array, stage: str) -> Array:
    if not np.isfinite(values).all():
        raise NotFiniteError(
            f"The {stage} gave NaN or infinity, so there is no answer. "
            "Its numbers overflow at this precision: use f32 on the CPU, or int8 with FOVEAL_KERNELS=off."
        )
    return values
