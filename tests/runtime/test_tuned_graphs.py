"""Whole models on Foveal's own kernels, and on the portable graphs beside them."""

import json
import platform
import sys
from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest

import foveal
from foveal.manifest import tuned
from foveal.runtime import kernels
from foveal.runtime.runners.runner import Segment
from tests.support.checkpoints import copy, edit_json, edit_tensors, noise, text_checkpoint
from tests.support.engine import forced_together
from tests.support.helpers import assert_refused, cli
from tests.support.kernel_builds import native_builds
from tests.support.qwen_checkpoints import FAMILIES
from tests.support.remote_checkpoints import VIDEOCHAT, WRITERS, group_neighbours

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the kernels are for x86-64 Linux"
)
REQUESTS = [
    {
        "prompt": "What is this? " * (1 + 30 * index),
        "media": [noise(60, 50 + 9 * index, index)],
        "max_tokens": 6,
    }
    for index in range(3)
]


@pytest.fixture(scope="module")
def int8(vlm, tmp_path_factory):
    return foveal.export(vlm, tmp_path_factory.mktemp("int8"))


def loaded(monkeypatch, model, build, **options):
    monkeypatch.setenv("FOVEAL_KERNELS", build)
    return foveal.load(model, **options)


def operators(path):
    return Counter(node.op_type for node in ir.load(path, format="protobuf").graph)


def test_the_installation_built_them():
    assert kernels.runnable()[-1] in ("avx2", "dotprod")


@pytest.mark.parametrize("kind", ["idefics3", *FAMILIES, *WRITERS])
def test_they_follow_f32_as_closely_as_the_stock_operators(kind, vlm, qwen, monkeypatch, tmp_path):
    checkpoint = vlm if kind == "idefics3" else qwen(kind)
    if kind == VIDEOCHAT:  # or rounding changes which tokens are merged
        edit_tensors(checkpoint := copy(checkpoint, tmp_path / kind), group_neighbours)
    exact = np.array(forced_together(foveal.load(checkpoint, precision="f32"), REQUESTS))

    def error(build):
        model = loaded(monkeypatch, checkpoint, build)
        assert model._engine.graphs.stages[0].kernels == (None if build == "off" else build)
        # The median, as rounding can send a token to another expert.
        return np.median(np.linalg.norm(forced_together(model, REQUESTS) - exact, axis=-1))

    stock = error("off")
    assert stock < 0.2 * np.median(np.linalg.norm(exact, axis=-1))
    for build in {*kernels.runnable()[:1], *kernels.runnable()[-1:]}:
        assert error(build) < 1.5 * stock


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("build", native_builds())
def test_logits_are_the_same_to_the_bit_in_a_batch_and_in_a_prompt(build, precision, vlm, monkeypatch):
    model = loaded(monkeypatch, vlm, build, precision=precision, cache_mb=0)
    together = forced_together(model, REQUESTS)
    assert np.array_equal(together, [forced_together(model, [each])[0] for each in REQUESTS])

    graphs = model._engine.graphs
    embeddings, positions = graphs.embed(range(20, 320)), np.arange(300)[None]
    for sequence in (-1, -2):
        graphs.state.start(sequence)
    whole = graphs.run([Segment(-1, 300, logits=1)], embeddings, positions)
    for at in range(300):
        last = graphs.run([Segment(-2, 1, logits=1)], embeddings[[at]], positions[:, [at]])
    assert np.array_equal(whole, last)


def test_a_block_is_four_products_and_one_attention(int8):
    decoder, tower = (operators(tuned(int8 / name)) for name in ("decoder.onnx", "vision.onnx"))
    assert (decoder["BlockProduct"], decoder["PagedAttention"]) == (9, 2)
    assert (tower["RowProduct"] >= 8, tower["Attention"]) == (True, 2)
    assert not decoder.keys() & {"MatMulNBits", "RotaryEmbedding", "QuickGelu", "Split", "Add"}
    assert not tower.keys() & {"MatMul", "FastGelu", "Split", "MultiHeadAttention"}
    for portable in int8.glob("*.onnx"):
        assert {node.domain for node in ir.load(portable).graph} <= {"", "com.microsoft"}


