"""Clamps, a gate from another product and output norms, inside RowProduct, against NumPy in float64."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.checkpoint.weight import Weight
from foveal.graph.builder import Graph
from foveal.graph.data import writing_all
from foveal.layers.activations import activate
from foveal.layers.linear import Role, product
from foveal.layers.residual import head_norm, rms_norm
from foveal.manifest import tuned
from foveal.runtime import kernels
from foveal.runtime.devices.sessions import open_on_host
from tests.support.kernel_builds import every_build, library

pytestmark = pytest.mark.skipif(not kernels.runnable(), reason="this CPU runs no build of the kernels")
EPS = 0.1


class Twice:
    """Builds a graph and computes its values at once. A value is a pair of the graph's and NumPy's."""

    def __init__(self, path, rows, width, seed=0):
        self.g, self._random = Graph(path, None, "int8", "cpu"), np.random.default_rng(seed)
        self.given = self._random.standard_normal((1, rows, width), np.float32)
        self.x = self.g.input("x", np.float32, self.given.shape), self.given.astype(float)

    def weight(self, values):
        values = np.asarray(values, np.float32)
        return Weight(f"w{len(self.g.pending)}.{values.shape}", values.shape, lambda: iter([values]))

    def product(self, x, outputs, bias=0):
        inputs = x[1].shape[-1]
        values = self._random.standard_normal((outputs, inputs)) / inputs**0.5
        offset = self.weight(np.full(outputs, bias)) if bias else None
        return product(self.g, x[0], self.weight(values), offset, Role.TOWER_UNEVEN), x[1] @ values.T + bias

    def clamp(self, x, low, high):
        bounds = [self.g.floats(self.weight(each)) for each in (low, high)]
        return self.g.op("Clip", x[0], *bounds), x[1].clip(low, high)

    def gate(self, first, second):
        activated = first[1] / (1 + np.exp(-first[1]))
        return self.g.op("Mul", activate(self.g, first[0], "silu"), second[0]), activated * second[1]

    def norm(self, x, heads=1):
        size = x[1].shape[-1] // heads
        gain, groups = self._random.uniform(0.5, 1.5, size), x[1].reshape(-1, size)
        normed = groups / np.sqrt(np.square(groups).mean(axis=1, keepdims=True) + EPS) * gain
        sizes, norm = ((size,), rms_norm) if heads == 1 else ((heads, size), head_norm)
        return norm(self.g, x[0], self.weight(gain), *sizes, EPS), normed.reshape(x[1].shape)

    def add(self, first, second):
        return self.g.op("Add", first[0], second[0]), first[1] + second[1]

    def run(self, y, build):
        """The kernels' result, and the stock operators that the fused graph has left."""
        self.g.output("y", y[0], np.float32, y[1].shape)
        with writing_all(self.g.pending, int):
            self.g.save()
        nodes = ir.load(path := tuned(self.g.path), format="protobuf").graph
        (result,) = open_on_host(path, 1, library=library(build)).run(["y"], {"x": self.given})
        return result, Counter(node.op_type for node in nodes if node.domain != "foveal")


def assert_near(ours, exact):
    """Weights and inputs have 8 bits, which costs about 1% in each product."""
    assert np.linalg.norm(ours - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("build", every_build())
@settings(max_examples=25)
@given(
    rows=st.sampled_from([5, 101]),
    heads=st.integers(1, 3),
    size=st.integers(12, 40),
    inner=st.integers(20, 90),
    bounds=st.sampled_from([(-0.6, 1.0), (0.2, 1.5), (-np.inf, 0.5), (-np.inf, np.inf)]),
    seed=st.integers(0, 100),
)
def test_a_clamped_mlp_is_three_products(build, rows, heads, size, inner, bounds, seed):
    """Bounds that exclude zero would show if the zeros that pad a row were clamped."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        both = Twice(Path(scratch) / "g.onnx", rows, heads * size, seed)
        normed = both.norm(both.x)
        first = both.clamp(both.product(both.clamp(normed, *bounds), inner), -1.0, 0.8)
        second = both.clamp(both.product(both.clamp(normed, -0.9, 2.0), inner), -0.7, 1.2)
        y = both.product(both.clamp(both.gate(first, second), *bounds), heads * size)
        y = both.add(both.x, both.norm(both.clamp(y, -0.3, 0.2), heads))
        ours, stock = both.run(y, build)
    assert not stock
    assert_near(ours - both.given, y[1] - both.given)


def test_a_clamp_does_not_hide_nan(tmp_path):
    both = Twice(tmp_path / "g.onnx", 3, 32)
    both.given[0, 1, 7] = np.nan
    y = both.norm(both.clamp(both.product(both.clamp(both.x, -1, 1), 32), -1, 1))
    ours, stock = both.run(both.add(both.x, y), kernels.runnable()[0])
    assert (np.isnan(ours[0]).sum(axis=1).tolist(), stock) == ([0, 32, 0], {})


UNFUSED = {
    "a clamp after a bias": ("Clip", lambda b: b.clamp(b.product(b.x, 32, bias=1), -1, 1)),
    "a norm after a bias": ("RMSNormalization", lambda b: b.norm(b.product(b.x, 32, bias=1))),
    "a second clamp": ("Clip", lambda b: b.clamp(b.clamp(b.product(b.x, 32), -1, 0.5), -0.5, 1)),
    "a clamp after a norm": ("Clip", lambda b: b.clamp(b.norm(b.product(b.x, 32)), -0.5, 0.5)),
    "a norm after the residual": ("RMSNormalization", lambda b: b.norm(b.add(b.x, b.product(b.x, 32)))),
    "a clamp of a shared value": ("Clip", lambda b: b.add(b.clamp(y := b.product(b.x, 32), -0.5, 0.5), y)),
    "a norm of a shared value": ("RMSNormalization", lambda b: b.add(b.norm(y := b.product(b.x, 32), 2), y)),
    "a gate that broadcasts": ("Mul", lambda b: b.product(b.gate(b.product(b.x, 32), b.product(b.x, 1)), 32)),
}


@pytest.mark.parametrize("name", UNFUSED)
def test_what_the_kernel_would_get_wrong_stays_stock(name, tmp_path):
    (operator, build), both = UNFUSED[name], Twice(tmp_path / "g.onnx", 9, 32)
    y = build(both)
    y = both.g.op("Neg", y[0]), -y[1]  # so that the step under test is not the graph's output
    ours, stock = both.run(y, kernels.runnable()[0])
    assert stock[operator] == 1
    assert_near(ours, y[1])
