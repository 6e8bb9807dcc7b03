"""The KV cache of graphs with fixed shapes: one pool of blocks, which are pages by another name."""

from collections.abc import Collection, Sequence

import numpy as np

from foveal.manifest import DecoderShape, cache_names
from foveal.runtime.devices.backend import Array, Backend
from foveal.runtime.state.memory import Growth, Memory
from foveal.runtime.state.pages import PAGE, PageCopy, PageTables


class BlockMemory(Memory):
    """All that lies past a sequence's end is zero, so nothing under the mask can overflow or be NaN."""

    def __init__(self, backend: Backend, shape: DecoderShape, layers: range, blocks: int, dtype: str) -> None:
        self.backend = backend
        names = [name for layer in layers for name, _ in cache_names(layer)]
        pool = backend.zeros((len(names) * shape.kv_heads, blocks, PAGE, shape.head_size), np.dtype(dtype))
        self.inputs = dict(zip(names, pool.reshape(len(names), -1, PAGE, shape.head_size), strict=True))
        self._pages = pool[:, 1:]  # block 0 stays empty, and pads the tables
        self._tables = PageTables()
        self.lengths = self._tables.lengths
        self.token_bytes = pool.nbytes // (blocks * PAGE)
        self.capacity_bytes = self._pages.nbytes

    def start(self, sequence: int) -> None:
        self._tables.start(sequence)

    def fork(self, source: int, target: int, tokens: int) -> None:
        self._copy(self._tables.fork(source, target, tokens))

    def truncate(self, sequence: int, tokens: int) -> None:
        self._copy(self._tables.truncate(sequence, tokens))
        if tokens % PAGE:
            self._pages[:, self._tables.tables[sequence][-1], tokens % PAGE :] = 0

    def free(self, sequence: int) -> None:
        self._tables.free(sequence)

    def bytes_with(self, growth: Growth) -> int:
        return self._tables.pages_with(growth) * PAGE * self.token_bytes

    def bytes_to_fork(self, tokens: int) -> int:
        return PAGE * self.token_bytes if tokens % PAGE else 0

    def bytes_only_of(self, sequences: Collection[int]) -> int:
        return self._tables.pages_only_of(sequences) * PAGE * self.token_bytes

    def table(self, sequences: Sequence[int], rows: int, context: int) -> Array:
        table = np.zeros((rows, context // PAGE), np.int32)
        for row, sequence in enumerate(sequences):
            pages = self._tables.tables[sequence]
            table[row, : len(pages)] = np.add(pages, 1)
        return table

    def append(self, sequence: int, entries: Array) -> None:
        """`entries` is [layers * 2 * kv heads, tokens, head size]."""
        places = self.lengths[sequence] + np.arange(entries.shape[1])
        self._pages[:, self._tables.grow(sequence, len(places))] = 0
        with np.errstate(over="ignore"):  # an overflow shows in the logits
            self._pages[:, np.array(self._tables.tables[sequence])[places // PAGE], places % PAGE] = entries

    def _copy(self, copy: PageCopy | None) -> None:
        if copy:
            self._pages[:, copy.target, : copy.tokens] = self._pages[:, copy.source, : copy.tokens]
            self._pages[:, copy.target, copy.tokens :] = 0
