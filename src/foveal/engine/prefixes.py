"""The prefix cache: the states of finished sequences, and snapshots of running ones. It holds no tensors."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

Growth = Mapping[int, int]  # every running sequence, and how many tokens it is about to gain

_COMPARED_AT_ONCE = 64


class State(Protocol):
    """The memory of all sequences. See `foveal.runtime.state.decoder`."""

    is_recurrent: bool
    has_window: bool

    def start(self, sequence: int) -> None: ...
    def shortest_prefix(self, sequence: int, *, after_step: bool = False) -> int: ...
    def fork(self, source: int, target: int, tokens: int, growth: Growth) -> bool: ...
    def truncate(self, sequence: int, tokens: int) -> None: ...
    def free(self, sequence: int) -> None: ...
    def has_room(self, growth: Growth, without: Collection[int] = ()) -> bool: ...
    def reserve(self, growth: Growth) -> bool: ...
    def bytes_only_of(self, sequences: Collection[int]) -> int: ...
    def release(self) -> None: ...


class Held(NamedTuple):
    """A state that stands for the first `length` of `keys`."""

    sequence: int
    keys: Sequence[Hashable]
    length: int


class Match(NamedTuple):
    source: Held | None = None
    reusable: int = 0  # how many tokens it can give
    shared: int = 0  # the longest prefix in common with any sequence, which its state may not be able to give


class PrefixCache:
    def __init__(self, state: State, *, max_bytes: int, max_entries: int) -> None:
        self._state, self._max_bytes, self._max_entries = state, max_bytes, max_entries
        self._entries: dict[int, Held] = {}  # least recently used first

    @property
    def sequences(self) -> Collection[int]:
        return self._entries.keys()

    @property
    def is_on(self) -> bool:
        return self._max_bytes > 0

    @property
    def size_bytes(self) -> int:
        return self._state.bytes_only_of(self._entries)

    def best_match(self, keys: Sequence[Hashable], running: Iterable[Held] = ()) -> Match:
        """The state that can give the longest prefix of `keys`. Among equals, it is the shortest."""
        best, rank, longest = None, (0, 0), 0
        for held in (*self._entries.values(), *running):
            shared = min(common_prefix(held.keys, keys), held.length)
            reusable = shared if self._can_give(held, shared) else 0
            longest = max(longest, shared)
            if (reusable, -held.length) > rank:
                best, rank = held, (reusable, -held.length)
        return Match(best, rank[0], longest)

    def add(self, sequence: int, keys: Sequence[Hashable]) -> None:
        """Takes over a state, and drops the entries that it makes needless."""
        new = Held(sequence, keys, len(keys))
        for held in list(self._entries.values()):
            is_prefix = common_prefix(held.keys, keys) == held.length
            if is_prefix and self._can_give(new, held.length):
                self._state.free(self.take(held.sequence))
        self._entries[sequence] = new

    def take(self, sequence: int) -> int:
        """Hands an entry's state to the caller."""
        return self._entries.pop(sequence).sequence

    def touch(self, held: Held | None) -> None:
        """Marks it as the most recently used, if it is an entry."""
        if held and held.sequence in self._entries:
            self._entries[held.sequence] = self._entries.pop(held.sequence)

    def evict(self, *, spare: Held | None = None) -> bool:
        """Frees the least recently used entry other than `spare`. False if there is none."""
        oldest = next((each for each in self._entries.values() if each is not spare), None)
        if oldest:
            self._state.free(self.take(oldest.sequence))
        return oldest is not None

    def trim(self) -> None:
        """The most recent entry stays whatever its size, since a chat goes on from it."""
        while len(self._entries) > self.is_on and (
            not self.is_on or len(self._entries) > self._max_entries or self.size_bytes > self._max_bytes
        ):
            self.evict()

    def _can_give(self, held: Held, tokens: int) -> bool:
        """A KV cache can be cut at any length whose window it still has. A recurrent state cannot be cut."""
        return tokens >= (
            held.length if self._state.is_recurrent else self._state.shortest_prefix(held.sequence)
        )


def common_prefix(left: Sequence[Hashable], right: Sequence[Hashable]) -> int:
    start, end = 0, min(len(left), len(right))
    # Comparing slices is many times as fast as comparing their items one by one.
    while (stop := start + _COMPARED_AT_ONCE) <= end and left[start:stop] == right[start:stop]:
        start = stop
    return next((index for index in range(start, end) if left[index] != right[index]), end)
