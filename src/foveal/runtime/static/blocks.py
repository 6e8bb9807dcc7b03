"""KV memory in fixed blocks, which a table gives to each sequence."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from foveal.buckets import BLOCK
from foveal.manifest import DecoderShape, cache_names
from foveal.runtime.devices.backend import Array, Backend

_EMPTY = 0  # the block that pads tables


class BlockMemory:
    """Sequences share their common blocks, but only whole ones, so a block that is written has one user.

    All that lies past a sequence's end is zero. So nothing under the mask can overflow, or be NaN.
    """

    def __init__(
        self, backend: Backend, shape: DecoderShape, layers: range, slots: int, blocks: int, dtype: str
    ) -> None:
        self.lengths = [0] * slots
        names = [name for layer in layers for name, _ in cache_names(layer)]
        self._pool = backend.zeros(
            (len(names) * shape.kv_heads, blocks, BLOCK, shape.head_size), np.dtype(dtype)
        )
        self.token_bytes = self._pool.nbytes // (blocks * BLOCK)
        self.inputs = dict(
            zip(names, self._pool.reshape(len(names), -1, BLOCK, shape.head_size), strict=True)
        )
        self._tables: list[list[int]] = [[] for _ in range(slots)]
        self._users = Counter[int]()
        self._unused = list(range(blocks - 1, _EMPTY, -1))  # the last freed is the first taken

    def table(self, slots: Sequence[int], rows: int, context: int) -> Array:
        table = np.full((rows, context // BLOCK), _EMPTY, np.int32)
        for row, slot in enumerate(slots):
            table[row, : len(self._tables[slot])] = self._tables[slot]
        return table

    def append(self, slot: int, entries: Array) -> None:
        """entries: [layers * 2 * kv heads, tokens, head size]"""
        table, start = self._tables[slot], self.lengths[slot]
        places = np.arange(start, start + entries.shape[1])
        while len(table) * BLOCK <= places[-1]:
            table.append(self._take())
        with np.errstate(over="ignore"):  # the logits show it
            self._pool[:, np.array(table)[places // BLOCK], places % BLOCK] = entries
        self.lengths[slot] += len(places)

    def share(self, source: int, target: int, tokens: int) -> None:
        """Start `target` with the first `tokens` of `source`."""
        self.free(target)
        self._tables[target], self.lengths[target] = list(self._tables[source]), self.lengths[source]
        self._users.update(self._tables[source])
        self.truncate(target, tokens)

    def truncate(self, slot: int, tokens: int) -> None:
        if tokens == self.lengths[slot] and self._owns_end(slot):
            return
        table, kept = self._tables[slot], tokens % BLOCK
        ending = self._pool[:, table[tokens // BLOCK], :kept].copy() if kept else None
        while len(table) > tokens // BLOCK:
            self._release(table.pop())
        self.lengths[slot] = tokens - kept
        if ending is not None:
            self.append(slot, ending)

    def free(self, slot: int) -> None:
        self.truncate(slot, 0)

    def _owns_end(self, slot: int) -> bool:
        return self.lengths[slot] % BLOCK == 0 or self._users[self._tables[slot][-1]] == 1

    def _take(self) -> int:
        block = self._unused.pop()
        self._users[block] = 1
        self._pool[:, block] = 0
        return block

    def _release(self, block: int) -> None:
        self._users[block] -= 1
        if not self._users[block]:
            self._unused.append(block)
