"""KV memory: a slot for each sequence, written in place by the decoder graph."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from foveal.errors import RequestError
from foveal.manifest import DecoderShape, cache_names
from foveal.runtime.devices.backend import Array, Backend, on_host
from foveal.runtime.static.blocks import BlockMemory

_GROWTH = 1024  # capacity is a multiple of this
_PAGE = 64  # Foveal's kernels store each run of this many keys transposed, so a copy takes whole ones


class SlotMemory:
    """Each layer has keys and values of shape [slots, kv heads, capacity, head size].

    Neighbouring slots are one batch, with no copy. The capacity grows with the longest sequence.
    """

    def __init__(
        self, backend: Backend, shape: DecoderShape, layers: range, slots: int, dtype: np.dtype[Any]
    ) -> None:
        self.lengths = [0] * slots
        self.capacity = 0
        self.token_bytes = shape.token_values // shape.layers * len(layers) * dtype.itemsize
        self._dtype = dtype
        self._backend = backend
        self._shape = shape
        self._names = [names for layer in layers for names in cache_names(layer)]
        self._arrays: list[Any] = []
        backend.free_with(self)

    def allocate(self, tokens: int) -> None:
        """Let every slot hold `tokens`. If the capacity changes, earlier bindings are void."""
        if tokens <= self.capacity:
            return
        wanted = max(tokens, min(2 * self.capacity, self._shape.context + 1))
        capacity = math.ceil(wanted / _GROWTH) * _GROWTH
        shape = (len(self.lengths), self._shape.kv_heads, capacity, self._shape.head_size)
        try:
            grown = [self._backend.zeros(shape, self._dtype) for _ in self._names]
        except (MemoryError, OSError) as error:
            raise RequestError(
                f"There is no memory for {shape[0]} sequences of {capacity:,} tokens "
                f"({shape[0] * capacity * self.token_bytes >> 20:,} MB). Send less, or lower max_batch."
            ) from error
        for new in grown[: len(self._arrays)]:
            old = self._arrays.pop(0)
            for slot, length in enumerate(self.lengths):
                new[slot, :, _pages(length)] = old[slot, :, _pages(length)]
            self._backend.wait()
        self._arrays, self.capacity = grown, capacity
        self._backend.wait()

    def share(self, source: int, target: int, tokens: int) -> None:
        """Start `target` with the first `tokens` of `source`."""
        self.free(target)
        with self._backend.active():
            for array in self._arrays:
                array[target, :, _pages(tokens)] = array[source, :, _pages(tokens)]
            self._backend.wait()
        self.lengths[target] = tokens

    def truncate(self, slot: int, tokens: int) -> None:
        self.lengths[slot] = tokens

    def free(self, slot: int) -> None:
        self.lengths[slot] = 0
        for array in self._arrays:
            self._backend.discard(array, slot)

    def next_keys(self, slots: Sequence[int]) -> Array:
        """The first layer's key just past each slot's length, where a step writes it: [len(slots), values].

        This is for the layout of the stock operators.
        """
        return np.stack([on_host(self._arrays[0][slot, :, self.lengths[slot]]).ravel() for slot in slots])

    def bind(self, binding: Any, slots: range) -> None:
        """Give the same memory to the graph as both its past and its present."""
        for (past, present), array in zip(self._names, self._arrays, strict=True):
            place = self._backend.where(array[slots.start : slots.stop])
            binding.bind_input(past, *place)
            binding.bind_output(present, *place)


def _pages(tokens: int) -> slice:
    return slice(math.ceil(tokens / _PAGE) * _PAGE)


class StagedMemory:
    """The memories of a decoder's stages, as one. Only sequences that have dropped no tokens are shared."""

    def __init__(self, parts: Sequence[SlotMemory | BlockMemory]) -> None:
        self.lengths = parts[0].lengths
        self.token_bytes = sum(part.token_bytes for part in parts)
        self._parts = parts

    def share(self, source: int, target: int, tokens: int) -> None:
        for part in self._parts:
            part.share(source, target, tokens)

    def truncate(self, slot: int, tokens: int) -> None:
        for part in self._parts:
            part.truncate(slot, tokens)

    def retract(self, slot: int, tokens: int) -> None:
        """Forget the last `tokens`, which every stage holds."""
        for part in self._parts:
            part.truncate(slot, part.lengths[slot] - tokens)

    def free(self, slot: int) -> None:
        for part in self._parts:
            part.free(slot)
