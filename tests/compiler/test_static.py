"""Fixed shapes give what the dynamic graphs give, whichever bucket is chosen."""

import json
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest

import foveal
from foveal.runtime import kernels
from foveal.runtime.devices import Cpu
from tests.support.checkpoints import copy, edit_json, edit_tensors, noise, text_checkpoint
from tests.support.engine import forced_together
from tests.support.helpers import assert_refused, cli
from tests.support.qwen_checkpoints import FAMILIES
from tests.support.remote_checkpoints import QWEN_VL, VIDEOCHAT, WRITERS, group_neighbours
from tests.support.verification import verify

KINDS = ["idefics3", *FAMILIES, *WRITERS]
SMALL = {"context_buckets": [128, 1152], "prefill_chunk": 32, "batch_sizes": [1, 3]}
# Of 64, 68, 144 and 148 patches for Qwen: both sides of a boundary, in squares and in strips.
GRIDS = [(4, 4), (17, 1), (2, 8), (6, 6), (1, 37)]
VISION = [64, 144, 1200]


@pytest.fixture(scope="module")
def checkpoints(vlm, llama, qwen, tmp_path_factory):
    @cache
    def checkpoint(kind):
        if kind == VIDEOCHAT:  # or rounding changes which tokens are merged
            edit_tensors(grouped := copy(qwen(kind), tmp_path_factory.mktemp(kind) / kind), group_neighbours)
            return grouped
        return {"idefics3": vlm, "llama": llama}.get(kind) or qwen(kind)

    return checkpoint


@pytest.fixture(scope="module")
def static(checkpoints, tmp_path_factory):
    @cache
    def folder(kind, precision="f32"):
        buckets = {"vision_buckets": VISION} if kind in FAMILIES else {}
        place = tmp_path_factory.mktemp("static")
        return foveal.export(
            checkpoints(kind), place, target="static", precision=precision, **SMALL, **buckets
        )

    return folder


def forced(model, prompt, media=(), steps=4, **options):
    return np.array(model._forced(prompt, media, options, range(50, 50 + steps)))


def assert_equal(models, *request, **options):
    np.testing.assert_allclose(*(forced(each, *request, **options) for each in models), rtol=0, atol=1e-3)


def watched(monkeypatch):
    """The files of the graphs that run from now on."""
    ran, call = [], Cpu.call

    def noted(self, session, feed):
        ran.append(str(session._model_path).rpartition("/")[2])
        return call(self, session, feed)

    monkeypatch.setattr(Cpu, "call", noted)
    return ran


@pytest.mark.parametrize("kind", KINDS)
def test_static_equals_dynamic(kind, checkpoints, static, film):
    models = [foveal.load(static(kind)), foveal.load(checkpoints(kind), precision="f32")]
    assert_equal(models, "What is this?", [noise(150, 90)])
    assert_equal(models, "And these?", [noise(60, 120, 1), noise(100, 100, 2)])
    if kind != QWEN_VL:
        assert_equal(models, "What happens?", [film])
    assert_equal(models, "x" * 300)  # Qwen-VL takes another rotary base, and scales its queries


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_side_of_a_vision_boundary_takes_the_smallest_bucket(kind, checkpoints, static, monkeypatch):
    models = [foveal.load(static(kind)), foveal.load(checkpoints(kind), precision="f32")]
    unit, ran = models[0]._prompts.vision.inputs.unit, watched(monkeypatch)
    for across, down in [*GRIDS, (18, 15)]:  # the last has its queries in two pieces
        assert_equal(models, "Why?", [noise(across * unit, down * unit)], steps=1, max_pixels=10**6)
    buckets = [
        int(name.split(".")[1]) for name in ran if name.startswith("vision.") and name != "vision.onnx"
    ]
    assert buckets == [64, 144, 64, 144, 1200, 1200]


