"""One medium on its way from a file to its features."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Executor, Future
from itertools import islice

import numpy as np

from foveal.allocator import release_freed
from foveal.cancellation import Cancelled, cancelled_when, check_cancelled
from foveal.engine.prompt_job import PromptJob
from foveal.media.resizing import resizing_on
from foveal.notices import collected_warnings
from foveal.prompt.inputs import Feed
from foveal.runtime.devices.backend import Array
from foveal.runtime.threads import ThreadPool

_MOST_RESIZERS = 8  # each holds a strip of the picture


class Encoding:
    """Its `loader` thread decodes the pixels for one run of the vision encoder ahead of time.

    The first run has to wait for its pixels, so those are resized on up to `threads` threads.
    """

    def __init__(
        self,
        job: PromptJob,
        loader: Executor,
        batch: int,
        threads: int,
        on_loaded: Callable[[object], object],
    ) -> None:
        self.layout, self.loader = job.next_layout, loader
        self.warnings: list[str] = []
        self.dropped = False
        self.passes_done = 0
        self._job, self._batch, self._on_loaded = job, batch, on_loaded
        self._resizers = min(threads, _MOST_RESIZERS)
        self._feeds: Iterator[Feed] | None = None
        self._pixel_keys: list[Hashable] = []  # of each pass so far; equal ones have the same features
        self._parts: dict[Hashable, Array] = {}
        self._running: list[Hashable] = []
        self._loading: Future[list[tuple[Hashable, Feed]]] | None = self._load_next()

    @property
    def has_pixels(self) -> bool:
        """Raises the error that decoding ended with, if any."""
        return self._loading is not None and self._loading.done() and bool(self._loading.result())

    def next_feed(self) -> Feed | None:
        """The input for the next run, or None if these pixels have all been seen before."""
        assert self._loading is not None
        loaded = self._loading.result()
        self._pixel_keys += [key for key, _ in loaded]
        self._loading = self._load_next() if len(self._pixel_keys) < self.layout.passes else None
        new = {key: feed for key, feed in loaded if key not in self._parts}
        self._running, feeds = list(new), list(new.values())
        if len(feeds) > 1:
            return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        return feeds[0] if feeds else None

    def add(self, result: Array | None) -> Array | None:
        """Takes the result of that run. Returns the medium's features once they are complete."""
        if result is not None:
            parts = result.reshape(len(self._running), -1, result.shape[1])
            self._parts |= {key: parts[index] for index, key in enumerate(self._running)}
        self.passes_done = len(self._pixel_keys)
        if self.passes_done < self.layout.passes:
            return None
        features = np.concatenate([self._parts[key] for key in self._pixel_keys])
        return features if self.layout.order is None else features[self.layout.order]

    def _load_next(self) -> Future[list[tuple[Hashable, Feed]]]:
        loading = self.loader.submit(self._load, len(self._pixel_keys))
        loading.add_done_callback(self._on_loaded)
        return loading

    def _is_unwanted(self) -> bool:
        """This looks at the job too, since after Ctrl-C there may be no further step to drop it."""
        return self.dropped or self._job.cancelled

    def _load(self, first: int) -> list[tuple[Hashable, Feed]]:
        """The pixels of the passes from `first` on, or none if they are no longer wanted."""
        threads = self._resizers if first == 0 else 1
        try:
            with (
                cancelled_when(self._is_unwanted),
                collected_warnings() as warnings,
                ThreadPool(threads, "foveal-resizer") as pool,
                resizing_on(pool, threads),
            ):
                check_cancelled()
                self._feeds = self._feeds or self.layout.feeds()
                # The last load reads on to the end, where a decoder frees its file and reports any damage.
                is_last = first + self._batch >= self.layout.passes
                feeds = list(islice(self._feeds, None if is_last else self._batch))
        except Cancelled:
            return []
        if first == 0 or is_last:
            release_freed()  # glibc would keep what decoding took, where only this thread can use it again
        self.warnings += warnings
        assert len(feeds) == min(self._batch, self.layout.passes - first), "the layout miscounted its passes"
        if self.layout.skips_repeats:
            return [(hashlib.sha256(feed["pixel_values"].data).digest(), feed) for feed in feeds]
        return list(enumerate(feeds, first))