# A kernel stands for each of these in every family.
FUSED_AWAY = {
    *("MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "SkipSimplifiedLayerNormalization"),
    *("GroupQueryAttention", "MultiHeadAttention", "QuickGelu", "FastGelu"),
}


def absorbed(path):
    """How many norms, activations, residuals and rotary embeddings the kernels of a graph have taken in."""
    nodes = [node for node in ir.load(tuned(path), format="protobuf").graph if node.domain == "foveal"]
    products = [node for node in nodes if node.op_type.endswith("Product")]
    before = Counter(node.attributes["before"].value for node in products)
    residuals = sum(len(node.inputs) == 7 and node.inputs[6] is not None for node in products)
    rotated = sum(any(node.inputs[3:4]) for node in nodes if node.op_type.endswith("Attention"))
    return before[1] + before[2], before[3] + before[4], residuals, rotated


ABSORBED = {  # by the tower, then by the decoder
    "idefics3": [(4, 2, 4, 0), (4, 2, 4, 2)],
    "qwen2_vl": [(4, 2, 4, 2), (4, 2, 4, 2)],
    "qwen2_5_vl": [(6, 3, 6, 1), (4, 2, 4, 2)],
    "qwen3_vl": [(8, 4, 8, 4), (6, 3, 6, 3)],
    "qwen3_vl_moe": [(8, 4, 8, 4), (4, 1, 4, 3)],
    "hyperclovax_vision_v2": [(6, 3, 6, 1), (4, 2, 0, 2)],
    "videochat_flash": [(4, 0, 0, 0), (8, 4, 8, 4)],
    "qwen_vl": [(6, 0, 4, 0), (4, 2, 4, 2)],
}


@pytest.mark.parametrize("kind", ["idefics3", *FAMILIES, *WRITERS])
def test_every_family_is_fused_in_full(kind, vlm, qwen, tmp_path):
    folder = foveal.export(vlm if kind == "idefics3" else qwen(kind), tmp_path)
    graphs = [folder / "vision.onnx", folder / "decoder.onnx"]
    for graph in graphs:
        assert not operators(tuned(graph)).keys() & FUSED_AWAY
    assert list(map(absorbed, graphs)) == ABSORBED[kind]


def test_a_folder_without_tuned_graphs_runs_on_the_stock_operators(int8, monkeypatch, tmp_path):
    older = copy(int8, tmp_path / "older")
    for path in older.glob("*.kernels3"):
        path.unlink()
    manifest = json.loads((older / "foveal.json").read_text())
    files = {name: size for name, size in manifest["files"].items() if (older / name).exists()}
    edit_json(older / "foveal.json", files=files, edition=3)
    logits = forced_together(foveal.load(older), REQUESTS)
    assert np.array_equal(logits, forced_together(loaded(monkeypatch, int8, "off"), REQUESTS))


def test_an_odd_head_size_keeps_the_stock_decoder(tmp_path):
    checkpoint = text_checkpoint(tmp_path / "odd", head_dim=24)
    assert foveal.load(checkpoint)._engine.graphs.stages[0].kernels is None
    assert json.loads(cli("inspect", checkpoint, "--json").stdout)["kernels"] is None


def test_inspect_names_the_build_and_sizes_its_cache(int8, vlm):
    def facts(model, build):
        return json.loads(cli("inspect", model, "--json", env={"FOVEAL_KERNELS": build}).stdout)

    for model in (int8, vlm):
        ours, stock = facts(model, "avx2"), facts(model, "off")
        assert (ours["kernels"], stock["kernels"]) == ("avx2", None)
        assert (ours["memory"]["kv_cache_mb"], stock["memory"]["kv_cache_mb"]) == (0, 1)


def test_an_unknown_build_is_refused(int8):
    assert_refused(cli("run", "Hello", "-m", int8, env={"FOVEAL_KERNELS": "neon"}), "FOVEAL_KERNELS", "off")


@pytest.mark.parametrize("unusable", [("cpu", *kernels.BUILDS), kernels.BUILDS])
def test_an_installation_without_them_says_so_once(unusable, int8, monkeypatch, tmp_path, caplog):
    (tmp_path / "avx2").write_text("for another system")
    library = kernels.library
    monkeypatch.setattr(
        kernels, "library", lambda name: tmp_path / name if name in unusable else library(name)
    )
    monkeypatch.delenv("FOVEAL_KERNELS", raising=False)
    kernels.warn_if_unbuilt.cache_clear()
    assert foveal.load(int8).generate("Hello", max_tokens=2).token_ids
    assert caplog.text.count("without its CPU kernels") == 1
