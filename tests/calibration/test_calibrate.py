"""`--calibrate`, on small random checkpoints and with few samples."""

import json
from random import Random

import numpy as np
import pytest

import foveal
from foveal.api.batches.fingerprints import model_fingerprint
from foveal.api.settings import LoadSettings
from foveal.calibration import calibrator, layers, pictures, samples
from foveal.manifest import read_manifest
from foveal.runtime.runners.runner import Segment
from tests.support.checkpoints import noise, text_checkpoint
from tests.support.helpers import assert_refused, cli
from tests.support.qwen3_5_checkpoints import DENSE, qwen3_5_checkpoint
from tests.support.remote_checkpoints import SEEING


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    for name, value in {"TOKENS": 100, "BATCH": 2, "_ANSWER_TOKENS": 8}.items():
        monkeypatch.setattr(samples, name, value)


@pytest.fixture
def checkpoint(kind, vlm, qwen, tmp_path):
    if kind == DENSE:
        return qwen3_5_checkpoint(tmp_path / kind)
    return vlm if kind == "idefics3" else qwen(kind)


def test_a_model_follows_f32_more_closely(llama, tmp_path, monkeypatch):
    for name, value in {"TOKENS": 2000, "BATCH": 16, "_ANSWER_TOKENS": 100}.items():
        monkeypatch.setattr(samples, name, value)
    exact, plain, calibrated = (
        np.array(foveal.load(folder)._forced("A cat", [], {}, range(50, 250)))
        for folder in (
            foveal.export(llama, tmp_path / "exact", precision="f32"),
            foveal.export(llama, tmp_path / "plain", precision="int4"),
            foveal.export(llama, tmp_path / "calibrated", precision="int4", calibrate=True),
        )
    )
    # A random model's inputs are hardly correlated, so it gains far less than a trained one.
    assert np.square(calibrated - exact).sum() < 0.9 * np.square(plain - exact).sum()


@pytest.mark.parametrize("kind", [*(each for each in SEEING if "moe" not in each), DENSE])
def test_layer_by_layer_it_computes_what_the_model_does(checkpoint, tmp_path, monkeypatch):
    """The last layer's output for a sample with a picture must give the f32 model's logits."""
    seen = {}

    def round_layers(blueprint, tensors, precision, written, *rest):
        seen.update(sample=written[-1], before=written[-1].embeddings.copy())
        config, names = blueprint.decoder, blueprint.names
        seen["gain"] = (
            tensors.take(f"{names.body}.{names.norm}.weight", config.width).whole() + config.gain_offset
        )
        head = f"{names.head}.weight" if f"{names.head}.weight" in tensors else names.table
        seen["head"] = tensors.take(head, config.vocabulary, config.width).whole()
        return layers.round_layers(blueprint, tensors, precision, written, *rest)

    monkeypatch.setattr(samples, "_TEXT_SHARE", 0)
    monkeypatch.setattr(samples, "TOKENS", 1)
    monkeypatch.setattr(calibrator, "round_layers", round_layers)
    monkeypatch.setattr(pictures, "scene", lambda random: noise(60, 60))
    foveal.export(checkpoint, tmp_path / "folder", precision="int4", calibrate=True)

    sample, graphs = seen["sample"], foveal.load(checkpoint, precision="f32", hico=False)._engine.graphs
    assert sample.is_visual.any()
    graphs.state.start(0)
    exact = graphs.run([Segment(0, len(sample.embeddings), 1)], seen["before"], sample.positions)[0][0]
    ours = seen["head"] @ (sample.embeddings[-1, : graphs.shape.width] * seen["gain"])  # but for a factor
    np.testing.assert_allclose(ours / np.linalg.norm(ours), exact / np.linalg.norm(exact), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"precision": "int8"}, {"target": "cuda"}, {"target": "genai", "text_only": True}, {"stages": 2}],
    ids=str,
)
def test_only_the_values_of_the_decoders_weights_change(options, vlm, tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "scene", lambda random: noise(60, 60))
    plain, calibrated = (
        read_manifest(foveal.export(vlm, tmp_path / str(on), calibrate=on, **{"precision": "int4"} | options))
        for on in (False, True)
    )
    assert plain.files == calibrated.files
    changed = {name for name in plain.files if plain.checksums[name] != calibrated.checksums[name]}
    assert changed == {name for name in plain.files if name.startswith("decoder") and name.endswith(".data")}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["False", "True"]


def test_fixed_shapes_get_the_same_weights(tmp_path):
    checkpoint = text_checkpoint(tmp_path / "checkpoint", intermediate_size=128)
    shapes = {"target": "static", "context_buckets": [128], "batch_sizes": [1]}
    static, usual = (
        foveal.export(checkpoint, tmp_path / name, precision="int4", calibrate=True, **options)
        for name, options in {"static": shapes, "usual": {}}.items()
    )
    assert (static / "decoder.onnx.data").read_bytes() == (usual / "decoder.onnx.data").read_bytes()


def test_it_is_seeded_recorded_and_cached_apart(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_HOME", str(tmp_path / "home"))
    cli(
        "export", llama, "-o", folder := tmp_path / "folder", "--precision", "int4", "--calibrate", check=True
    )
    cached, plain = (foveal.load(llama, precision="int4", calibrate=on)._manifest for on in (True, None))
    assert cached == read_manifest(folder)
    assert cached.checksums != plain.checksums
    assert model_fingerprint(cached, LoadSettings()) != model_fingerprint(plain, LoadSettings())
    assert sorted(each["calibrated"] for each in json.loads(cli("list", "--json").stdout)) == [False, True]
    assert "calibrated      yes" in cli("inspect", folder).stdout
    assert json.loads(cli("inspect", llama, "--calibrate", "--json").stdout)["calibrated"]
    assert_refused(cli("run", "Hi", "-m", folder, "--no-calibrate"), "compiled for calibrate True")


def test_what_cannot_be_calibrated_is_refused_with_the_reason(llama, qwen, retriever, tmp_path):
    for arguments, reason in [
        ([llama, "--precision", "f16"], "the precision is f16"),
        ([retriever("idefics3")], "retriever writes no text"),
        ([qwen("qwen3_vl_moe")], "Each expert"),
        ([llama, "--target", "static"], "multiples of 64"),
    ]:
        assert_refused(cli("export", *arguments, "-o", tmp_path / "folder", "--calibrate"), reason)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("draw", [lambda random, _: pictures.scene(random), pictures.chart, pictures.page])
def test_a_picture_depends_only_on_its_seed(draw):
    first, again, other = (draw(Random(seed), ["some", "words"]).tobytes() for seed in (1, 1, 2))
    assert first == again != other
