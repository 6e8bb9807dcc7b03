"""Rotary positions. The angles are computed once a run, so no table grows with the context."""

from dataclasses import dataclass

import numpy as np

from foveal.architecture import Rope
from foveal.graph.builder import Graph, Value


@dataclass(frozen=True)
class Angles:
    cos: Value  # [batch, tokens, pairs]
    sin: Value


def angles(g: Graph, positions: Value, rope: Rope) -> Angles:
    """positions: [axes, batch, tokens]"""
    by_token = g.op("Transpose", g.cast(positions, np.float32), perm=[1, 2, 0])
    by_pair = g.op("Gather", by_token, g.constant(rope.axes, np.int64), axis=2)
    turns = g.op("Mul", by_pair, g.constant(rope.frequencies, np.float32))
    magnitude = g.constant(rope.magnitude, np.float32)
    return Angles(*(g.cast(g.op("Mul", g.op(kind, turns), magnitude), g.dtype) for kind in ("Cos", "Sin")))


def rotate(g: Graph, x: Value, by: Angles, heads: int) -> Value:
    """x: [batch, tokens, heads * head size]. Channel i pairs with channel i + head size / 2."""
    return g.op("RotaryEmbedding", x, by.cos, by.sin, num_heads=heads)
