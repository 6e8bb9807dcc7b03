"""Arithmetic on a graph's int64 values, written with Python's operators."""

from dataclasses import dataclass

import numpy as np

from foveal.graph.builder import Graph, Value


@dataclass(frozen=True)
class Integers:
    """An int64 tensor in a graph. Divide only values that are not negative, as ONNX rounds towards zero."""

    g: Graph
    value: Value

    def op(self, kind: str, *others: "Integers | int") -> "Integers":
        values = [
            each.value if isinstance(each, Integers) else self.g.constant(each, np.int64) for each in others
        ]
        return Integers(self.g, self.g.op(kind, self.value, *values))

    def __add__(self, other: "Integers | int") -> "Integers":
        return self.op("Add", other)

    __radd__ = __add__

    def __sub__(self, other: "Integers | int") -> "Integers":
        return self.op("Sub", other)

    def __rfloordiv__(self, other: int) -> "Integers":
        return Integers(self.g, self.g.constant(other, np.int64)) // self

    def __mul__(self, other: "Integers | int") -> "Integers":
        return self.op("Mul", other)

    def __floordiv__(self, other: "Integers | int") -> "Integers":
        return self.op("Div", other)

    def __mod__(self, other: "Integers | int") -> "Integers":
        return self.op("Mod", other)

    def __getitem__(self, index: int) -> "Integers":
        return self.op("Gather", index)

    def range(self) -> "Integers":
        """The integers from 0 up to this scalar, excluding it."""
        zero, one = (self.g.constant(each, np.int64) for each in (0, 1))
        return Integers(self.g, self.g.op("Range", zero, self.value, one))

    def reshape(self, *shape: int) -> Value:
        return self.g.reshape(self.value, *shape)


Count = Integers | int  # a plain number where the graph's shapes are fixed


def sizes(g: Graph, x: Value) -> Integers:
    return Integers(g, g.op("Shape", x))


def length(g: Graph, x: Value, axis: str) -> Count:
    """The length of the first axis of the input `x`. `axis` is that axis's name."""
    return g.size(axis) if g.static else sizes(g, x)[0]


def vector(g: Graph, count: Count) -> Value:
    """`count` as a tensor of shape [1]."""
    return g.constant([count], np.int64) if isinstance(count, int) else count.reshape(1)
