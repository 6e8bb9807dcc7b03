"""The state of a graph of stock operators, which want the sequences of a batch in neighbouring rows."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from foveal.manifest import DecoderShape
from foveal.runtime.devices.backend import Array, Backend, on_host
from foveal.runtime.state.bound_tensors import Extent, cache_tensors, in_whole_pages, recurrent_tensors
from foveal.runtime.state.memory import Growth, Memory, window_of

_CAPACITY_STEP = 1024  # tokens
_PADDING = 16  # tokens of room past the end of every row, for the padding of a batch
UNUSED_TOKENS = _CAPACITY_STEP + _PADDING  # the most by which a row is longer than its sequence needs
_SHRINK_FACTOR = 4  # the rows are made shorter once they are this many times as long as needed


class ContiguousMemory(Memory):
    """Keys and values are [rows, kv heads, capacity, head size], and a recurrent tensor is [rows, ...].

    A sequence moves to another row when a batch needs that. An idle one, such as a cached prefix, is
    parked in arrays of its own when its row is needed. The cache of a window has a smaller capacity, and
    its tokens move down as the oldest are dropped.
    """

    def __init__(
        self, backend: Backend, shape: DecoderShape, layers: range, max_rows: int, dtype: np.dtype[Any]
    ) -> None:
        self.backend = backend
        self.lengths = {}
        self.rows = self.capacity = 0
        self.moves = 0  # how often the arrays were replaced, which voids all bindings
        self.starts: dict[int, int] = {}
        self.window = window_of(shape, backend.prefill_chunk) if shape.windowed_layers(layers) else None
        self._tensors = [
            *cache_tensors(shape, layers, dtype),
            *recurrent_tensors(shape, layers, backend.dtype),
        ]
        self.token_bytes = sum(each.size for each in self._tensors if each.per_token and not each.windowed)
        self.window_bytes = sum(each.size for each in self._tensors if each.windowed)
        self.recurrent_bytes = sum(each.size for each in self._tensors if not each.per_token)
        self._max_rows, self._context = max_rows, shape.context
        self._arrays: list[Any] = [None] * len(self._tensors)
        self._resized = True  # False if a resize ran out of memory half way
        self._row_of: dict[int, int] = {}  # least recently run first
        self._running: set[int] = set()  # as of the last reservation
        self._parked: dict[int, list[Array]] = {}
        backend.free_with(self)

    def start(self, sequence: int) -> None:
        self.lengths[sequence] = self.starts[sequence] = 0

    def fork(self, source: int, target: int, tokens: int) -> None:
        if (free := self._free_rows()) and self._holds(tokens):
            self._copy(self._held(source), self._row(free[0]), self._extent(source, tokens))
            self._row_of[target] = free[0]
        else:
            self._parked[target] = self._duplicate(source, tokens)
        self.lengths[target], self.starts[target] = tokens, self.starts[source]

    def truncate(self, sequence: int, tokens: int) -> None:
        self.lengths[sequence] = tokens

    def free(self, sequence: int) -> None:
        del self.lengths[sequence], self.starts[sequence]
        self._running.discard(sequence)
        self._parked.pop(sequence, None)
        if sequence in self._row_of:
            self._vacate(sequence)

    def bytes_with(self, growth: Growth) -> int:
        lengths = self._grown(growth)
        idle = self.bytes_only_of(self.lengths.keys() - growth)
        if self.backend.allocates_lazily:
            return idle + sum(map(self.bytes_to_fork, lengths))
        return idle + self._bytes_of(len(lengths), _capacity_for(max(lengths, default=0)))

    def bytes_to_fork(self, tokens: int) -> int:
        return self._bytes_of(1, in_whole_pages(tokens))

    def bytes_only_of(self, sequences: Collection[int]) -> int:
        return sum(self.bytes_to_fork(self.lengths[each]) for each in sequences)

    def reserve(self, growth: Growth, spare_bytes: float) -> None:
        """Takes every row and doubles their length if the spare memory allows, so that resizing is rare."""
        tokens, self._running = max(self._grown(growth), default=0), set(growth)
        least = (len(growth), _capacity_for(tokens))
        now = (self.rows, self.capacity)
        if self._resized and least[0] <= self.rows and self._holds(tokens):
            wanted = [now]
        else:
            longer = self.capacity if self._holds(tokens) else min(2 * self.capacity, self._context)
            wanted = [
                (self._max_rows, _capacity_for(max(tokens, longer - _PADDING))),
                (self._max_rows, least[1]),
            ]
        limit = math.inf if self.backend.allocates_lazily else self._bytes_of(*least) + spare_bytes
        size = next((each for each in wanted if self._bytes_of(*each) <= limit), least)
        if size != now or not self._resized:
            try:
                self._resize(*size, running=growth)
            except MemoryError:
                self._resize(*least, running=growth)

    def release(self) -> None:
        needed = _capacity_for(max((self.lengths[each] for each in self._row_of), default=0))
        if _SHRINK_FACTOR * needed <= self.capacity:
            self._resize(self.rows, needed, running=self._row_of)

    def arrange(self, sequences: Sequence[int], tokens: int, *, from_start: bool) -> list[int]:
        """Puts the sequences in neighbouring rows with room for `tokens` more, and returns their rows."""
        longest = max(self.lengths[each] for each in sequences)
        if not self._resized or len(sequences) > self.rows or longest + tokens >= self.capacity:
            self.reserve(dict.fromkeys(self._running, 0) | dict.fromkeys(sequences, tokens), 0)
        for sequence in sequences:
            if sequence not in self._row_of:
                self._move(sequence, self._row_for_one_of(sequences))
            self._row_of[sequence] = self._row_of.pop(sequence)
            self._drop_unseen(sequence)
        rows = [self._row_of[each] for each in sequences]
        window = range(len(rows))
        if not from_start:  # the window that needs the fewest moves
            starts = range(self.rows - len(rows) + 1)
            start = max(starts, key=lambda start: sum(start <= row < start + len(rows) for row in rows))
            window = range(start, start + len(rows))
        outside = [each for each in sequences if self._row_of[each] not in window]
        for sequence, row in zip(outside, sorted(set(window).difference(rows)), strict=True):
            self._swap(sequence, row)
        return [self._row_of[each] for each in sequences]

    def lengths_of(self, rows: range, *, windowed: bool = False) -> list[int]:
        """How many tokens each row has in that kind of cache. A free row has none."""
        by_row = {row: self._extent(sequence)[windowed] for sequence, row in self._row_of.items()}
        return [by_row.get(row, 0) for row in rows]

    def capacity_of(self, *, windowed: bool) -> int:
        return self._capacities(self.capacity)[windowed]

    def bind(self, binding: Any, rows: range) -> None:
        """Gives the same memory to the graph as both its past and its present."""
        for tensor, array in zip(self._tensors, self._arrays, strict=True):
            place = self.backend.where(array[rows.start : rows.stop])
            binding.bind_input(tensor.past, *place)
            for present in tensor.presents:
                binding.bind_output(present, *place)

    def recurrent_states(self, rows: range) -> list[Array]:
        """Views of the recurrent tensors of those rows."""
        pairs = zip(self._tensors, self._arrays, strict=True)
        return [array[rows.start : rows.stop] for tensor, array in pairs if not tensor.per_token]

    def written(self, rows: Sequence[int]) -> list[Array]:
        """Samples of what a decode step has just stored, each [len(rows), values], on the host.

        They are the first layer's key just past each row's length, and the last recurrent tensor.
        """
        first, last, kind = self._arrays[0], self._arrays[-1], self._tensors[0]
        lengths = self.lengths_of(range(self.rows), windowed=kind.windowed)
        samples = [[first[row, :, lengths[row]] for row in rows]] if kind.per_token else []
        samples += [[last[row] for row in rows]] if self.recurrent_bytes else []
        return [np.stack([on_host(each).ravel() for each in sample]) for sample in samples]

    def _grown(self, growth: Growth) -> list[int]:
        return [self.lengths.get(sequence, 0) + tokens for sequence, tokens in growth.items()]

    def _bytes_of(self, rows: int, capacity: int) -> int:
        whole, windowed = self._capacities(capacity)
        return rows * (whole * self.token_bytes + windowed * self.window_bytes + self.recurrent_bytes)

    def _capacities(self, capacity: int) -> Extent:
        most = in_whole_pages(self.window.most_tokens + _PADDING) if self.window else 0
        return Extent(capacity, min(capacity, most))

    def _extent(self, sequence: int, tokens: int | None = None) -> Extent:
        """What the sequence holds, or would if it were cut to `tokens`."""
        tokens = self.lengths[sequence] if tokens is None else tokens
        return Extent(tokens, tokens - self.starts[sequence])

    def _drop_unseen(self, sequence: int) -> None:
        """Moves the tokens that its next one will see to the start of each window's cache."""
        start = self.window.start(self.lengths[sequence]) if self.window else 0
        if not (dropped := start - self.starts[sequence]):
            return
        assert dropped > 0, "it was cut to a length whose window is gone"
        kept = self.lengths[sequence] - start
        with self.backend.active():
            for tensor, array in zip(self._tensors, self._held(sequence), strict=True):
                if tensor.windowed:
                    array[:, :kept] = array[:, dropped : dropped + kept].copy()
            self.backend.wait()
        self.starts[sequence] = start

    def _free_rows(self) -> list[int]:
        return sorted(set(range(self.rows)).difference(self._row_of.values()))

    def _holds(self, tokens: int) -> bool:
        return tokens + _PADDING <= self.capacity

    def _row_for_one_of(self, sequences: Collection[int]) -> int:
        """A free row. If there is none, the sequence that has been idle longest is parked."""
        if not self._free_rows():
            others = [each for each in self._row_of if each not in sequences]
            self._move(min(others, key=self._running.__contains__), None)
        return self._free_rows()[0]

    def _swap(self, sequence: int, row: int) -> None:
        """Moves it to that row, whose sequence takes its own. Only one tensor is held aside at a time."""
        other = next((each for each, own in self._row_of.items() if own == row), None)
        if other is None:
            self._move(sequence, row)
            return
        own, extent = self._row_of[sequence], Extent(*map(max, self._extent(sequence), self._extent(other)))
        with self.backend.active():
            for tensor, array in zip(self._tensors, self._arrays, strict=True):
                first, second = tensor.part(array[own], extent), tensor.part(array[row], extent)
                aside = first.copy()
                first[...] = second
                second[...] = aside
            self.backend.wait()
        self._row_of[sequence], self._row_of[other] = row, own

    def _row(self, row: int) -> list[Array]:
        return [array[row] for array in self._arrays]

    def _held(self, sequence: int) -> list[Array]:
        return self._parked[sequence] if sequence in self._parked else self._row(self._row_of[sequence])

    def _duplicate(self, sequence: int, tokens: int) -> list[Array]:
        extent = self._extent(sequence, tokens)
        with self.backend.active():
            size = Extent(*(in_whole_pages(max(1, each)) for each in extent))  # no array can be empty
            arrays = [self.backend.zeros(each.shape_for(size), each.dtype) for each in self._tensors]
        self._copy(self._held(sequence), arrays, extent)
        return arrays

    def _copy(self, source: Sequence[Array], target: Sequence[Array], extent: Extent) -> None:
        with self.backend.active():
            for tensor, old, new in zip(self._tensors, source, target, strict=True):
                tensor.part(new, extent)[...] = tensor.part(old, extent)
            self.backend.wait()

    def _move(self, sequence: int, row: int | None) -> None:
        """To that row, or else to arrays of its own. An empty sequence has nothing to keep."""
        length, parked = self.lengths[sequence], None
        if row is None:
            parked = self._duplicate(sequence, length) if length else None
        elif length:
            self._copy(self._held(sequence), self._row(row), self._extent(sequence))
        else:
            for state in self.recurrent_states(range(row, row + 1)):
                state.fill(0)
        self._parked.pop(sequence, None)
        if sequence in self._row_of:
            self._vacate(sequence)
        if row is not None:
            self._row_of[sequence] = row
        elif parked:
            self._parked[sequence] = parked

    def _vacate(self, sequence: int) -> None:
        row = self._row_of.pop(sequence)
        for tensor, array in zip(self._tensors, self._arrays, strict=True):
            if tensor.per_token:
                self.backend.discard(array, range(row, row + 1))

    def _resize(self, rows: int, capacity: int, running: Collection[int]) -> None:
        """One array at a time, so that the old and the new ones are never all held together."""
        for sequence, row in list(self._row_of.items()):
            if sequence not in running and (row >= rows or self.lengths[sequence] + _PADDING > capacity):
                self._move(sequence, None)
        for sequence, row in list(self._row_of.items()):
            if row >= rows:
                self._move(sequence, next((each for each in self._free_rows() if each < rows), None))
        self.rows, self.capacity = min(self.rows, rows), min(self.capacity, capacity)
        self._resized = False
        self.moves += 1
        with self.backend.active():
            for index, tensor in enumerate(self._tensors):
                old, shape = self._arrays[index], (rows, *tensor.shape_for(self._capacities(capacity)))
                if old is None or old.shape != shape:
                    new = self.backend.zeros(shape, tensor.dtype)
                    for sequence, row in self._row_of.items():
                        extent = self._extent(sequence)
                        tensor.part(new[row], extent)[...] = tensor.part(old[row], extent)
                    self.backend.wait()
                    self._arrays[index] = new
        self.rows, self.capacity, self._resized = rows, capacity, True


def _capacity_for(tokens: int) -> int:
    return math.ceil((tokens + _PADDING) / _CAPACITY_STEP) * _CAPACITY_STEP
