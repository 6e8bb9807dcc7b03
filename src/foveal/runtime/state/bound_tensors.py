"""The tensors in which a graph of stock operators keeps its state."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from foveal.manifest import DecoderShape, cache_names, state_names
from foveal.runtime.devices.backend import Array
from foveal.runtime.state.pages import PAGE, pages_for


class Extent(NamedTuple):
    """A number of tokens for the caches of the whole context, and one for those of a window."""

    whole: int
    windowed: int


@dataclass(frozen=True)
class BoundTensor:
    """One tensor that the graph reads and writes in place."""

    past: str
    presents: tuple[str, ...]  # each layer that shares a cache gives it as an output too
    shape: tuple[int, ...]  # of a recurrent tensor; for keys or values, the heads and their size
    dtype: np.dtype[Any]
    per_token: bool
    windowed: bool = False

    def shape_for(self, extent: Extent) -> tuple[int, ...]:
        return (self.shape[0], self.tokens_in(extent), self.shape[1]) if self.per_token else self.shape

    def part(self, array: Array, extent: Extent) -> Array:
        """The part of one sequence's array that holds its tokens."""
        return array[:, : in_whole_pages(self.tokens_in(extent))] if self.per_token else array

    def tokens_in(self, extent: Extent) -> int:
        return extent.windowed if self.windowed else extent.whole

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def cache_tensors(shape: DecoderShape, layers: range, dtype: np.dtype[Any]) -> Iterator[BoundTensor]:
    windowed = shape.windowed_layers(layers)
    for layer in sorted([*shape.cached_layers(layers), *windowed]):
        sizes = shape.window_cache if shape.window_cache and layer in windowed else shape
        users = [layer, *(each for each, source in shape.shared_layers.items() if source == layer)]
        for part, (past, _) in enumerate(cache_names(layer)):
            presents = tuple(cache_names(each)[part][1] for each in users)
            heads = (sizes.kv_heads, sizes.head_size)
            yield BoundTensor(past, presents, heads, dtype, per_token=True, windowed=layer in windowed)


def recurrent_tensors(shape: DecoderShape, layers: range, dtype: np.dtype[Any]) -> Iterator[BoundTensor]:
    for layer, state in shape.recurrent_layers(layers).items():
        for each in state.tensors:
            past, present = state_names(layer, each.name)
            kind = np.dtype(np.float32) if each.always_f32 else dtype
            yield BoundTensor(past, (present,), each.shape, kind, per_token=False)


def in_whole_pages(tokens: int) -> int:
    """The kernels of older folders store each page of keys transposed, so a copy takes whole pages."""
    return pages_for(tokens) * PAGE
