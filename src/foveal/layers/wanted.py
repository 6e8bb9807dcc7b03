"""Marks the point in a decoder after which only the tokens whose logits are wanted need to be computed."""

from foveal.graph.builder import Graph, Value
from foveal.graph.packing import ONLY_WANTED


def only_wanted(g: Graph, x: Value) -> Value:
    """`x` is [batch, tokens, ...]. The graph for the kernels keeps only the wanted tokens from here on.

    Every value that has a row for each token must pass this before a later layer uses it.
    """
    marked = g.op("Identity", x)
    node = marked.producer()
    assert node is not None
    node.metadata_props[ONLY_WANTED] = "true"
    return marked