def test_each_side_of_a_chunk_a_block_a_context_and_a_partition(checkpoints, static, monkeypatch):
    models = [foveal.load(static("qwen3_vl")), foveal.load(checkpoints("qwen3_vl"), precision="f32")]
    frame, ran = models[1].generate("x", max_tokens=1).prompt_tokens - 1, watched(monkeypatch)
    for letter, tokens in zip("abcdefghij", [31, 32, 33, 34, 63, 127, 129, 1023, 1026, 1149], strict=True):
        ran.clear()
        assert_equal(models, letter * (tokens - frame))
        steps = [name for name in ran if name.startswith("decoder.")][-3:]
        assert steps == [f"decoder.decode.1.{128 if tokens + at <= 128 else 1152}.onnx" for at in (1, 2, 3)]


@pytest.mark.parametrize("precision", ["f32", "int8"])
def test_batches_and_shared_blocks_change_no_result(precision, static, monkeypatch):
    common = "The same long beginning. " * 4
    requests = [
        {
            "prompt": common + "abc" * index,
            "media": [noise(70, 50)] * (index % 2),
            "max_tokens": 12 + 3 * index,
        }
        for index in (4, 0, 2, 1, 3)
    ]
    folder = static("qwen2_5_vl", precision)
    alone = [forced_together(foveal.load(folder, max_batch=1), [each])[0] for each in requests]
    model, ran = foveal.load(folder), watched(monkeypatch)
    for _ in ("cold", "warm"):
        for together, single in zip(forced_together(model, requests), alone, strict=True):
            np.testing.assert_allclose(together, single, rtol=0, atol=1e-3)
    assert {"decoder.decode.1.1152.onnx", "decoder.decode.3.1152.onnx"} <= {
        name.removesuffix(".kernels3") for name in ran
    }


@pytest.mark.parametrize("build", ["off", *kernels.runnable()[:1]])
def test_padding_changes_no_quantised_result(build, checkpoints, static, monkeypatch, tmp_path):
    monkeypatch.setenv("FOVEAL_KERNELS", build)
    roomy = foveal.export(checkpoints("qwen2_5_vl"), tmp_path, target="static", vision_buckets=400, **SMALL)
    tight, padded = (
        foveal.load(each).encode(noise(112, 112)) for each in (static("qwen2_5_vl", "int8"), roomy)
    )
    np.testing.assert_allclose(tight.embeddings, padded.embeddings, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_every_value_has_a_fixed_shape_and_the_manifest_says_which(kind, static, tmp_path):
    folder = static(kind, "int8")
    settings = json.loads((folder / "foveal.json").read_text())["graphs"]
    assert set(settings) == {path.name for path in folder.glob("*.onnx")}
    for name, own in settings.items():
        graph = onnx.load(folder / name, load_external_data=False).graph
        dimensions = [d for each in (*graph.input, *graph.output) for d in each.type.tensor_type.shape.dim]
        assert all(each.dim_value > 0 for each in dimensions), name
        assert not {node.op_type for node in graph.node} & {"Shape", "NonZero", "Range", "If", "Loop", "Scan"}
        shapes = {each.name: [d.dim_value for d in each.type.tensor_type.shape.dim] for each in graph.input}
        if own["context"]:
            assert shapes["block_table"] == [own["batch"], own["context"] // 64]
            assert [each.name for each in graph.output] == ["entries", "logits"]  # and never the cache


def test_nothing_is_compiled_after_loading(static, film, monkeypatch):
    model = foveal.load(static("qwen2_vl"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", None)
    requests = [{"prompt": "x" * 200, "media": [film]}, {"prompt": "Why?", "media": [noise(300, 300)]}]
    assert all(answer.token_ids for _, answer in model.batch(requests, max_tokens=3, max_pixels=10**5))


def test_input_past_the_largest_bucket_names_the_flag(static):
    model = foveal.load(static("qwen2_vl"))
    for ask in (model.encode, lambda picture, **options: model.generate("Why?", [picture], **options)):
        with pytest.raises(foveal.RequestError, match=r"1,204 patches.*1,200.*--vision-buckets"):
            ask(noise(28 * 43, 28 * 7), max_pixels=10**6)
    with pytest.raises(foveal.ContextError, match=r"holds 1,152.*--context-buckets"):
        model.generate("x" * 1200)
    answer = model.generate("x" * 1120, max_tokens=100, temperature=0, stop=[])
    assert (answer.finish_reason, answer.prompt_tokens + len(answer.token_ids)) == ("length", 1153)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"vision_buckets": [66]}, "multiples of 4"),
        ({"vision_buckets": "64,,x"}, "vision_buckets"),
        ({"vision_buckets": []}, "vision_buckets"),
        ({"context_buckets": [1000]}, "multiple of 64"),
        ({"batch_sizes": 0}, "batch_sizes"),
        ({"prefill_chunk": 64, "target": "cpu"}, "--target static"),
        ({"device": "cuda"}, "does not run on cuda"),
    ],
)
def test_wrong_shapes_are_refused(options, words, qwen, tmp_path):
    with pytest.raises(foveal.FovealError, match=words):
        foveal.export(qwen("qwen2_vl"), tmp_path / "out", **{"target": "static", **options})
    assert not (tmp_path / "out").exists()


