"""Searches an index by its vectors or by its text.

A search by vectors scores every page by its 3-bit codes, then rescores the likely best on their f16 vectors.
Pages with one vector each have no codes, and are all scored on that vector.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from foveal.errors import FovealError, MediaError
from foveal.retrieval.codes import Floats, decode
from foveal.retrieval.hits import Hit, best_first
from foveal.retrieval.record import IndexRecord, VectorRecord
from foveal.retrieval.scans import Scans, widened
from foveal.retrieval.store import Blobs, Store
from foveal.runtime.host import available_bytes, usable_cores
from foveal.runtime.threads import ThreadPool

Result = TypeVar("Result")

_ALWAYS_RESCORED = 22  # pages beyond k that are always rescored, which also measures the codes' error
_DEVIATIONS = 3  # a page is rescored if this many standard deviations of that error could put it in the top k
_MAX_RESCORED = 512  # pages beyond k
_RESCORE_BATCH = 64  # pages whose vectors are in memory
_MEMORY_DIVISOR = 4  # codes stay in memory if they take less than a quarter of what is free
_SPARE_TEXT_HITS = 64  # for pages whose files an update has dropped, and has yet to erase


class _Snapshot:
    """One version of an index."""

    def __init__(self, store: Store, threads: int) -> None:
        self.versions, self.files = store.versions(), store.files()
        self._store, self._threads = store, threads
        self._paths = defaultdict(list)
        for path, digest in sorted(self.files.items()):
            self._paths[digest].append(path)
        pages = store.columns("digest", "number", "tokens").to_pydict()
        self._keys = list(zip(pages["digest"], pages["number"], strict=True))
        self._live = np.flatnonzero([digest in self._paths for digest in pages["digest"]])
        self._tokens = sum(pages["tokens"])
        self._scanned: list[Blobs] | None = None  # what a search scans, once one has found room for it

    def search(self, record: VectorRecord, query: Floats, k: int) -> list[Hit]:
        if not len(self._live):
            return []
        scans, values = Scans(query), self._tokens * record.width
        column, score, size = (
            ("vectors", scans.of_vectors, 2 * values)
            if record.is_pooled
            else ("codes", scans.of_codes, values // 2)
        )
        if self._scanned is None and size < available_bytes() // _MEMORY_DIVISOR:
            self._scanned = list(self._store.scan(column))
        with ThreadPool(self._threads, "foveal-search") as pool:
            scores = np.concatenate(list(self._scores(column, score, pool)))
            ranked = self._live[np.argsort(-scores[self._live], kind="stable")]
            if not (record.compact or record.is_pooled):
                ranked = self._rescore(scans, k, scores, ranked, pool)
        floor = np.sort(scores[ranked])[-k:][0]
        hits = [
            Hit(path, self._keys[row][1], float(scores[row]))
            for row in ranked[scores[ranked] >= floor]
            for path in self._paths[self._keys[row][0]]
        ]
        return best_first(hits, k)

    def search_text(self, query: str, k: int) -> list[Hit]:
        rows = self._store.find_text(query, min(k, 1 << 30) + _SPARE_TEXT_HITS)
        hits = (
            Hit(path, page, score) for digest, page, score in rows for path in self._paths.get(digest, ())
        )
        return best_first(hits, k)

    def text(self, hit: Hit) -> str:
        return self._store.text_of(self.files[hit.path], hit.page) if hit.path in self.files else ""

    def vectors(self, record: VectorRecord, hit: Hit) -> Floats | None:
        """None for a page that has only its text so far."""
        if (key := (self.files.get(hit.path), hit.page)) not in self._keys:
            if record.text and hit.path in self.files:
                return None
            raise MediaError(f"The index no longer has page {hit.page} of {hit.path}. Search again.")
        column = "codes" if record.compact else "vectors"
        ((_, (data, (start, end))),) = self._store.take([self._keys.index(key)], column)
        return (decode if record.compact else widened)(data[start:end], record.width)

    def _scores(self, column: str, score: Callable[..., Floats], pool: ThreadPool) -> Iterator[Floats]:
        batches = iter(self._scanned or self._store.scan(column))
        while some := list(islice(batches, len(self._scanned or ()) or 2 * self._threads)):
            yield from pool.map(score, *zip(*some, strict=True))

    def _rescore(
        self, scans: Scans, k: int, scores: Floats, ranked: NDArray[np.intp], pool: ThreadPool
    ) -> NDArray[np.intp]:
        """Puts exact scores in `scores`, and returns the rows that have one."""

        def exact(rows: NDArray[np.intp]) -> None:
            for taken, pages in self._store.take(rows.tolist(), "vectors"):
                scores[taken] = scans.of_vectors(*pages)

        coded, done, end = scores[ranked], 0, k + _ALWAYS_RESCORED
        while len(rows := ranked[done:end]):
            parts = np.array_split(rows, min(len(rows), max(self._threads, len(rows) // _RESCORE_BATCH)))
            list(pool.map(exact, parts))
            done += len(rows)
            errors, needed = scores[ranked[:done]] - coded[:done], np.sort(scores[ranked[:done]])[-k:][0]
            candidates = np.count_nonzero(coded + errors.mean() + _DEVIATIONS * errors.std() >= needed)
            end = min(int(candidates), k + _MAX_RESCORED)
        return ranked[:done]


class Searcher:
    """Searches the latest version of an index, even while another process updates it."""

    def __init__(self, store: Store, threads: int | None = None) -> None:
        self._store, self._threads = store, threads or usable_cores()
        self._snapshot: _Snapshot | None = None
        self._id: str | None = None
        self._lock = threading.Lock()

    def search(self, record: VectorRecord, query: Floats, k: int) -> list[Hit]:
        return self._with_snapshot(record, lambda now: now.search(record, query, k))

    def search_text(self, record: IndexRecord, query: str, k: int) -> list[Hit]:
        return self._with_snapshot(record, lambda now: now.search_text(query, k))

    def text(self, record: IndexRecord, hit: Hit) -> str:
        return self._with_snapshot(record, lambda now: now.text(hit))

    def vectors(self, record: VectorRecord, hit: Hit) -> Floats | None:
        return self._with_snapshot(record, lambda now: now.vectors(record, hit))

    def digest(self, record: IndexRecord, hit: Hit) -> str | None:
        return self._with_snapshot(record, lambda now: now.files.get(hit.path))

    def forget(self) -> None:
        with self._lock:
            self._snapshot = None

    def _with_snapshot(self, record: IndexRecord, read: Callable[[_Snapshot], Result]) -> Result:
        with self._lock:
            if self._id not in (None, record.id):
                self._store, self._snapshot = Store(self._store.folder), None
            self._id = record.id
            while True:
                versions = self._store.versions()
                try:
                    if self._snapshot is None or self._snapshot.versions != versions:
                        self._snapshot = None  # first, for its memory
                        self._snapshot = _Snapshot(self._store, self._threads)
                    return read(self._snapshot)
                except FovealError:
                    # If the version changed, a writer removed the files being read, so try again.
                    if self._store.versions() == versions:
                        raise
