"""Which pages of the KV cache each sequence has. This holds no tensors, so it is tested without a model."""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

PAGE = 64  # tokens
_DROPPED = -1  # in a table, for a page that lies before the window


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Window(NamedTuple):
    """A sliding window over a KV cache. Each step first drops the whole pages that it no longer sees."""

    size: int
    longest_step: int  # in tokens

    def start(self, length: int) -> int:
        """The first token that a sequence of that length must keep, for the sake of its next one."""
        return max(0, length + 1 - self.size) // PAGE * PAGE

    def shortest_length(self, start: int) -> int:
        """To which a sequence can be cut, if it has kept its tokens from `start` on."""
        return start and start + self.size - 1

    @property
    def most_tokens(self) -> int:
        """That a sequence ever holds."""
        return self.size + PAGE + self.longest_step


class PageCopy(NamedTuple):
    """The owner of the pages must copy the first `tokens` of `source` to `target`."""

    source: int
    target: int
    tokens: int


class Numbers:
    """Hands out the lowest number that is free, so that what they number stays close together."""

    def __init__(self) -> None:
        self.end = 0  # no number from here on has been used
        self._free: list[int] = []

    def __len__(self) -> int:
        return self.end - len(self._free)

    def take(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self.end += 1
        return self.end - 1

    def give_back(self, number: int) -> None:
        heapq.heappush(self._free, number)

    def free_runs(self) -> list[range]:
        """The numbers that were given back, as runs of neighbours."""
        runs: list[range] = []
        for number in sorted(self._free):
            start = runs.pop().start if runs and runs[-1].stop == number else number
            runs.append(range(start, number + 1))
        return runs


class PageTables:
    """Sequences share the pages of a common prefix, but only full ones. So a page has one writer at most."""

    def __init__(self, window: Window | None = None) -> None:
        self._window = window
        self.lengths: dict[int, int] = {}
        self.starts: dict[int, int] = {}  # of each sequence, the first token that it still has
        self.tables: dict[int, list[int]] = {}
        self.in_use = Numbers()
        self._users = Counter[int]()

    def start(self, sequence: int) -> None:
        self.lengths[sequence], self.starts[sequence], self.tables[sequence] = 0, 0, []

    def grow(self, sequence: int, tokens: int) -> list[int]:
        """Makes the sequence longer by `tokens`. Returns the pages that it gained."""
        self._drop_unseen(sequence)
        self.lengths[sequence] += tokens
        table = self.tables[sequence]
        new = [self._take() for _ in range(pages_for(self.lengths[sequence]) - len(table))]
        table += new
        return new

    def fork(self, source: int, target: int, tokens: int) -> PageCopy | None:
        """Starts `target` with the first `tokens` of `source`."""
        self.lengths[target], self.tables[target] = tokens, self.tables[source][: pages_for(tokens)]
        self.starts[target] = self.starts[source]
        self._users.update(self._held(target))
        self._drop_unseen(target)
        return self._own_last_page(target)

    def truncate(self, sequence: int, tokens: int) -> PageCopy | None:
        table, self.lengths[sequence] = self.tables[sequence], tokens
        while len(table) > pages_for(tokens):
            self._release(table.pop())
        return self._own_last_page(sequence)

    def free(self, sequence: int) -> None:
        for page in self._held(sequence):
            self._release(page)
        del self.lengths[sequence], self.starts[sequence], self.tables[sequence]

    def pages_with(self, growth: Mapping[int, int]) -> int:
        """How many pages would be in use if each sequence in `growth` gained that many tokens.

        With a window it is an upper bound, since a dropped page stays in use if another sequence has it too.
        """
        most = self._window.most_tokens if self._window else math.inf
        return len(self.in_use) + sum(
            pages_for(self.lengths.get(sequence, 0) + int(min(tokens, most)))
            - len(self.tables.get(sequence, ()))
            for sequence, tokens in growth.items()
        )

    def pages_only_of(self, sequences: Collection[int]) -> int:
        """How many pages these sequences have that no other sequence has."""
        users = Counter(page for sequence in sequences for page in self._held(sequence))
        return sum(count == self._users[page] for page, count in users.items())

    def _held(self, sequence: int) -> list[int]:
        return self.tables[sequence][self.starts[sequence] // PAGE :]

    def _drop_unseen(self, sequence: int) -> None:
        if self._window is None:
            return
        table, start = self.tables[sequence], self._window.start(self.lengths[sequence])
        assert start >= self.starts[sequence], "it was cut to a length whose window is gone"
        for place in range(self.starts[sequence] // PAGE, start // PAGE):
            self._release(table[place])
            table[place] = _DROPPED
        self.starts[sequence] = start

    def _own_last_page(self, sequence: int) -> PageCopy | None:
        table, kept = self.tables[sequence], self.lengths[sequence] % PAGE
        if not kept or self._users[table[-1]] == 1:
            return None
        shared, table[-1] = table[-1], self._take()
        self._release(shared)
        return PageCopy(shared, table[-1], kept)

    def _take(self) -> int:
        self._users[page := self.in_use.take()] = 1
        return page

    def _release(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            self.in_use.give_back(page)
