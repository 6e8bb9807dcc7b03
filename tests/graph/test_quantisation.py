import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import foveal
from foveal.checkpoint.tensors import Tensors, Weight
from foveal.graph import quantize
from foveal.graph.builder import Graph
from foveal.graph.data import writing_all
from foveal.layers.linear import Role, product
from foveal.runtime.devices.sessions import open_on_host
from tests.support.checkpoints import copy, edit_tensors, noise, text_checkpoint


@st.composite
def matrices(draw):
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    rows = random.standard_t(3, (draw(st.integers(2, 5)), draw(st.integers(1, 200))))
    rows[0] = 0
    return (rows * draw(st.sampled_from([1e-6, 1, 1e4]))).astype(np.float32)


@given(matrices(), st.sampled_from([4, 8]))
@example(np.random.default_rng(0).standard_normal((500, 1024), np.float32), 4)  # enough to meet rare blocks
def test_blocks_are_within_a_step(rows, bits):
    codes, scales = quantize.to_blocks(rows, bits, 32)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*scales.shape, 32)
    restored = ((codes - np.float32(2 ** (bits - 1))) * scales[..., None]).reshape(len(rows), -1)
    steps = np.abs(scales).repeat(32, axis=1)
    width = rows.shape[1]
    assert (np.abs(restored[:, :width] - rows) <= steps[:, :width] * 1.001).all()


@given(matrices())
def test_rows_are_within_half_a_step(rows):
    codes, scales = quantize.to_rows(rows)
    assert (np.abs(codes * scales[:, None] - rows) <= scales[:, None] * 0.501).all()


def run_product(x, weight, bias, precision, role, tmp_path):
    def lazy(name, values):
        return Weight(name, values.shape, lambda: iter(np.array_split(values, 3)))

    g = Graph(tmp_path / "graph.onnx", Tensors([]), precision, "cpu")
    y = product(g, g.input("x", np.float32, x.shape), lazy("w", weight), lazy("b", bias), role)
    g.output("y", y, np.float32, [1, x.shape[1], len(weight)])
    with writing_all(g.pending, int):
        g.save()
    return open_on_host(tmp_path / "graph.onnx", 1).run(None, {"x": x})[0]


@pytest.mark.parametrize("role", [Role.TOWER, Role.TOWER_UNEVEN])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_towers_stock_product_does_not_overflow_on_the_largest_bytes(role, sign, tmp_path):
    """The rotation turns one channel in 32 into 32 equal ones, so every input and weight is at its peak."""
    row = np.tile(np.eye(1, 32, dtype=np.float32), 8)
    x, weight = np.tile(row, (1, 20, 1)), np.tile(sign * row, (48, 1))
    result = run_product(x, weight, np.zeros(48, np.float32), "int8", role, tmp_path)
    np.testing.assert_allclose(result, 8 * sign, rtol=1e-5)


def test_a_huge_channel_that_the_mlp_turns_down_is_evened_out_for_attention(llama, tmp_path):
    def plant(tensors):
        tensors["model.embed_tokens.weight"][:, 5] *= 60
        tensors["model.layers.0.post_attention_layernorm.weight"][5] /= 60

    edit_tensors(checkpoint := copy(llama, tmp_path / "checkpoint"), plant)
    graph = ir.load(foveal.export(checkpoint, tmp_path / "folder") / "decoder.onnx").graph
    name = "model.layers.0.input_layernorm.weight"
    factors = graph.initializers[name].const_value.numpy() / load_file(checkpoint / "model.safetensors")[name]
    assert factors[5] < 0.2 < np.delete(factors, 5).min()


# Rounding to n bits leaves about 2 / 2**n of a Gaussian's size. Each bound allows twice that for each
# operand that is rounded; f16 has 11 bits.
@pytest.mark.parametrize(
    ("precision", "bound"), [("f32", 1e-5), ("f16", 1e-3), ("int8", 0.03), ("int4", 0.2)]
)
@pytest.mark.parametrize("role", Role)
@pytest.mark.parametrize("inputs", [256, 100])
def test_a_product_is_as_close_as_its_bits_allow(precision, bound, role, inputs, tmp_path):
    random = np.random.default_rng(0)
    x, weight, bias = (
        random.standard_normal(shape, np.float32) for shape in [(1, 20, inputs), (48, inputs), 48]
    )
    if role is Role.TOWER_UNEVEN:
        x[0, 0] *= 1000  # one loud row must not drown the others
        x[0, 1] = 0
    exact = x @ weight.T + 10 * bias
    errors = np.linalg.norm(run_product(x, weight, 10 * bias, precision, role, tmp_path) - exact, axis=-1)
    limit = bound if role is Role.DECODER else min(bound, 1e-3 if role is Role.EXACT else 0.03)
    assert (errors <= limit * np.linalg.norm(exact, axis=-1)).all()


