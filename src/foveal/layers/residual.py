"""The residual stream of a pre-norm transformer."""

from foveal.graph.builder import FUSED, Graph, Value


class Residual:
    """Holds back each addition, so that it can fuse with the norm that follows."""

    def __init__(self, g: Graph, x: Value, width: int, eps: float) -> None:
        self._g = g
        self._x = x
        self._pending: Value | None = None
        self._width = width
        self._eps = eps

    def add(self, delta: Value) -> None:
        self._x, self._pending = self.total(), delta

    def total(self) -> Value:
        if self._pending is not None:
            self._x, self._pending = self._g.op("Add", self._x, self._pending), None
        return self._x

    def rms_norm(self, name: str) -> Value:
        return self._norm("RMSNormalization", "SkipSimplifiedLayerNormalization", [f"{name}.weight"])

    def layer_norm(self, name: str) -> Value:
        return self._norm("LayerNormalization", "SkipLayerNormalization", [f"{name}.weight", f"{name}.bias"])

    def _norm(self, plain: str, fused: str, names: list[str]) -> Value:
        g = self._g
        weights = [g.parameter(name, self._width) for name in names]
        if self._pending is None:
            return g.op(plain, self._x, *weights, epsilon=self._eps)
        normed, mean, deviation, self._x = g.ops(
            fused, self._x, self._pending, *weights, count=4, domain=FUSED, epsilon=self._eps
        )
        mean.name = deviation.name = ""  # not wanted
        self._pending = None
        return normed