def test_hico_and_prompt_lookup_are_refused(qwen, static, tmp_path):
    checkpoint = copy(qwen(VIDEOCHAT), tmp_path / "checkpoint")
    drops = {"llm_compress_layer_list": [1], "llm_image_token_ratio_list": [1, 0.5]}
    edit_json(checkpoint / "config.json", mm_llm_compress=True, llm_compress_type="uniform", **drops)
    with pytest.raises(foveal.ModelError, match="--no-hico"):
        foveal.export(checkpoint, tmp_path / "out", target="static")
    with pytest.raises(foveal.RequestError, match="cannot use prompt lookup"):
        foveal.load(static("qwen2_vl"), prompt_lookup=True)


def test_text_models_and_text_only(checkpoints, static, tmp_path):
    assert_equal([foveal.load(static("llama")), foveal.load(checkpoints("llama"), precision="f32")], "x" * 70)
    qwen2 = text_checkpoint(tmp_path / "qwen2", "qwen2")
    fixed = foveal.export(qwen2, tmp_path / "fixed", target="static", precision="f32", **SMALL)
    assert_equal([foveal.load(fixed), foveal.load(qwen2, precision="f32")], "x" * 70)
    checkpoint = checkpoints("qwen3_vl")
    alone = foveal.export(
        checkpoint, tmp_path / "alone", target="static", precision="f32", text_only=True, stages=2
    )
    assert_equal([foveal.load(alone), foveal.load(checkpoint, precision="f32")], "x" * 200)


def test_the_commands_take_a_static_folder(qwen, tmp_path):
    shapes = ["--vision-buckets", "256,64", "--context-buckets", "256", "--batch-sizes", "1"]
    cli("export", qwen("qwen2_vl"), "-o", tmp_path / "out", "--target", "static", *shapes, check=True)
    facts = json.loads(cli("inspect", tmp_path / "out", "--json", "--measure", check=True).stdout)
    assert (facts["buckets"]["vision_buckets"], facts["memory"]["context"]) == ([64, 256], 256)
    noise(600, 600).save(tmp_path / "large.png")
    refused = cli("run", "Why?", tmp_path / "large.png", "-m", tmp_path / "out", "--max-pixels", 90_000)
    assert_refused(refused, "--vision-buckets")


@pytest.mark.parametrize(
    "damage", [{"graphs": {}}, {"buckets": {}}, {"placement": {"stages": [], "tower": {"device": "cpu"}}}]
)
def test_a_manifest_that_disagrees_with_itself_is_refused(damage, static, tmp_path):
    edit_json(copy(static("llama"), tmp_path / "folder") / "foveal.json", **damage)
    with pytest.raises(foveal.ModelError, match="is damaged"):
        foveal.load(tmp_path / "folder")


def test_verify_skips_the_cases_that_no_bucket_holds(qwen, tmp_path):
    folder = foveal.export(
        qwen("qwen3_vl"), tmp_path, target="static", vision_buckets=100, context_buckets=320
    )
    report = verify(folder, qwen("qwen3_vl"))
    assert (bool(report.skipped), report.first_difference) == (True, None)
