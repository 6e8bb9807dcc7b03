"""Static folders on OpenVINO, and on QNN's HTP back end with no fallback to the CPU."""

import sys

import numpy as np
import pytest

import foveal
from foveal.runtime.devices import qnn
from tests.support.checkpoints import copy, edit_tensors, noise
from tests.support.engine import forced_together
from tests.support.qwen_checkpoints import FAMILIES
from tests.support.remote_checkpoints import VIDEOCHAT, WRITERS, group_neighbours

proof = pytest.mark.proof
KINDS = ["idefics3", *FAMILIES, *WRITERS]
SHAPES = {"context_buckets": 256, "batch_sizes": 2, "prefill_chunk": 64}


@pytest.fixture
def export(vlm, qwen, tmp_path):
    def exported(kind, precision, **options):
        checkpoint = vlm if kind == "idefics3" else qwen(kind)
        if kind == VIDEOCHAT:  # or rounding changes which tokens are merged
            edit_tensors(checkpoint := copy(checkpoint, tmp_path / kind), group_neighbours)
        options = (
            SHAPES | ({"vision_buckets": 96} if kind in FAMILIES else {"context_buckets": 384}) | options
        )
        return foveal.export(checkpoint, tmp_path / "folder", target="static", precision=precision, **options)

    return exported


def logits(model):
    requests = [("Why?", [noise(150, 90)]), ("Hello there", [])]
    media = [[model.encode(each, detail="low") for each in pictures] for _, pictures in requests]
    asked = [
        {"prompt": text, "media": seen, "max_tokens": 4}
        for (text, _), seen in zip(requests, media, strict=True)
    ]
    return np.array(forced_together(model, asked))


def error(ours, exact):
    """The median over steps, as rounding can send a token to another expert."""
    return np.median(np.linalg.norm(ours - exact, axis=-1) / np.linalg.norm(exact, axis=-1))


def cases(*quick):
    every = [(kind, precision) for kind in KINDS for precision in ("f32", "f16", "int8", "int4")]
    return [each if each in quick else pytest.param(*each, marks=proof) for each in every]


@pytest.mark.parametrize(("kind", "precision"), cases(("qwen2_5_vl", "f32"), ("qwen3_vl_moe", "int8")))
def test_openvino_follows_the_cpu_provider(kind, precision, export, caplog):
    folder = export(kind, precision)
    ours, exact = (logits(foveal.load(folder, device=device)) for device in ("openvino", "cpu"))
    if precision == "f32":
        np.testing.assert_allclose(ours, exact, rtol=0, atol=1e-3)
    assert error(ours, exact) < (0.01 if precision == "f16" else 0.1)  # each rounds activations its own way
    assert "differs from the CPU" not in caplog.text


@pytest.mark.parametrize(("kind", "precision"), cases(("qwen2_5_vl", "f16"), ("qwen3_vl_moe", "int8")))
def test_qnn_follows_the_cpu_provider(kind, precision, export, caplog):
    folder = export(kind, precision)
    ours, exact = (logits(foveal.load(folder, device=device)) for device in ("qnn", "cpu"))
    assert 1e-5 < error(ours, exact) < (0.02 if "f" in precision else 0.1)  # it computes in f16
    assert ("computes in f16" in caplog.text) == (precision == "f32")
    assert "differs from the CPU" not in caplog.text


@pytest.mark.parametrize("device", ["openvino", pytest.param("qnn", marks=proof)])
def test_attention_over_partitions(device, llama, tmp_path):
    shapes = {"context_buckets": 1152, "batch_sizes": 1, "prefill_chunk": 256}
    folder = foveal.export(llama, tmp_path, target="static", precision="f16", **shapes)
    requests = [{"prompt": prompt, "media": [], "max_tokens": 3} for prompt in ("Hello", "abcdefg" * 158)]
    ours, exact = (
        np.array(forced_together(foveal.load(folder, device=each), requests)) for each in (device, "cpu")
    )
    assert max(map(error, ours, exact)) < 0.02


def test_a_graph_that_is_computed_wrongly_gets_a_warning_at_every_load(llama, tmp_path, monkeypatch, caplog):
    folder, call = foveal.export(llama, tmp_path, device="qnn", **SHAPES), qnn.Qnn.call

    def with_the_wrong_blocks(self, session, feed):
        return call(self, session, feed | {"block_table": feed["block_table"] + 2})

    monkeypatch.setattr(qnn.Qnn, "call", with_the_wrong_blocks)
    for _ in range(2):
        foveal.load(folder)
    assert caplog.text.count("differs from the CPU") == 4


def test_qnn_refuses_a_graph_that_it_cannot_run_whole(folder):
    with pytest.raises(foveal.ModelError, match="fallback to CPU EP has been explicitly disabled"):
        qnn.Qnn(1).open(folder / "decoder.onnx")


@pytest.mark.parametrize("device", ["openvino", "qnn"])
def test_the_compiled_form_is_cached(device, llama, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FOVEAL_HOME", str(home := tmp_path / "home"))
    caplog.set_level("INFO", "foveal")
    folder = foveal.export(llama, tmp_path / "folder", device=device, **SHAPES)
    first = foveal.load(folder).logits("Hello")
    assert caplog.text.count(f"for {device}") == 2

    def kept():
        return {path: path.stat().st_mtime_ns for path in home.glob("devices/*/*/*")}

    before = kept()
    caplog.clear()
    assert np.array_equal(foveal.load(folder.rename(tmp_path / "moved")).logits("Hello"), first)
    assert (kept(), caplog.text) == (before, "")

    largest = max(before, key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:5000].ljust(largest.stat().st_size, b"\0"))
    assert np.array_equal(foveal.load(tmp_path / "moved").logits("Hello"), first)
    assert caplog.text.count(f"for {device}") == 1


def test_a_checkpoint_is_compiled_for_devices_of_three_kinds(vlm, model):
    mixed = foveal.load(
        vlm, precision="f16", device="cpu,openvino", tower_device="qnn", context=512, max_batch=1
    )
    graphs = mixed._engine.graphs
    assert [each.backend.name for each in graphs.stages] == ["cpu", "openvino"]
    assert 1e-5 < error(logits(mixed), logits(model)) < 0.02


@pytest.mark.parametrize(("device", "module"), [("openvino", "openvino"), ("qnn", "onnxruntime_qnn")])
def test_an_absent_device_names_the_extra(device, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(qnn, "_registered", qnn._registered.__wrapped__)
    with pytest.raises(foveal.FovealError, match=rf"foveal\[{device}\]"):
        foveal.load("no/download-is-tried", device=device, offline=True)


def test_a_device_that_is_named_takes_the_tower_too(vlm, tmp_path):
    folder = foveal.export(vlm, tmp_path, tower_device="qnn", **SHAPES)
    assert foveal.load(folder, device="cpu")._engine.graphs.tower_backend.name == "cpu"


def test_absent_hardware_and_a_dynamic_folder_are_refused(vlm, folder):
    with pytest.raises(foveal.FovealError, match=r"finds no NPU\.7"):
        foveal.load(vlm, device="openvino:NPU.7")
    with pytest.raises(foveal.ModelError, match="--target static"):
        foveal.load(folder, device="qnn")
