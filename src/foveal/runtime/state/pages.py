"""Which pages of the KV cache each sequence has. This holds no tensors, so it is tested without a model."""

import heapq
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

PAGE = 64  # tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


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

    def __init__(self) -> None:
        self.lengths: dict[int, int] = {}
        self.tables: dict[int, list[int]] = {}
        self.in_use = Numbers()
        self._users = Counter[int]()

    def start(self, sequence: int) -> None:
        self.lengths[sequence], self.tables[sequence] = 0, []

    def grow(self, sequence: int, tokens: int) -> list[int]:
        """Makes the sequence longer by `tokens`. Returns the pages that it gained."""
        self.lengths[sequence] += tokens
        table = self.tables[sequence]
        new = [self._take() for _ in range(pages_for(self.lengths[sequence]) - len(table))]
        table += new
        return new

    def fork(self, source: int, target: int, tokens: int) -> PageCopy | None:
        """Starts `target` with the first `tokens` of `source`."""
        self.lengths[target], self.tables[target] = tokens, self.tables[source][: pages_for(tokens)]
        self._users.update(self.tables[target])
        return self._own_last_page(target)

    def truncate(self, sequence: int, tokens: int) -> PageCopy | None:
        table, self.lengths[sequence] = self.tables[sequence], tokens
        while len(table) > pages_for(tokens):
            self._release(table.pop())
        return self._own_last_page(sequence)

    def free(self, sequence: int) -> None:
        self.truncate(sequence, 0)
        del self.lengths[sequence], self.tables[sequence]

    def pages_with(self, growth: Mapping[int, int]) -> int:
        """How many pages would be in use if each sequence in `growth` gained that many tokens."""
        return len(self.in_use) + sum(
            pages_for(self.lengths.get(sequence, 0) + tokens) - len(self.tables.get(sequence, ()))
            for sequence, tokens in growth.items()
        )

    def pages_only_of(self, sequences: Collection[int]) -> int:
        """How many pages these sequences have that no other sequence has."""
        users = Counter(page for sequence in sequences for page in self.tables[sequence])
        return sum(count == self._users[page] for page, count in users.items())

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
