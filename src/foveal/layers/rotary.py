"""Rotary positions. The angles are computed once a run, so no table grows with the context."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from foveal.architecture import Rope
from foveal.graph.builder import Graph, Shape, Value


@dataclass(frozen=True)
class Angles:
    """Cosines, then sines, each [batch, tokens, pairs]."""

    queries: tuple[Value, ...]
    keys: tuple[Value, ...]
    positions: Value | None = None  # [axes, batch, tokens], unless the host computes the angles


def angles(g: Graph, name: str, rows: Shape, rope: Rope) -> Angles:
    """Declare an input of positions, [axes, *rows], and compute the rotary angles from it."""
    if g.static:
        return _from_host(g, rows, rope)
    return angles_at(g, g.input(name, np.int64, [rope.axis_count, *rows]), rope)


def angles_at(g: Graph, positions: Value, rope: Rope) -> Angles:
    by_token = g.op("Transpose", g.cast(positions, np.float32), perm=[1, 2, 0])
    by_pair = g.op("Gather", by_token, g.constant(rope.axes, np.int64), axis=2)
    radians = g.op("Mul", by_pair, _frequencies(g, rope))
    plain = [g.op(kind, radians) for kind in ("Cos", "Sin")]

    def scaled(factor: Value) -> tuple[Value, ...]:
        return tuple(g.cast(g.op("Mul", each, factor), g.dtype) for each in plain)

    keys = scaled(magnitude := g.constant(rope.magnitude, np.float32))
    if not rope.scales_queries:
        return Angles(keys, keys, positions)
    return Angles(scaled(g.op("Mul", _query_scales(g, by_token, rope), magnitude)), keys, positions)


def _query_scales(g: Graph, positions: Value, rope: Rope) -> Value:
    one = g.constant(1, np.float32)

    def log_of_next(x: Value) -> Value:
        # In f32, ONNX Runtime's Log rounds a lone value differently from one among several.
        return g.cast(g.op("Log", g.cast(g.op("Add", x, one), np.float64)), np.float32)

    if rope.growth:
        periods = g.op("Floor", g.op("Div", positions, g.constant(rope.growth.period, np.float32)))
        return g.op("Add", g.op("Mul", log_of_next(periods), g.constant(rope.growth.rate, np.float32)), one)
    assert rope.logn is not None
    return g.op("Max", g.op("Div", log_of_next(positions), g.constant(math.log(rope.logn), np.float32)), one)


def _from_host(g: Graph, rows: Shape, rope: Rope) -> Angles:
    """An accelerator computes in f16, which cannot hold a far position's angle.

    The host gives a value for each channel, and the sines of a head's first half are negated.
    """
    g.settings["rope"] = rope

    def given(prefix: str) -> tuple[Value, ...]:
        return tuple(
            g.input(prefix + each, g.dtype, [*rows, 1, 2 * len(rope.axes)]) for each in ("cos", "sin")
        )

    keys = given("")
    return Angles(given("query_") if rope.scales_queries else keys, keys)


def _frequencies(g: Graph, rope: Rope) -> Value:
    if not rope.longer:
        return g.constant(rope.frequencies, np.float32)
    table = g.constant([rope.frequencies, *rope.longer.values()], np.float32)
    return g.op("Gather", table, g.input("rope_choices", np.int64, ["batch", 1]))  # [batch, 1, pairs]


def rotate(g: Graph, query: Value, key: Value, by: Angles, heads: int, kv_heads: int) -> tuple[Value, Value]:
    return rotated(g, query, by.queries, heads), rotated(g, key, by.keys, kv_heads)


def rotated(g: Graph, x: Value, by: tuple[Value, ...], heads: int, channels: int | None = None) -> Value:
    """`x` is [batch, tokens, heads * head size]. Channel i pairs with channel i + head size / 2.

    With `channels`, only that many of each head rotate, and channel i pairs with channel i + channels / 2.
    """
    if g.static:
        assert channels is None, "fixed shapes rotate whole heads"
        return _rotated_plainly(g, x, *by, heads=heads)
    part: dict[str, Any] = {"rotary_embedding_dim": channels} if channels else {}
    return g.op("RotaryEmbedding", x, *by, num_heads=heads, **part)


def _rotated_plainly(g: Graph, x: Value, cos: Value, sin: Value, *, heads: int) -> Value:
    """From plain operators, because OpenVINO gets RotaryEmbedding wrong once it has saved and loaded it."""
    x = g.reshape(x, 0, 0, heads, -1)
    first, second = g.ops("Split", x, count=2, axis=3, num_outputs=2)
    partners = g.op("Concat", second, first, axis=3)
    return g.reshape(g.op("Add", g.op("Mul", x, cos), g.op("Mul", partners, sin)), 0, 0, -1)
