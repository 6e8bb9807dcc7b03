"""A node with an attribute, an input or an output that no kernel knows stays a stock operator."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest

import foveal
from foveal.checkpoint.weight import Weight
from foveal.graph.builder import FUSED, Graph
from foveal.graph.data import writing_all
from foveal.layers.activations import activate, gate
from foveal.layers.linear import Role, product
from foveal.layers.rotary import Angles, rotate
from foveal.layers.tower_attention import full_attention
from foveal.manifest import tuned
from foveal.runtime import kernels
from foveal.runtime.devices.sessions import open_on_host
from tests.support.checkpoints import noise
from tests.support.engine import forced_together

pytestmark = pytest.mark.skipif(not kernels.runnable(), reason="the kernels are for x86-64 Linux")
TOKENS, WIDTH, HEADS = 6, 64, 2
INNER = 72  # not a multiple of 16, so the last product pads its input


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def floats(g, *shape):
    return g.constant(normal(*shape), np.float32)


def change_first(monkeypatch, kind, *, inputs=None, after=None, **attributes):
    """Builds the first node of that kind in each graph with other attributes, and other inputs by index.

    `after` takes the graph and the node's outputs, and gives the outputs that the layer sees.
    """
    ops, changed = Graph.ops, []

    def changed_ops(g, own_kind, *given, **options):
        if own_kind != kind or g in changed:
            return ops(g, own_kind, *given, **options)
        changed.append(g)
        given = dict(enumerate(given)) | {index: make(g) for index, make in (inputs or {}).items()}
        outputs = ops(g, kind, *map(given.get, range(max(given) + 1)), **options | attributes)
        return after(g, outputs) if after else outputs

    monkeypatch.setattr(Graph, "ops", changed_ops)


def block(path, form):
    """A transformer block that has every node which a kernel can take in. It has no KV cache."""
    g = Graph(path, None, "int8", form)

    def linear(x, name, inputs, outputs, role):
        values = normal(outputs, inputs) / inputs**0.5
        return product(g, x, Weight(name, values.shape, lambda: iter([values])), None, role)

    x = g.input("x", np.float32, [1, TOKENS, WIDTH])
    normed = g.op("LayerNormalization", x, floats(g, WIDTH), floats(g, WIDTH), epsilon=1e-5)
    query, key, value = g.split(linear(normed, "qkv", WIDTH, 3 * WIDTH, Role.TOWER), WIDTH, WIDTH, WIDTH)
    if not g.static:
        turns = normal(1, TOKENS, WIDTH // HEADS // 2)
        angles = tuple(g.constant(each(turns), np.float32) for each in (np.cos, np.sin))
        query, key = rotate(g, query, key, Angles(angles, angles), HEADS, HEADS)
    delta = linear(full_attention(g, query, key, value, HEADS), "out", WIDTH, WIDTH, Role.TOWER_UNEVEN)
    normed, *unwanted, x = g.ops(
        "SkipSimplifiedLayerNormalization", x, delta, floats(g, WIDTH), count=4, domain=FUSED, epsilon=1e-5
    )
    for each in unwanted:
        each.name = ""
    both = linear(normed, "up", WIDTH, 2 * INNER, Role.DECODER)
    x = g.op("Add", x, linear(gate(g, both, INNER, "silu"), "down", INNER, WIDTH, Role.DECODER))
    normed = g.op("RMSNormalization", x, floats(g, WIDTH), epsilon=1e-5)
    inner = activate(g, linear(normed, "first", WIDTH, 32, Role.DECODER), "gelu_new")
    x = g.op("Add", x, linear(inner, "second", 32, WIDTH, Role.DECODER))
    g.output("y", x, np.float32, [1, TOKENS, WIDTH])
    with writing_all(g.pending, int):
        g.save()
    return path


def operators(path):
    return Counter(
        node.op_type for node in ir.load(tuned(path), format="protobuf").graph if node.domain != "foveal"
    )


def result(path, library=None):
    x = normal(1, TOKENS, WIDTH) * np.geomspace(0.2, 3, TOKENS, dtype=np.float32)[:, None]
    return open_on_host(path, 1, library=library).run(["y"], {"x": x})[0]


def distance(ours, stock):
    return np.linalg.norm(ours - stock) / np.linalg.norm(stock)


def assert_kernels_agree(path):
    """Both sides round their activations to 8 bits, each in its own way."""
    for build in kernels.runnable():
        assert distance(result(tuned(path), kernels.library(build)), result(path)) < 0.04


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    return {form: block(tmp_path_factory.mktemp(form) / "g.onnx", form) for form in ("cpu", "static")}


@pytest.mark.parametrize("form", ["cpu", "static"])
def test_a_block_that_is_understood_has_no_stock_operator_left(form, unchanged):
    assert not operators(unchanged[form])
    assert_kernels_agree(unchanged[form])


def integers(values, dtype=np.int32):
    return lambda g: g.constant(values, dtype)


def random(*shape):
    return lambda g: g.constant(3 * normal(*shape), np.float32)


COUNTS = {4: integers([3])}
CHANGES = {
    "scale": ("MultiHeadAttention", {"scale": 0.01}),
    "causal": ("MultiHeadAttention", {"unidirectional": 1}),
    "input bias": ("MultiHeadAttention", {"inputs": {3: random(3 * WIDTH)}}),
    "score bias": ("MultiHeadAttention", {"inputs": {5: random(1, HEADS, TOKENS, TOKENS)}}),
    "mask of keys": ("MultiHeadAttention", {"inputs": {4: integers([[0, 1, 0, 1, 0, 0]])}}),
    "weak mask": ("MultiHeadAttention", {"inputs": COUNTS, "mask_filter_value": -2.0}),
    "static scale": ("Attention", {"scale": 0.01}),
    "static soft cap": ("Attention", {"softcap": 0.3}),
    "static causal": ("Attention", {"is_causal": 1}),
    "static mask": ("Attention", {"inputs": {3: random(TOKENS, TOKENS)}}),
    "interleaved": ("RotaryEmbedding", {"interleaved": 1}),
    "partial rotary": (
        "RotaryEmbedding",
        {"rotary_embedding_dim": 16, "inputs": {1: random(1, TOKENS, 8), 2: random(1, TOKENS, 8)}},
    ),
    "rotary of other heads": (
        "RotaryEmbedding",
        {"num_heads": 4, "inputs": {1: random(1, TOKENS, 8), 2: random(1, TOKENS, 8)}},
    ),
    "table of angles": (
        "RotaryEmbedding",
        {
            "inputs": {
                1: random(TOKENS, 16),
                2: random(TOKENS, 16),
                3: integers([[5, 4, 3, 2, 1, 0]], np.int64),
            }
        },
    ),
    "layer norm's axis": ("LayerNormalization", {"axis": 1}),
    "RMS norm's axis": ("RMSNormalization", {"axis": 1}),
    "one gain": ("RMSNormalization", {"inputs": {1: lambda g: g.constant([3], np.float32)}}),
    "norm's bias": ("SkipSimplifiedLayerNormalization", {"inputs": {3: random(WIDTH)}}),
    "activation's bias": ("FastGelu", {"inputs": {1: random(32)}}),
    "zero points": ("MatMulNBits", {"inputs": {3: integers(np.full((2 * INNER, 1), 60), np.uint8)}}),
    "product's bias": ("MatMulNBits", {"inputs": {5: random(2 * INNER)}}),
    "tower's zero point": ("DynamicQuantizeMatMul", {"inputs": {3: integers(30, np.uint8)}}),
    "rows' zero point": ("MatMulIntegerToFloat", {"inputs": {5: integers(30, np.uint8)}}),
    "another rotation": ("MatMul", {"inputs": {1: lambda g: g.constant(np.eye(32), np.float32)}}),
    "padding in front": ("Pad", {"inputs": {1: integers([0, 0, 8, 0, 0, 0], np.int64)}}),
    "a step in between": ("MatMul", {"after": lambda g, outputs: [g.op("Relu", *outputs)]}),
    "broadcast addend": ("Add", {"inputs": {0: random(WIDTH)}}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_an_unknown_change_stays_stock_and_has_its_effect(name, unchanged, monkeypatch, tmp_path):
    kind, change = CHANGES[name]
    form = "static" if kind == "Attention" else "cpu"
    change_first(monkeypatch, kind, **change)
    path = block(tmp_path / "g.onnx", form)
    assert distance(result(unchanged[form]), result(path)) > 0.08  # so ignoring the change would fail below
    assert operators(path)[kind] == 1
    assert_kernels_agree(path)


@pytest.mark.parametrize(
    "kind",
    [
        *("LayerNormalization", "RMSNormalization", "SkipSimplifiedLayerNormalization", "RotaryEmbedding"),
        *("MultiHeadAttention", "Split", "QuickGelu", "FastGelu", "Mul", "Add", "Pad", "Reshape", "MatMul"),
        *("MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QuantizeLinear", "ReduceMax"),
    ],
)
def test_an_attribute_of_a_later_release_stays_stock(kind, monkeypatch, tmp_path):
    change_first(monkeypatch, kind, not_invented_yet=1)
    graph = ir.load(tuned(block(tmp_path / "g.onnx", "cpu")), format="protobuf").graph
    kept = [
        (node.op_type, node.domain != "foveal") for node in graph if "not_invented_yet" in node.attributes
    ]
    assert kept == [(kind, True)]


def test_an_output_that_the_kernel_lacks_stays_stock(monkeypatch, tmp_path):
    def expose_keys(g, outputs):
        for name, value in zip(("keys", "values"), outputs[1:], strict=True):
            g.output(name, value, np.float32, [1, HEADS, TOKENS, WIDTH // HEADS])
        return outputs

    change_first(monkeypatch, "MultiHeadAttention", count=3, after=expose_keys)
    path = block(tmp_path / "g.onnx", "cpu")
    assert operators(path)["MultiHeadAttention"] == 1
    assert_kernels_agree(path)


def test_a_product_takes_in_a_norm_but_not_the_activation_before_it(monkeypatch, tmp_path):
    def norm(g, outputs):
        return [g.op("RMSNormalization", *outputs, floats(g, 32), epsilon=1e-5)]

    change_first(monkeypatch, "FastGelu", after=norm)
    path = block(tmp_path / "g.onnx", "cpu")
    assert operators(path) == {"FastGelu": 1}
    assert_kernels_agree(path)


def logits(monkeypatch, folder, build=""):
    monkeypatch.setenv("FOVEAL_KERNELS", build)
    request = {"prompt": "What is this? " * 9, "media": [noise(60, 50)], "max_tokens": 4}
    return np.array(forced_together(foveal.load(folder), [request]))


@pytest.fixture(scope="module")
def int8(vlm, tmp_path_factory):
    return foveal.export(vlm, tmp_path_factory.mktemp("int8"))


@pytest.mark.parametrize(
    "change",
    [
        {"local_window_size": 2},
        {"softcap": 0.01},
        {"inputs": {11: lambda g: g.constant([20] * 4, np.float32)}},
    ],
    ids=["window", "soft cap", "sinks"],
)
def test_one_unknown_attention_keeps_a_whole_decoder_and_its_cache_stock(
    change, vlm, int8, monkeypatch, tmp_path
):
    change_first(monkeypatch, "GroupQueryAttention", **change)
    folder = foveal.export(vlm, tmp_path)
    assert (tuned(folder / "vision.onnx").exists(), tuned(folder / "decoder.onnx").exists()) == (True, False)
    ours, stock = (logits(monkeypatch, folder, build) for build in ("", "off"))
    assert distance(ours, stock) < distance(logits(monkeypatch, int8, "off"), stock) / 4


def test_a_cache_that_another_node_reads_stays_stock(vlm, monkeypatch, tmp_path):
    def share_keys(g, outputs):
        g.output("shared", g.op("Neg", outputs[1]), np.float32, ["batch", "heads", "capacity", "size"])
        return outputs

    change_first(monkeypatch, "GroupQueryAttention", after=share_keys)
    assert not tuned(foveal.export(vlm, tmp_path) / "decoder.onnx").exists()


@pytest.mark.parametrize(("change", "stock"), [({}, 0), ({"alpha": 2.0}, 1)])
def test_a_scaled_product_with_kv_blocks_stays_stock(change, stock, llama, monkeypatch, tmp_path):
    change_first(monkeypatch, "FusedMatMul", **change)
    foveal.export(llama, tmp_path, target="static", context_buckets=[128], batch_sizes=[1], prefill_chunk=32)
    nodes = [node for path in tmp_path.glob("*.kernels3") for node in ir.load(path, format="protobuf").graph]
    assert sum(node.op_type == "TableProduct" for node in nodes) == 4 - stock
