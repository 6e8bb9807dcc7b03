"""The Gated DeltaNet kernel, in every build, against NumPy in float64."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.runtime.packed import opened_for
from tests.support.kernel_builds import every_build, library

pytestmark = pytest.mark.parametrize("build", every_build())
OFFSET, EPSILON = 7, 0.01  # the state starts at an odd place in its row


class Layer:
    """Random weights, and one node of the kernel over them."""

    def __init__(
        self, build, seed, key_heads=2, group=2, key_size=16, value_size=48, taps=4, width=45, cores=1
    ):
        self.cores = cores  # that the kernel cuts its work for
        self.random = np.random.default_rng(seed)
        self.heads, self.group, self.sizes = key_heads * group, group, (key_size, value_size)
        self.channels = 2 * key_heads * key_size + self.heads * value_size
        self.width, self.row = width, self.channels + self.heads * value_size
        self.state_values = self.heads * key_size * value_size + (taps - 1) * self.channels
        self.weights = {
            "gate_weights": self.normal(2 * self.heads, width) / width**0.5,
            "taps": self.normal(self.channels, 1, taps),
            "decay_bias": self.normal(self.heads),
            "decay_rates": -np.exp(self.normal(self.heads) - 3),
            "gain": self.normal(value_size),
        }
        self.weights["decay_rates"][0] = -200  # this head forgets everything at once
        attributes = {"key_heads": key_heads, "value_heads": self.heads, "key_size": key_size}
        attributes |= {"value_size": value_size, "state_offset": OFFSET, "epsilon": EPSILON}
        self.session = self._open(build, attributes)

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def _open(self, build, attributes):
        weights = [
            ir.val(name, const_value=ir.tensor(each, name=name)) for name, each in self.weights.items()
        ]
        floats = [ir.val(name, ir.DataType.FLOAT) for name in ("projected", "normed", "states")]
        indices = [ir.val(name, ir.DataType.INT32) for name in ("offsets", "slots")]
        node = ir.node(
            "GatedDeltaNet", [*floats[:2], *weights, floats[2], *indices], attributes, domain="foveal"
        )
        node.outputs[0].name, node.outputs[0].dtype = "mixed", ir.DataType.FLOAT
        opsets = {"": 23, "foveal": 1}
        graph = ir.Graph(
            floats + indices,
            node.outputs,
            nodes=[node],
            initializers=weights,
            opset_imports=opsets,
            name="layer",
        )
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 2, 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.register_custom_ops_library(str(library(build)))
        model = ir.to_proto(ir.Model(graph, ir_version=11)).SerializeToString()
        return opened_for(self.cores, library(build), lambda: ort.InferenceSession(model, options))[0]

    def tokens(self, count):
        """Each row is a token's projections, and then its normed input."""
        return self.normal(count, self.row + self.width)

    def states(self, slots):
        return np.zeros((slots, OFFSET + self.state_values + 5), np.float32)

    def run(self, states, slots, sequences, **wrong):
        rows, offsets = np.concatenate(sequences)[None], np.cumsum([0, *map(len, sequences)], dtype=np.int32)
        feed = {"projected": rows[..., : self.row].copy(), "normed": rows[..., self.row :].copy()}
        feed |= {"states": states, "offsets": offsets, "slots": np.int32(slots)}
        return np.split(self.session.run(None, feed | wrong)[0][0], offsets[1:-1])

    def expected(self, rows):
        rows, (key_size, value_size), count = rows.astype(np.float64), self.sizes, len(rows)
        gate_weights, taps, bias, rates, gain = (each.astype(np.float64) for each in self.weights.values())
        raw, output_gate, normed = np.split(rows, [self.channels, self.row], axis=1)
        padded = np.pad(raw, ((taps.shape[2] - 1, 0), (0, 0)))
        convolved = silu(sum(padded[tap : tap + count] * taps[:, 0, tap] for tap in range(taps.shape[2])))
        key_width = self.heads // self.group * key_size
        *pair, values = np.split(convolved, [key_width, 2 * key_width], axis=1)
        pair = [each.reshape(count, -1, key_size).repeat(self.group, axis=1) for each in pair]
        queries, keys = (each / np.sqrt((each**2).sum(axis=2, keepdims=True) + 1e-6) for each in pair)
        a, b = np.split(normed @ gate_weights.T, 2, axis=1)
        decays, strengths = np.exp(rates * np.logaddexp(0, a + bias)), 1 / (1 + np.exp(-b))

        matrices, results = np.zeros((self.heads, key_size, value_size)), []
        for token, value in enumerate(values.reshape(count, self.heads, value_size)):
            matrices *= decays[token, :, None, None]
            correction = strengths[token, :, None] * (value - np.einsum("hkv,hk->hv", matrices, keys[token]))
            matrices += keys[token, :, :, None] * correction[:, None]
            results.append(np.einsum("hkv,hk->hv", matrices, queries[token]) / np.sqrt(key_size))
        results = np.array(results)
        results = results / np.sqrt((results**2).mean(axis=2, keepdims=True) + EPSILON) * gain
        return results.reshape(count, -1) * silu(output_gate)


