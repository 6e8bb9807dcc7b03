"""What `foveal inspect` foretells is what a run then takes."""

import json

import pytest

import foveal
from foveal.cli.main import app
from foveal.runtime import devices, footprint
from tests.support.checkpoints import copy, edit_json, noise
from tests.support.engine import count_work
from tests.support.helpers import assert_refused, built, cli
from tests.support.oracle import Oracle, user_turn
from tests.support.oversized import blank_tiff
from tests.support.picture_files import saved


def inspect(*arguments):
    result = cli("inspect", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_checkpoint_and_its_folder_agree(vlm, folder):
    checkpoint, compiled = inspect(vlm, "--precision", "f32"), inspect(folder)
    assert (checkpoint["family"], checkpoint["decoder"]["layers"]) == ("idefics3", 2)
    for name in ("precision", "decoder", "tower", "inputs"):
        assert checkpoint[name] == compiled[name]
    assert checkpoint["parameters"] == compiled["parameters"] == Oracle(vlm).model.num_parameters()
    assert checkpoint["memory"]["estimated_mb"] == compiled["memory"]["estimated_mb"]
    assert "tile=32" in cli("inspect", folder).stdout


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_the_visual_tokens_of_files(kind, qwen, film, tmp_path):
    noise(200, 130).save(picture := tmp_path / "picture.png")
    oracle = Oracle(qwen(kind))
    ids = oracle.inputs([user_turn("Why?", [noise(200, 130)], [film])], fps=3)["input_ids"][0].tolist()
    expected = [ids.count(oracle.processor.image_token_id), ids.count(oracle.processor.video_token_id)]
    media = inspect(qwen(kind), picture, film, "--fps", 3)["media"]
    assert [(each["kind"], each["visual_tokens"]) for each in media] == [
        ("image", expected[0]),
        ("video", expected[1]),
    ]
    assert media[1]["duration_s"] == 3.7


def test_a_file_is_refused_exactly_when_a_run_refuses_it(model, folder, tmp_path):
    jpeg, pages = saved(noise(64, 64), "JPEG"), saved(noise(64, 64), "TIFF", append_images=[noise(64, 64)])
    path = tmp_path / "medium"
    for data in (jpeg[:-500], saved(noise(64, 64))[:-500], pages[:-500]):
        path.write_bytes(data)
        with pytest.raises(foveal.MediaError) as by_run:
            model.generate("What?", [path], max_tokens=1)
        with pytest.raises(foveal.MediaError) as by_inspect:
            app(["inspect", str(folder), str(path)], standalone_mode=False)
        assert str(by_inspect.value) == str(by_run.value)
    path.write_bytes(jpeg[:-2])
    model.generate("What?", [path], max_tokens=1)
    app(["inspect", str(folder), str(path)], standalone_mode=False)


def test_a_file_past_the_context_is_counted_with_a_warning(folder, tmp_path, caplog):
    (path := tmp_path / "long.tif").write_bytes(blank_tiff(100))
    app(["inspect", str(folder), str(path), "--context", "64"], standalone_mode=False)
    assert "the context holds 64, so foveal run will refuse it" in caplog.text


def test_the_estimate_follows_the_context_and_the_pixels(qwen, tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_KERNELS", "off")  # so that the cache is f32 on every machine
    checkpoint = copy(qwen("qwen2_vl", first_release=True), tmp_path / "long")
    edit_json(checkpoint / "config.json", max_position_embeddings=1 << 30)
    whole = inspect(checkpoint)["memory"]
    assert whole["kv_cache_mb"] == 1024 * 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, their size
    short, sharp = (
        inspect(checkpoint, "--context", 1 << 16, *more)["memory"] for more in ([], ["--max-pixels", 10**7])
    )
    assert short["kv_cache_mb"] == 32
    assert sharp["tower_mb"] > short["tower_mb"] + 50
    assert_refused(cli("inspect", checkpoint, "--measure"), "Lower --context")
    assert_refused(cli("inspect", checkpoint, "--context", 1 << 31), "context is")


def test_measuring(qwen):
    memory = inspect(qwen("qwen3_vl"), "--measure", "--context", 600)["memory"]
    assert memory["context"] == 600
    assert memory["measured_mb"] > memory["weights_mb"] + memory["kv_cache_mb"]


def test_measuring_a_text_only_model_with_three_axes(qwen, tmp_path):
    folder = foveal.export(qwen("qwen2_5_vl"), tmp_path / "text", text_only=True)
    assert inspect(folder, "--measure", "--context", 64)["memory"]["measured_mb"] > 0


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_the_estimate_for_blocks_is_what_they_take(precision, llama, tmp_path, monkeypatch):
    shapes = {"context_buckets": 128, "batch_sizes": 1}
    folder = foveal.export(llama, tmp_path / "static", precision=precision, target="static", **shapes)
    asked, real = [], footprint.request_footprint
    monkeypatch.setattr(footprint, "request_footprint", lambda *given: asked.append(given[3]) or real(*given))
    app(["inspect", str(folder)], standalone_mode=False)
    with foveal.load(folder) as model:
        assert asked == [model._engine.graphs.state.token_bytes]


def test_a_request_that_cannot_fit_is_refused_before_any_work(qwen, monkeypatch):
    model, picture = foveal.load(qwen("qwen2_vl")), noise(1000, 1000)
    work = count_work(model)
    monkeypatch.setattr(devices.cpu, "available_bytes", lambda: 5 << 20)
    monkeypatch.setattr(devices.Cpu, "held_bytes", lambda self: 0)
    with pytest.raises(
        foveal.RequestError, match=r"needs about \d+ MB of memory; 5 MB are free.*--max-pixels"
    ):
        model.generate("Why?", [picture], max_pixels=10**6)
    with pytest.raises(foveal.RequestError, match="5 MB are free"):
        model.encode(picture, max_pixels=10**6)
    assert work == {"passes": 0, "runs": []}
    assert model.generate("Why?", [picture], max_tokens=2).token_ids


def test_an_answer_ends_where_the_memory_does(qwen, monkeypatch, caplog):
    model = foveal.load(qwen("qwen2_vl"))
    monkeypatch.setattr(model._engine.budget, "bytes_on", lambda _: 700_000)
    fits = model._job("Why?", [], {"max_tokens": 10**6})._max_tokens
    assert 64 < fits < 700_000 / model._engine.graphs.state.token_bytes
    assert f"an answer of {fits} tokens" in caplog.text


def test_the_largest_request_can_be_a_video(qwen, tmp_path):
    checkpoint = copy(qwen("qwen2_vl", first_release=True), tmp_path / "sharp video")
    edit_json(checkpoint / "config.json", max_position_embeddings=1 << 16)
    before = inspect(checkpoint)["memory"]["tower_mb"]
    (checkpoint / "video_preprocessor_config.json").write_text(json.dumps({"max_pixels": 10**7}))
    assert inspect(checkpoint)["memory"]["tower_mb"] > before + 50


def test_a_lower_context_bounds_a_request(qwen):
    model = foveal.load(qwen("qwen2_vl"), context=40)
    prompt = len(built(model, "Why?").token_ids)
    assert len(model.generate("Why?", max_tokens=99).token_ids) == 40 - prompt + 1
    with pytest.raises(foveal.ContextError, match="holds 40"):
        model.generate("Why?", [noise(200, 200)])
