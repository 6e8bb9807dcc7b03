"""The state of a graph for the CPU kernels: a pool of KV pages, and a pool of recurrent states."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from foveal.manifest import DecoderShape, cache_input
from foveal.runtime.devices.backend import Array, Backend
from foveal.runtime.kernels import CACHE_TYPE
from foveal.runtime.state.memory import Growth, Memory, window_of
from foveal.runtime.state.pages import PAGE, Numbers, PageCopy, PageTables, Window

_FIRST_PAGES = 128
_FIRST_STATES = 8
_STATE_STEP = 1024  # values, so that each state fills whole pages of the operating system


class _Pool:
    """Rows of one size in mapped memory, of which only those that have been written are resident."""

    def __init__(self, backend: Backend, row: tuple[int, ...], dtype: np.dtype[Any], first_rows: int) -> None:
        self.array: Array = np.empty((0, *row), dtype)
        self.row_bytes = math.prod(row) * dtype.itemsize
        self._backend, self._first_rows = backend, first_rows

    def hold(self, rows: int, in_use: Numbers) -> None:
        """Grows to at least that many rows. The old rows move one by one, so they are never held twice."""
        old = self.array
        if rows <= len(old):
            return
        shape = (max(rows, 2 * len(old), self._first_rows), *old.shape[1:])
        if not self.row_bytes:
            self.array = np.empty(shape, old.dtype)
            return
        try:
            self.array = self._backend.zeros(shape, old.dtype)
        except MemoryError:
            self.array = self._backend.zeros((rows, *shape[1:]), old.dtype)
        for row in set(range(in_use.end)).difference(*in_use.free_runs()):
            self.array[row] = old[row]
            self._backend.discard(old, range(row, row + 1))

    def release(self, in_use: Numbers) -> None:
        for run in in_use.free_runs() if self.row_bytes else ():
            self._backend.discard(self.array, run)


class _PagedCache:
    """The KV caches of the layers of one kind. A page holds the same tokens of them all."""

    def __init__(
        self, backend: Backend, layers: int, kv_heads: int, head_size: int, window: Window | None = None
    ) -> None:
        self.pool = _Pool(backend, (layers, 2 * kv_heads, PAGE * head_size), CACHE_TYPE, _FIRST_PAGES)
        self.tables = PageTables(window)
        self.input = partial(cache_input, windowed=window is not None)

    def hold(self, pages: int) -> None:
        self.pool.hold(pages, self.tables.in_use)

    def hold_one_more(self) -> None:
        self.hold(len(self.tables.in_use) + 1)

    def copy(self, copy: PageCopy | None) -> None:
        if copy:
            self.pool.array[copy.target] = self.pool.array[copy.source]

    def table_of(self, sequences: Sequence[int]) -> Array:
        tables = [self.tables.tables[each] for each in sequences]
        longest = max(map(len, tables))
        return np.array([table + [0] * (longest - len(table)) for table in tables], np.int32)


class PagedMemory(Memory):
    """The layouts of a page and of a recurrent state are the kernels' own."""

    def __init__(self, backend: Backend, shape: DecoderShape, layers: range) -> None:
        self.backend = backend
        whole = _PagedCache(backend, len(shape.cached_layers(layers)), shape.kv_heads, shape.head_size)
        self._caches = [whole]
        if (kind := shape.window_cache) and (count := len(shape.windowed_layers(layers))):
            self.window = window_of(shape, backend.prefill_chunk)
            self._caches.append(
                latest := _PagedCache(backend, count, kind.kv_heads, kind.head_size, self.window)
            )
            self.starts, self.window_bytes = latest.tables.starts, latest.pool.row_bytes // PAGE
        values = sum(state.values for state in shape.recurrent_layers(layers).values())
        state = (math.ceil(values / _STATE_STEP) * _STATE_STEP,)
        self._states = _Pool(backend, state, np.dtype(np.float32), _FIRST_STATES)
        self._slots: dict[int, int] = {}  # each sequence's row among the states, from its first token on
        self._slots_in_use = Numbers()
        self.lengths = whole.tables.lengths
        self.token_bytes, self.recurrent_bytes = whole.pool.row_bytes // PAGE, self._states.row_bytes

    @property
    def pools(self) -> dict[str, Array]:
        """The graph's inputs that hold the state. An array is replaced when its pool grows."""
        pages = {each.input("kv_pages"): each.pool.array for each in self._caches}
        return pages | {"recurrent_states": self._states.array}

    def start(self, sequence: int) -> None:
        for each in self._caches:
            each.tables.start(sequence)

    def fork(self, source: int, target: int, tokens: int) -> None:
        for each in self._caches:
            each.hold_one_more()
        self._states.hold(len(self._slots) + 1, self._slots_in_use)
        for each in self._caches:
            each.copy(each.tables.fork(source, target, tokens))
        self._slots[target] = self._slots_in_use.take()
        self._states.array[self._slots[target]] = self._states.array[self._slots[source]]

    def truncate(self, sequence: int, tokens: int) -> None:
        for each in self._caches:
            each.hold_one_more()
        for each in self._caches:
            each.copy(each.tables.truncate(sequence, tokens))

    def free(self, sequence: int) -> None:
        for each in self._caches:
            each.tables.free(sequence)
        if sequence in self._slots:
            self._slots_in_use.give_back(self._slots.pop(sequence))

    def bytes_with(self, growth: Growth) -> int:
        return self._bytes(lambda tables: tables.pages_with(growth), len(self._slots.keys() | growth))

    def bytes_to_fork(self, tokens: int) -> int:
        return self._bytes(lambda _: bool(tokens % PAGE), 1)

    def bytes_only_of(self, sequences: Collection[int]) -> int:
        return self._bytes(lambda tables: tables.pages_only_of(sequences), len(sequences))

    def reserve(self, growth: Growth, spare_bytes: float) -> None:
        for each in self._caches:
            each.hold(each.tables.pages_with(growth))
        self._states.hold(len(self._slots.keys() | growth), self._slots_in_use)

    def release(self) -> None:
        for each in self._caches:
            each.pool.release(each.tables.in_use)
        self._states.release(self._slots_in_use)

    def extend(self, sequences: Sequence[int], counts: Sequence[int]) -> dict[str, Array]:
        """Makes each sequence longer by its count. Returns the graph's inputs that say where they go."""
        self.reserve(dict(zip(sequences, counts, strict=True)), 0)
        past = [self.lengths[each] for each in sequences]
        for sequence, count in zip(sequences, counts, strict=True):
            for each in self._caches:
                each.tables.grow(sequence, count)
            if sequence not in self._slots:
                self._slots[sequence] = self._slots_in_use.take()
                self._states.array[self._slots[sequence]] = 0
        return {
            "token_offsets": np.array([0, *accumulate(counts)], np.int32),
            "past_lengths": np.array(past, np.int32),
            "state_slots": np.array([self._slots[each] for each in sequences], np.int32),
            **{each.input("page_table"): each.table_of(sequences) for each in self._caches},
        }

    def _bytes(self, pages: Callable[[PageTables], int], states: int) -> int:
        of_pages = sum(pages(each.tables) * each.pool.row_bytes for each in self._caches)
        return of_pages + states * self._states.row_bytes
