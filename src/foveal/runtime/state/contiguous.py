"""The state of a graph of stock operators, which want the sequences of a batch in neighbouring rows."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foveal.manifest import DecoderShape, cache_names, state_names
from foveal.runtime.devices.backend import Array, Backend, on_host
from foveal.runtime.state.memory import Growth, Memory
from foveal.runtime.state.pages import PAGE, pages_for

_CAPACITY_STEP = 1024  # tokens
_PADDING = 16  # tokens of room past the end of every row, for the padding of a batch
UNUSED_TOKENS = _CAPACITY_STEP + _PADDING  # the most by which a row is longer than its sequence needs
_SHRINK_FACTOR = 4  # the rows are made shorter once they are this many times as long as needed


@dataclass(frozen=True)
class _Tensor:
    """One tensor that the graph reads and writes in place."""

    past: str
    present: str
    shape: tuple[int, ...]  # of a recurrent tensor; for keys or values, the heads and their size
    dtype: np.dtype[Any]
    per_token: bool

    def shape_for(self, tokens: int) -> tuple[int, ...]:
        return (self.shape[0], tokens, self.shape[1]) if self.per_token else self.shape

    def part(self, array: Array, tokens: int) -> Array:
        """The part of one sequence's array that holds its first `tokens`."""
        return array[:, : _in_whole_pages(tokens)] if self.per_token else array

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class ContiguousMemory(Memory):
    """Keys and values are [rows, kv heads, capacity, head size], and a recurrent tensor is [rows, ...].

    A sequence moves to another row when a batch needs that. An idle one, such as a cached prefix, is
    parked in arrays of its own when its row is needed.
    """

    def __init__(
        self, backend: Backend, shape: DecoderShape, layers: range, max_rows: int, dtype: np.dtype[Any]
    ) -> None:
        self.backend = backend
        self.lengths = {}
        self.rows = self.capacity = 0
        self.moves = 0  # how often the arrays were replaced, which voids all bindings
        self._tensors = [
            _Tensor(*names, (shape.kv_heads, shape.head_size), dtype, per_token=True)
            for layer in shape.cached_layers(layers)
            for names in cache_names(layer)
        ] + [
            _Tensor(*state_names(layer, each.name), each.shape, kind, per_token=False)
            for layer, state in shape.recurrent_layers(layers).items()
            for each in state.tensors
            for kind in [np.dtype(np.float32) if each.always_f32 else backend.dtype]
        ]
        self.token_bytes = sum(each.size for each in self._tensors if each.per_token)
        self.recurrent_bytes = sum(each.size for each in self._tensors if not each.per_token)
        self._max_rows, self._context = max_rows, shape.context
        self._arrays: list[Any] = [None] * len(self._tensors)
        self._resized = True  # False if a resize ran out of memory half way
        self._row_of: dict[int, int] = {}  # least recently run first
        self._running: set[int] = set()  # as of the last reservation
        self._parked: dict[int, list[Array]] = {}
        backend.free_with(self)

    def start(self, sequence: int) -> None:
        self.lengths[sequence] = 0

    def fork(self, source: int, target: int, tokens: int) -> None:
        if (free := self._free_rows()) and self._holds(tokens):
            self._copy(self._held(source), self._row(free[0]), tokens)
            self._row_of[target] = free[0]
        else:
            self._parked[target] = self._duplicate(source, tokens)
        self.lengths[target] = tokens

    def truncate(self, sequence: int, tokens: int) -> None:
        self.lengths[sequence] = tokens

    def free(self, sequence: int) -> None:
        del self.lengths[sequence]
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
        return self._bytes_of(1, _in_whole_pages(tokens))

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

    def lengths_of(self, rows: range) -> list[int]:
        """The length of the sequence in each row, or 0 for a free row."""
        by_row = {row: self.lengths[sequence] for sequence, row in self._row_of.items()}
        return [by_row.get(row, 0) for row in rows]

    def bind(self, binding: Any, rows: range) -> None:
        """Gives the same memory to the graph as both its past and its present."""
        for tensor, array in zip(self._tensors, self._arrays, strict=True):
            place = self.backend.where(array[rows.start : rows.stop])
            binding.bind_input(tensor.past, *place)
            binding.bind_output(tensor.present, *place)

    def recurrent_states(self, rows: range) -> list[Array]:
        """Views of the recurrent tensors of those rows."""
        pairs = zip(self._tensors, self._arrays, strict=True)
        return [array[rows.start : rows.stop] for tensor, array in pairs if not tensor.per_token]

    def written(self, rows: Sequence[int]) -> list[Array]:
        """Samples of what a decode step has just stored, each [len(rows), values], on the host.

        They are the first layer's key just past each row's length, and the last recurrent tensor.
        """
        lengths, first, last = self.lengths_of(range(self.rows)), self._arrays[0], self._arrays[-1]
        samples = [[first[row, :, lengths[row]] for row in rows]] if self.token_bytes else []
        samples += [[last[row] for row in rows]] if self.recurrent_bytes else []
        return [np.stack([on_host(each).ravel() for each in sample]) for sample in samples]

    def _grown(self, growth: Growth) -> list[int]:
        return [self.lengths.get(sequence, 0) + tokens for sequence, tokens in growth.items()]

    def _bytes_of(self, rows: int, capacity: int) -> int:
        return rows * (capacity * self.token_bytes + self.recurrent_bytes)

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
        own, tokens = self._row_of[sequence], max(self.lengths[sequence], self.lengths[other])
        with self.backend.active():
            for tensor, array in zip(self._tensors, self._arrays, strict=True):
                first, second = tensor.part(array[own], tokens), tensor.part(array[row], tokens)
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
        with self.backend.active():
            size = _in_whole_pages(tokens)
            arrays = [self.backend.zeros(each.shape_for(size), each.dtype) for each in self._tensors]
        self._copy(self._held(sequence), arrays, tokens)
        return arrays

    def _copy(self, source: Sequence[Array], target: Sequence[Array], tokens: int) -> None:
        with self.backend.active():
            for tensor, old, new in zip(self._tensors, source, target, strict=True):
                tensor.part(new, tokens)[...] = tensor.part(old, tokens)
            self.backend.wait()

    def _move(self, sequence: int, row: int | None) -> None:
        """To that row, or else to arrays of its own. An empty sequence has nothing to keep."""
        length, parked = self.lengths[sequence], None
        if row is None:
            parked = self._duplicate(sequence, length) if length else None
        elif length:
            self._copy(self._held(sequence), self._row(row), length)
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
                old, shape = self._arrays[index], (rows, *tensor.shape_for(capacity))
                if old is None or old.shape != shape:
                    new = self.backend.zeros(shape, tensor.dtype)
                    for sequence, row in self._row_of.items():
                        length = self.lengths[sequence]
                        tensor.part(new[row], length)[...] = tensor.part(old[row], length)
                    self.backend.wait()
                    self._arrays[index] = new
        self.rows, self.capacity, self._resized = rows, capacity, True


def _capacity_for(tokens: int) -> int:
    return math.ceil((tokens + _PADDING) / _CAPACITY_STEP) * _CAPACITY_STEP


def _in_whole_pages(tokens: int) -> int:
    """The kernels of older folders store each page of keys transposed, so a copy takes whole pages."""
    return pages_for(tokens) * PAGE