@pytest.mark.parametrize(("precision", "cosine"), [("f16", 0.9999), ("int8", 0.99), ("int4", 0.8)])
def test_a_whole_model_follows_f32(precision, cosine, vlm, model):
    exact = model.logits("What is this?", [noise(80, 50)])
    logits = foveal.load(vlm, precision=precision).logits("What is this?", [noise(80, 50)])
    assert cosine < exact @ logits / np.linalg.norm(exact) / np.linalg.norm(logits)
    assert not np.array_equal(exact, logits)


def test_each_layer_has_four_products_and_one_attention(llama, tmp_path):
    graph = ir.load(foveal.export(llama, tmp_path, precision="int4") / "decoder.onnx").graph
    bits = [node.attributes.get_int("bits") for node in graph if node.op_type == "MatMulNBits"]
    assert bits == [8, 4, 4, 4] * 2 + [8]  # attention's input and the head stay at 8 bits
    assert sum(node.op_type == "GroupQueryAttention" for node in graph) == 2


def restored(codes, scales):
    levels = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*scales.shape, 32)
    return (levels - np.float32(8)) * scales[..., None]


@given(matrices())
def test_the_scale_search_never_loses_to_rounding_to_nearest(rows):
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 32))).reshape(len(rows), -1, 32).astype(float)
    steps = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=-1, keepdims=True), axis=-1) / -8
    nearest = np.rint(blocks / np.where(steps, steps, 1)).clip(-8, 7) * steps
    ours, theirs = (
        np.square(each - blocks).sum(-1) for each in (restored(*quantize.to_blocks(rows, 4, 32)), nearest)
    )
    assert (ours <= theirs + 1e-10 * np.square(blocks).sum(axis=-1)).all()
    assert rows.shape[1] < 100 or ours.sum() < 0.999 * theirs.sum()


def test_a_huge_channel_inside_the_mlp_costs_nothing(tmp_path):
    """Moving a factor from a down column to its up row leaves the model as it was."""
    plain = text_checkpoint(tmp_path / "plain", mlp_bias=True)

    def shift(tensors):
        for name, tensor in tensors.items():
            if "up_proj" in name:
                tensor[::16] *= 8
            if "down_proj.weight" in name:
                tensor[:, ::16] /= 8

    edit_tensors(shifted := copy(plain, tmp_path / "shifted"), shift)
    exact, *rounded = (
        np.array(foveal.load(checkpoint, precision=precision)._forced("A cat", [], {}, range(50, 90)))
        for checkpoint, precision in [(plain, "f32"), (plain, "int8"), (shifted, "int8")]
    )
    errors = [np.linalg.norm(each - exact) / np.linalg.norm(exact) for each in rounded]
    assert errors[1] < 1.2 * errors[0] < 0.1


def test_the_ends_of_a_deep_decoder_stay_at_eight_bits(tmp_path):
    checkpoint = text_checkpoint(tmp_path / "deep", num_hidden_layers=12)
    graph = ir.load(foveal.export(checkpoint, tmp_path / "folder", precision="int4") / "decoder.onnx").graph
    bits = [node.attributes.get_int("bits") for node in graph if node.op_type == "MatMulNBits"]
    assert bits[2::4] == [8, *[4] * 10, 8]  # the gate and up projections
    assert bits[3::4] == [8] * 4 + [4] * 4 + [8] * 4  # the down projections
    assert (bits[0::4], bits[1::4]) == ([8] * 13, [4] * 12)  # attention's input and the head; its output


def test_the_tower_keeps_8_bits_in_int4(vlm):
    """Small print is the first thing that a 4-bit tower loses."""
    seen = {}
    for precision in ("int4", "int8"):
        with foveal.load(vlm, precision=precision) as model:
            seen[precision] = model.encode(noise(60, 40)).embeddings, model.logits("Hi")
    np.testing.assert_array_equal(seen["int4"][0], seen["int8"][0])
    assert not np.array_equal(seen["int4"][1], seen["int8"][1])