def silu(x):
    return x / (1 + np.exp(-x))


@settings(max_examples=25)
@given(
    seed=st.integers(0, 1000),
    key_heads=st.integers(1, 3),
    group=st.integers(1, 3),
    key_size=st.sampled_from([16, 32, 128]),
    value_size=st.sampled_from([16, 48, 128]),
    taps=st.integers(2, 5),
    width=st.integers(1, 150),
    lengths=st.lists(st.sampled_from([1, 2, 3, 32, 33, 70]), min_size=1, max_size=3),
)
def test_it_computes_the_layer(build, seed, key_heads, group, key_size, value_size, taps, width, lengths):
    layer = Layer(build, seed, key_heads, group, key_size, value_size, taps, width)
    sequences = [layer.tokens(length) for length in lengths]
    results = layer.run(layer.states(3), [2, 0, 1][: len(lengths)], sequences)
    for rows, result in zip(sequences, results, strict=True):
        # The kernel's SiLU is within 4e-6, and a result is a product of a few values of size 1 to 10.
        np.testing.assert_allclose(result, layer.expected(rows), rtol=1e-4, atol=1e-4)


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), cuts=st.sets(st.integers(1, 74), max_size=20))
def test_the_bits_do_not_depend_on_cuts_cores_or_other_sequences(build, seed, cuts):
    layer = Layer(build, seed)
    rows, whole_state, states = layer.tokens(75), layer.states(1), layer.states(3)
    (whole,) = layer.run(whole_state, [0], [rows])
    layer = Layer(build, seed, cores=32)
    pieces = [
        layer.run(states, [2, 1], [layer.tokens(1 + len(piece) % 3), piece])[1]
        for piece in np.split(rows, sorted({1, 2, *cuts}))
    ]
    np.testing.assert_array_equal(np.concatenate(pieces), whole)
    np.testing.assert_array_equal(states[1], whole_state[0])
    own = slice(OFFSET, OFFSET + layer.state_values)
    assert states[1, own].all()
    assert not states[0].any()
    assert not np.delete(states, own, axis=1).any()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"slots": np.int32([0, 2])}, "slot does not exist"),
        ({"slots": np.int32([-1, 0])}, "slot does not exist"),
        ({"slots": np.int32([1, 1])}, "the same state"),
        ({"offsets": np.int32([0, 2, 6])}, "do not fit the tokens"),
        ({"offsets": np.int32([0, 9, 5])}, "do not fit the tokens"),
        ({"states": np.zeros((2, 99), np.float32)}, "wrong shape"),
        ({"normed": np.zeros((1, 4, 45), np.float32)}, "do not fit the heads"),
        ({"normed": np.zeros((1, 5, 46), np.float32)}, "wrong size"),
    ],
)
def test_inputs_that_would_reach_outside_memory_are_refused(build, wrong, message):
    layer = Layer(build, 0)
    wrong = dict(wrong)
    states, slots = wrong.pop("states", layer.states(2)), wrong.pop("slots", [0, 1])
    with pytest.raises(Exception, match=message):
        layer.run(states, slots, [layer.tokens(2), layer.tokens(3)], **wrong)
