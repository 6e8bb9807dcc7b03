"""The Hadamard rotation that comes before a quantised product."""

import math

import numpy as np

from foveal.checkpoint.weight import Weight
from foveal.graph import quantize
from foveal.graph.builder import Graph, Value

_SMALLEST_ROTATION = 16


def hadamard_rotate(g: Graph, x: Value, weight: Weight, largest: int) -> tuple[Value, Weight]:
    """Rotate the input and the weights alike, which leaves their product as it was.

    A few channels are far larger than the rest, and would take up the whole range of any scale that
    they share. The rotation spreads them over their neighbours.
    """
    step = largest if g.static else _SMALLEST_ROTATION  # accelerators take only whole blocks
    if extra := -weight.shape[-1] % step:  # such as Qwen2.5-VL's 3,420
        x = g.op("Pad", x, g.constant([0, 0, 0, 0, 0, extra], np.int64))
        padded = (weight.shape[0], weight.shape[1] + extra)
        weight = weight.map(lambda rows: np.pad(rows, ((0, 0), (0, extra))), padded)
    inputs = weight.shape[-1]
    size = math.gcd(inputs, largest)
    rotation = quantize.hadamard(size)

    def swapped(groups: Value) -> Value:  # QNN cannot compile the product directly between two reshapes
        return g.op("Transpose", groups, perm=[0, 2, 1, 3]) if g.static else groups

    x = swapped(
        g.op("MatMul", swapped(g.reshape(x, 0, 0, inputs // size, size)), g.constant(rotation, g.dtype))
    )
    rotated = weight.map(lambda rows: (rows.reshape(-1, size) @ rotation).reshape(rows.shape))
    return g.reshape(x, 0, 0, inputs), rotated
