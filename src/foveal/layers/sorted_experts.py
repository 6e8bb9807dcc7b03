"""A mixture of experts from plain products, for the gates that ONNX Runtime's fused operators lack."""

import numpy as np

from foveal.architecture import Activation
from foveal.checkpoint.weight import Weight
from foveal.graph.builder import Graph, Value
from foveal.layers.activations import gate
from foveal.layers.linear import Role, product


def sorted_experts(
    g: Graph,
    x: Value,
    scores: Value,
    gate_up: Weight,
    down: Weight,
    chosen: int,
    activation: Activation,
    factors: Weight | None,
) -> Value:
    """Each token is repeated for the experts that it chose, and the copies are sorted by expert.

    So each expert gets one run of rows, and reads no weights if that is empty. `scores` is
    [tokens, experts], and the weights are [experts, outputs, inputs].
    """
    count, width, inner = down.shape
    best, experts = g.ops("TopK", scores, g.constant([chosen], np.int64), count=2)
    shares = g.op("Softmax", best)
    if factors:
        shares = g.op("Mul", shares, g.op("Gather", g.floats(factors), experts))
    experts = g.reshape(experts, -1)
    order = _ascending_order(g, experts)
    ones = g.op("Expand", g.constant(1, np.int64), g.op("Shape", experts))
    lengths = g.op("ScatterElements", g.constant([0] * count, np.int64), experts, ones, reduction="add")
    rows = g.op(
        "Gather", g.reshape(x, 1, -1, width), g.op("Div", order, g.constant(chosen, np.int64)), axis=1
    )

    results = []
    for index, own in enumerate(g.ops("Split", rows, lengths, count=count, axis=1)):
        both = product(g, own, gate_up.matrix(index), None, Role.DECODER)
        results.append(product(g, gate(g, both, inner, activation), down.matrix(index), None, Role.DECODER))

    by_token = g.op("Gather", g.op("Concat", *results, axis=1), _ascending_order(g, order), axis=1)
    mixed = g.op("MatMul", g.reshape(shares, -1, 1, chosen), g.reshape(by_token, -1, chosen, width))
    return g.op("Reshape", mixed, g.op("Shape", x), allowzero=1)


def _ascending_order(g: Graph, values: Value) -> Value:
    return g.ops("TopK", values, g.op("Shape", values), count=2, largest=0)[1]
