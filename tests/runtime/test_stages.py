"""A decoder in a pipeline of graphs, and where each is placed."""

import json

import numpy as np
import pytest

import foveal
from foveal.placement import ON_CPU, PlacementOptions, usual
from tests.support.checkpoints import copy, edit_json, noise
from tests.support.engine import forced_together
from tests.support.helpers import assert_refused, cli
from tests.support.remote_checkpoints import QWEN_VL, VIDEOCHAT


def assert_same_logits(models, requests):
    for ours, theirs in zip(*(forced_together(model, requests) for model in models), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)


@pytest.mark.parametrize("target", ["cpu", "static"])
@pytest.mark.parametrize(("kind", "stages"), [("qwen3_vl", 2), ("qwen3_vl_moe", 3), (QWEN_VL, 2)])
def test_several_stages_equal_one(kind, stages, target, qwen, film, tmp_path):
    """With three, DeepStack's second addition is in a later graph than its first."""
    options = {"context_buckets": 1024, "batch_sizes": 4} if target == "static" else {}
    folder = foveal.export(qwen(kind), tmp_path, precision="f32", target=target, stages=stages, **options)
    media = [[noise(150, 90)], [noise(60, 120, 1), noise(90, 90, 2)], [] if kind == QWEN_VL else [film]]
    requests = [{"prompt": "What is this? " * 20, "media": each, "max_tokens": 5} for each in media]
    models = [foveal.load(folder), foveal.load(qwen(kind), precision="f32")]
    assert [len(model._engine.graphs.stages) for model in models] == [stages, 1]
    assert_same_logits(models, requests * 2)


def test_stages_cut_across_hicos_drops(qwen, film, tmp_path):
    checkpoint = copy(qwen(VIDEOCHAT), tmp_path / "checkpoint")
    drops = {"llm_compress_layer_list": [1, 3], "llm_image_token_ratio_list": [1, 0.75, 0.25]}
    edit_json(
        checkpoint / "config.json", mm_llm_compress=True, llm_compress_type="uniform0_attention", **drops
    )
    models = [foveal.load(checkpoint, precision="f32", stages=stages) for stages in (2, 1)]
    assert [len(model._engine.graphs.stages) for model in models] == [4, 3]
    assert_same_logits(models, [{"prompt": "Why?", "media": [models[1].encode(film)], "max_tokens": 4}])


def test_each_stage_holds_only_its_own_weights(vlm, folder, tmp_path):
    cli("export", vlm, "-o", tmp_path, "--precision", "f32", "--stages", 2, check=True)
    first, second = (tmp_path.joinpath(f"decoder{name}.onnx.data").stat().st_size for name in ("", ".1"))
    assert first + second == pytest.approx((folder / "decoder.onnx.data").stat().st_size, abs=64)
    assert [json.loads((each / "foveal.json").read_text())["format"] for each in (folder, tmp_path)] == [1, 2]
    assert cli("run", "Hello", "-m", tmp_path, "--device", "cpu,cpu", "--max-tokens", 2).returncode == 0
    assert_refused(cli("run", "Hello", "-m", tmp_path, "--stages", 3), "--stages 2")


@pytest.mark.parametrize(
    ("requested", "default", "placed"),
    [
        ((None, None, 2), ON_CPU, "cpu,cpu"),
        (("cuda", None, 3), ON_CPU, "cuda:0,cuda:1,cuda:2"),
        ((None, None, 2), usual("cuda"), "cuda:0,cuda:1"),
        (("cuda:1", None, 2), ON_CPU, "cuda:1,cuda:1"),
        (("cuda, cuda:0,cpu", "cpu", None), ON_CPU, "cuda:1,cuda:0,cpu with the vision encoder on cpu"),
        ((None, "cuda", None), ON_CPU, "cpu with the vision encoder on cuda:0"),
        ((["qnn", "openvino:GPU.1"], None, 2), ON_CPU, "qnn,openvino:GPU.1"),
    ],
)
def test_where_the_parts_go(requested, default, placed):
    assert str(PlacementOptions.parse(*requested).settled(default)) == placed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stages": 3}, "2 layers"),
        ({"stages": 0}, "stages is 0"),
        ({"stages": 3, "device": "cpu,cpu"}, "3 stages and 2 devices"),
        ({"device": "cpu,"}, "the devices are"),
        ({"device": 0}, "the devices are"),
        ({"tower_device": "tpu"}, "tower_device"),
        ({"device": "cuda,qnn"}, "does not run on cuda"),
        ({"device": "cpu", "target": "cuda"}, "one part of the model on a GPU"),
        ({"stages": 2, "target": "genai", "text_only": True}, "one decoder graph"),
    ],
)
def test_wrong_placements_are_refused(options, words, vlm, tmp_path):
    with pytest.raises(foveal.FovealError, match=words):
        foveal.export(vlm, tmp_path / "out", **options)
