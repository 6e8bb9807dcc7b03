"""The residual stream of a pre-norm transformer, and its norms."""

from collections.abc import Callable

from foveal.checkpoint.weight import Floats
from foveal.graph.builder import FUSED, Graph, Value


class Residual:
    """Holds back each addition, so that it can fuse with the norm that follows."""

    def __init__(self, g: Graph, x: Value, width: int, eps: float) -> None:
        self._g = g
        self._x = x
        self._pending: Value | None = None
        self.width = width
        self._eps = eps

    def add(self, delta: Value) -> None:
        self._x, self._pending = self.total(), delta

    def total(self) -> Value:
        if self._pending is not None:
            self._x, self._pending = self._g.op("Add", self._x, self._pending), None
        return self._x

    def rms_norm(self, name: str, times: Callable[[], Floats | float] = lambda: 1) -> Value:
        g = self._g
        weight = g.floats(g.tensors.take(f"{name}.weight", self.width).map(lambda gain: gain * times()))
        if self._pending is None or g.static:
            return g.op("RMSNormalization", self.total(), weight, epsilon=self._eps)
        inputs = (self._x, self._pending, weight)
        normed, mean, deviation, self._x = g.ops(
            "SkipSimplifiedLayerNormalization", *inputs, count=4, domain=FUSED, epsilon=self._eps
        )
        mean.name = deviation.name = ""  # not wanted
        self._pending = None
        return normed

    def layer_norm(self, name: str) -> Value:
        # On a CPU, SkipLayerNormalization takes six times as long as an Add and this.
        return layer_norm(self._g, self.total(), name, self.width, self._eps)


def layer_norm(g: Graph, x: Value, name: str, width: int, eps: float) -> Value:
    weights = [g.parameter(f"{name}.{kind}", width) for kind in ("weight", "bias")]
    return g.op("LayerNormalization", x, *weights, epsilon=eps)


def rms_norm(g: Graph, x: Value, name: str, width: int, eps: float) -> Value:
    return g.op("RMSNormalization", x, g.parameter(f"{name}.weight", width), epsilon=eps)
