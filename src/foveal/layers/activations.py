"""Activation functions, by the names that transformers' configs use."""

from foveal.architecture import Activation
from foveal.graph.builder import FUSED, Graph, Value


def activate(g: Graph, x: Value, kind: Activation) -> Value:
    match kind:
        case "silu":
            return g.op("QuickGelu", x, domain=FUSED, alpha=1.0)  # x * sigmoid(alpha * x)
        case "quick_gelu":
            return g.op("QuickGelu", x, domain=FUSED, alpha=1.702)
        case "gelu":
            return g.op("Gelu", x, domain=FUSED)
        case "gelu_new" | "gelu_pytorch_tanh":
            return g.op("Gelu", x, approximate="tanh") if g.static else g.op("FastGelu", x, domain=FUSED)
        case "relu":
            return g.op("Relu", x)


def gate(g: Graph, both: Value, width: int, kind: Activation) -> Value:
    """The first half of `both`, activated, times the second."""
    first, second = g.split(both, width, width)
    return g.op("Mul", activate(g, first, kind), second)
