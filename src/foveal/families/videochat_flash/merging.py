"""Token merging (ToMe). In each round, tokens at even places merge into the most similar odd ones."""

from typing import NamedTuple

import numpy as np

from foveal.families.videochat_flash.inputs import CLIP, TOKENS_A_SIDE
from foveal.graph.builder import Graph, Value
from foveal.graph.integers import Count, vector
from foveal.layers.tower import add_rows

_TOKENS = TOKENS_A_SIDE**2
_END = np.iinfo(np.int64).max


class _Tokens(NamedTuple):
    means: Value  # [tokens, width]
    sizes: Value  # [tokens, 1], the number of patches that each is the mean of


def merge(g: Graph, x: Value, frames: Count, patches: int, heads: int) -> Value:
    """[frames * patches, width] to [64, width], in float32.

    Two halvings leave a clip with as many tokens as a view has, so for a view they change nothing.
    The count is then halved for as long as at least 64 remain, and a last round removes the rest.
    """
    count = frames * patches
    ones = g.constant(np.ones((CLIP * patches, 1)), np.float32)
    tokens = _Tokens(g.cast(x, np.float32), g.op("Slice", ones, vector(g, 0), vector(g, count)))
    halvings = (patches // _TOKENS).bit_length() - 1
    for active in [frames // CLIP] * 2 + [1] * halvings:
        count = count // (active + 1)
        tokens = _halve(g, tokens, active, count, heads)
    if (left := patches >> halvings) > _TOKENS:
        tokens = _merge_closest(g, tokens, left, heads)
    return g.cast(tokens.means, g.dtype)


def _halve(g: Graph, tokens: _Tokens, active: Count, left: Count, heads: int) -> _Tokens:
    """Merge every even token, so that `left` remain. If `active` is 0, every token stays as it is."""
    best = g.op("ArgMax", _similarities(g, tokens.means, active, heads), axis=1)  # [even tokens, 1]

    def joined(values: Value) -> Value:
        moved = g.op("Mul", _every(g, values, 0, 2), g.cast(vector(g, active), np.float32))
        return add_rows(g, _every(g, values, active, active + 1), moved, best, left)

    total, sizes = joined(g.op("Mul", *tokens)), joined(tokens.sizes)
    return _Tokens(g.op("Div", total, sizes), sizes)


def _merge_closest(g: Graph, tokens: _Tokens, count: int, heads: int) -> _Tokens:
    """Merge only the even tokens with the closest matches, so that 64 of `count` remain.

    The other even tokens come first in the result, ordered by how close their matches are.
    """
    half, merging = count // 2, count - _TOKENS
    similarities = _similarities(g, tokens.means, 1, heads)
    closeness = g.op("ReduceMax", similarities, vector(g, 1), keepdims=0)
    _, order = g.ops("TopK", closeness, vector(g, half), count=2)
    moving, staying = g.slice(order, 0, merging, axis=0), g.slice(order, merging, half, axis=0)
    best = g.op("ArgMax", g.op("Gather", similarities, moving), axis=1)  # [merging, 1]

    def joined(values: Value) -> Value:
        even = _every(g, values, 0, 2)
        odd = add_rows(g, _every(g, values, 1, 2), g.op("Gather", even, moving), best, half)
        return g.op("Concat", g.op("Gather", even, staying), odd, axis=0)

    total, sizes = joined(g.op("Mul", *tokens)), joined(tokens.sizes)
    return _Tokens(g.op("Div", total, sizes), sizes)


def _similarities(g: Graph, x: Value, active: Count, heads: int) -> Value:
    """The cosines between the tokens' means over their heads: [even tokens, odd tokens].

    If `active` is 0, every token has a column.
    """
    metric = g.op("ReduceMean", g.reshape(x, 0, heads, -1), vector(g, 1), keepdims=0)
    metric = g.op("Div", metric, g.op("ReduceL2", metric, vector(g, 1)))
    return g.op("MatMul", _every(g, metric, 0, 2), g.op("Transpose", _every(g, metric, active, active + 1)))


def _every(g: Graph, x: Value, start: Count, step: Count) -> Value:
    """x[start::step]"""
    return g.op("Slice", x, *(vector(g, each) for each in (start, _END, 0, step)))
