"""`foveal verify` passes a sound folder, and names the first stage that differs in a spoilt one."""

import hashlib
import json

import numpy as np
import onnx_ir as ir
import pytest
from typer.testing import CliRunner

import foveal
from foveal.cli.main import app
from foveal.manifest import read_manifest
from foveal.verify import report
from tests.support.adapters import ADAPTERS, train
from tests.support.checkpoints import CONTROLS, copy, edit_json, text_checkpoint
from tests.support.helpers import assert_refused, cli
from tests.support.qwen_checkpoints import FAMILIES
from tests.support.retriever_checkpoints import engine_adapter
from tests.support.verification import verify

STAGES = ["files", "prompt ids", "pixels", "vision features", "logits", "greedy text"]


def assert_passes(result, stages=STAGES):
    assert [(stage.name, stage.passed) for stage in result.stages] == [(name, True) for name in stages]


def corrupt(folder, graph, tensor):
    """Reverse the stored bytes of one layer, by fours, as if the compiler had written them so."""
    initializers = ir.load(folder / graph).graph.initializers
    stored = next(each.const_value for name, each in initializers.items() if tensor in name)
    data = np.memmap(folder / stored.location, np.uint32, "r+", stored.offset, stored.length // 4)
    data[:] = data[::-1].copy()
    data.flush()
    checksums = read_manifest(folder).checksums
    checksums[stored.location] = hashlib.sha256((folder / stored.location).read_bytes()).hexdigest()
    edit_json(folder / "foveal.json", checksums=checksums)


@pytest.fixture
def without_the_extra(monkeypatch):
    monkeypatch.setattr(report, "find_spec", lambda name: None)


@pytest.mark.parametrize("precision", ["f32", "int8"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_sound_model_passes(kind, precision, qwen):
    result = verify(qwen(kind, first_release=precision == "f32"), precision=precision)
    assert_passes(result)
    assert result.reference.startswith("transformers")
    assert result.skipped == []


@pytest.mark.parametrize("precision", ["f16", "int4"])
def test_the_other_precisions_pass(precision, qwen):
    assert_passes(verify(qwen("qwen3_vl"), precision=precision))


def test_what_a_model_lacks_is_left_out(llama, vlm):
    assert_passes(verify(llama, precision="f32"), [*STAGES[:2], *STAGES[4:]])
    assert_passes(result := verify(vlm, precision="f32"))
    assert result.skipped == ["video"]


@pytest.mark.parametrize("precision", ["f32", "int8", "int4"])
@pytest.mark.parametrize(
    ("graph", "tensor", "stage"),
    [
        ("vision.onnx", "blocks.1.mlp.linear_fc2.weight", "vision features"),
        ("vision.onnx", "deepstack_merger_list.1.linear_fc2.weight", "vision features"),
        ("decoder.onnx", "layers.1.mlp.down_proj.weight", "logits"),
    ],
)
def test_one_corrupted_layer_is_found(graph, tensor, stage, precision, qwen, tmp_path):
    corrupt(foveal.export(qwen("qwen3_vl"), tmp_path, precision=precision), graph, tensor)
    assert verify(tmp_path, qwen("qwen3_vl")).first_difference == stage


def test_damage_that_no_case_shows_is_found_in_the_files(qwen, tmp_path):
    table = foveal.export(qwen("qwen2_vl"), tmp_path, precision="f32") / "embedding.onnx.data"
    rows = np.memmap(table, np.float32, "r+").reshape(-1, 64)
    rows[len(CONTROLS)] = 0  # of the placeholder, which features always replace
    rows.flush()
    (tmp_path / "vision.onnx").unlink()
    (only,) = verify(tmp_path).stages  # before any reference is needed
    assert (only.name, only.passed, only.case) == ("files", False, "vision.onnx, embedding.onnx.data")


def other_template(checkpoint):
    template = checkpoint / "chat_template.json"
    template.write_text(template.read_text().replace("assistant", "model"))


SPOILERS = {
    "prompt ids": other_template,
    "pixels": lambda checkpoint: edit_json(checkpoint / "preprocessor_config.json", image_mean=[0.5] * 3),
    "vision features": lambda checkpoint: edit_level(checkpoint, "vision_config", fullatt_block_indexes=[2]),
    "logits": lambda checkpoint: edit_level(checkpoint, "vision_config", tokens_per_second=25),
}


def edit_level(checkpoint, level, **changes):
    path = checkpoint / "config.json"
    edit_json(path, **{level: json.loads(path.read_text())[level] | changes})


@pytest.mark.parametrize("stage", SPOILERS)
def test_a_wrong_setting_is_found_at_its_stage(stage, qwen, tmp_path):
    sound = qwen("qwen2_5_vl", first_release=True)
    SPOILERS[stage](spoilt := copy(sound, tmp_path / "spoilt"))
    result = verify(spoilt, sound, "f32")
    assert result.first_difference == stage == result.stages[-1].name


@pytest.mark.parametrize(("name", "among_base"), [("dora", False), ("dora", True), ("whole modules", False)])
def test_an_adapter_is_compared_with_peft(name, among_base, qwen, tmp_path):
    base, adapter = qwen("qwen2_5_vl"), tmp_path / "adapter"
    train(base, copy(base, adapter) if among_base else adapter, **ADAPTERS[name])
    assert_passes(verify(adapter, precision="f32"))
    assert verify(adapter, base, "f32").first_difference == "vision features"


def test_the_checkpoints_own_decoding_plays_no_part(llama, tmp_path):
    checkpoint = copy(llama, tmp_path / "llama")
    asked = {"do_sample": True, "num_return_sequences": 2, "suppress_tokens": list(range(3, 300))}
    edit_json(checkpoint / "generation_config.json", **asked)
    assert verify(checkpoint, precision="f32").first_difference is None
    with pytest.raises(foveal.FovealError, match="512 tokens in its vocabulary"):
        verify(llama, text_checkpoint(tmp_path / "wide", vocab_size=512))


def test_without_the_extra_the_reference_is_our_f32(qwen, tmp_path, without_the_extra, caplog):
    checkpoint = qwen("qwen3_vl")
    assert_passes(result := verify(foveal.export(checkpoint, tmp_path), checkpoint))
    assert result.reference == "Foveal in f32"
    assert "foveal[verify]" in caplog.text
    corrupt(tmp_path, "decoder.onnx", "layers.0.self_attn.o_proj.weight")
    assert verify(tmp_path, checkpoint).first_difference == "logits"
    with pytest.raises(foveal.FovealError, match="nothing else to be compared with"):
        verify(checkpoint, precision="f32")


def test_the_command(qwen, llama, tmp_path):
    checkpoint = qwen("qwen2_vl")
    folder = foveal.export(checkpoint, tmp_path, precision="f32")
    sound = CliRunner().invoke(app, ["verify", str(folder), "--reference", str(checkpoint)])
    assert (sound.exit_code, sound.stdout.splitlines()[-1]) == (0, "Every stage is within its threshold.")
    corrupt(folder, "decoder.onnx", "layers.0.mlp.down_proj.weight")
    spoilt = CliRunner().invoke(app, ["verify", str(folder), "--reference", str(checkpoint), "--json"])
    printed = json.loads(spoilt.stdout)
    assert (spoilt.exit_code, printed["passed"], printed["first_difference"]) == (1, False, "logits")
    assert printed["stages"][-1]["value"] > printed["stages"][-1]["threshold"] == 1e-3
    assert_refused(cli("verify", folder), "--reference")
    for reference, words in ((llama, "is a llama model"), (folder, "must be a checkpoint")):
        with pytest.raises(foveal.FovealError, match=words):
            verify(folder, reference)


@pytest.mark.parametrize(
    ("kind", "layout"), [("qwen2_vl", "adapter"), ("qwen2_5_vl", "transformers"), ("idefics3", "engine")]
)
def test_a_retriever_passes_until_its_projection_is_spoilt(kind, layout, retriever, tmp_path):
    checkpoint = retriever(kind, "engine" if layout == "adapter" else layout)
    if layout == "adapter":
        checkpoint, _ = engine_adapter(checkpoint, tmp_path / "adapter")
    folder = foveal.export(checkpoint, tmp_path / "folder", precision="f32")
    assert_passes(verify(folder, checkpoint), [*STAGES[:4], "vectors"])
    corrupt(
        folder,
        "decoder.onnx",
        "linear" if kind == "idefics3" else "_proj_layer" if layout == "transformers" else "custom_text",
    )
    assert verify(folder, checkpoint).first_difference == "vectors"
