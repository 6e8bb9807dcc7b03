"""The residual stream of a pre-norm transformer, and its norms."""

from collections.abc import Callable

import numpy as np

from foveal.checkpoint.weight import Floats, Weight
from foveal.graph.builder import FUSED, Graph, Value


class Residual:
    """Delays each addition, so that it can be fused with the norm that follows."""

    def __init__(self, g: Graph, x: Value, width: int, eps: float, gain_offset: float = 0.0) -> None:
        self._g = g
        self._x = x
        self._pending: Value | None = None
        self.width = width
        self._eps = eps
        self._gain_offset = gain_offset

    def add(self, delta: Value) -> None:
        self._x, self._pending = self.total(), delta

    def total(self) -> Value:
        if self._pending is not None:
            self._x, self._pending = self._g.op("Add", self._x, self._pending), None
        return self._x

    def change(self, how: Callable[[Value], Value]) -> None:
        self._x = how(self.total())

    def gain(self, norm: str) -> Weight:
        return _gain(self._g, norm, self.width, self._gain_offset)

    def rms_norm(self, name: str, times: Callable[[], Floats | float] = lambda: 1) -> Value:
        """The normed stream. The gain is multiplied by `times()`, which is called only when it is written."""
        g = self._g
        weight = g.floats(self.gain(name).map(lambda gain: gain * times()))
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


def rms_norm(
    g: Graph,
    x: Value,
    name: str | Weight | None,
    width: int,
    eps: float,
    gain_offset: float = 0.0,
    times: float = 1.0,
) -> Value:
    """A norm with no `name` has a gain of 1. The gain is multiplied by `times`.

    A weight in place of the name is the gain itself.
    """
    if name is None:
        return g.op("RMSNormalization", x, g.constant(np.full(width, times), g.dtype), epsilon=eps)
    stored = name if isinstance(name, Weight) else _gain(g, name, width, gain_offset)
    gain = stored.map(lambda gain: gain * np.float32(times))
    return g.op("RMSNormalization", x, g.floats(gain), epsilon=eps)


def head_norm(
    g: Graph, x: Value, name: str | Weight | None, heads: int, size: int, eps: float, gain_offset: float = 0.0
) -> Value:
    """An RMS norm over each head of `x` [batch, tokens, heads * size]. The heads share one gain."""
    # QNN gets this norm wrong for narrow heads on an axis of their own.
    by_head = g.reshape(x, 1, -1, size) if g.static else g.reshape(x, 0, 0, heads, size)
    x = rms_norm(g, by_head, name, size, eps, gain_offset)
    return g.reshape(x, *((g.settings.get("batch", 1), -1) if g.static else (0, 0)), heads * size)


def _gain(g: Graph, norm: str, width: int, offset: float) -> Weight:
    """The offset is added in f32, since a narrower sum would lose most of a small weight."""
    stored = g.tensors.take(f"{norm}.weight", width)
    return stored.map(lambda gain: gain + offset) if offset else stored
