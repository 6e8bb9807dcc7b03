"""The CUDA target."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import foveal
from foveal.runtime import devices
from tests.support.checkpoints import copy, edit_json, edit_tensors, noise
from tests.support.engine import REQUESTS, forced_together
from tests.support.qwen_checkpoints import FAMILIES, qwen_checkpoint
from tests.support.remote_checkpoints import QWEN_VL, VIDEOCHAT, WRITERS, group_neighbours
from tests.support.stand_in_gpu import StandIn

HAS_CUDA = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
needs_gpu = pytest.mark.skipif(not HAS_CUDA, reason="needs an NVIDIA GPU and the cuda extra")


@pytest.mark.skipif(HAS_CUDA, reason="this machine has CUDA")
def test_an_absent_device_names_the_extra(vlm, tmp_path):
    for model in (vlm, foveal.export(vlm, tmp_path, target="cuda")):
        with pytest.raises(foveal.FovealError, match=r"foveal\[cuda\]"):
            foveal.load(model, device="cuda")


def test_f32_is_refused(vlm, tmp_path):
    with pytest.raises(foveal.FovealError, match="no f32 attention"):
        foveal.export(vlm, tmp_path, target="cuda", precision="f32")


def test_experts_that_the_kernel_cannot_take_are_refused(qwen, tmp_path):
    with pytest.raises(foveal.ModelError, match="multiples of 64"):
        foveal.export(qwen("qwen3_vl_moe"), tmp_path, target="cuda", precision="int8")


@pytest.fixture(params=[pytest.param("gpu", marks=needs_gpu), "cpu provider"])
def load_cuda(request, vlm, monkeypatch, tmp_path):
    """Without a GPU, the CPU provider can still run the f16 graphs that are written for one."""
    if request.param != "gpu":
        monkeypatch.setitem(devices.BACKENDS, "cuda", StandIn)
    return lambda precision="f16", checkpoint=vlm, **options: foveal.load(
        foveal.export(checkpoint, tmp_path / precision, target="cuda", precision=precision), **options
    )


def likeness(models, media):
    """The cosine between two models' logits over ten steps."""
    exact, ours = (np.ravel(each._forced("Hello", media, {}, range(50, 60))) for each in models)
    return exact @ ours / np.linalg.norm(exact) / np.linalg.norm(ours)


@pytest.mark.parametrize(("precision", "cosine"), [("f16", 0.9999), ("int8", 0.99), ("int4", 0.8)])
def test_logits_follow_the_cpus_f32(precision, cosine, load_cuda, model):
    assert cosine < likeness([model, load_cuda(precision)], [noise(80, 50)])


@pytest.mark.parametrize("kind", [*FAMILIES, *WRITERS])
@pytest.mark.parametrize(
    ("precision", "cosine"),
    [
        ("f16", 0.999),
        *(pytest.param(*each, marks=pytest.mark.proof) for each in [("int8", 0.98), ("int4", 0.8)]),
    ],
)
def test_every_family_follows_the_cpus_f32(kind, precision, cosine, load_cuda, qwen, film, tmp_path):
    checkpoint = qwen(kind)
    if kind == "qwen3_vl_moe":
        checkpoint = qwen_checkpoint(tmp_path / kind, kind, text={"moe_intermediate_size": 128})
    elif kind == VIDEOCHAT:
        edit_tensors(checkpoint := copy(checkpoint, tmp_path / kind), group_neighbours)
    models = (foveal.load(checkpoint, precision="f32"), load_cuda(precision, checkpoint))
    assert cosine < likeness(models, [noise(150, 90), noise(50, 90) if kind == QWEN_VL else film])


def test_an_earlier_export_with_a_wrong_tower_gets_a_warning(load_cuda, qwen, tmp_path, caplog):
    load_cuda("f16", qwen("qwen3_vl"))
    assert "Export it again" not in caplog.text
    edit_json(tmp_path / "f16" / "foveal.json", edition=...)
    foveal.load(tmp_path / "f16")
    assert "Export it again" in caplog.text


def test_hico_and_text_only_follow_the_cpus_f32(load_cuda, qwen, film, tmp_path):
    checkpoint = copy(qwen(VIDEOCHAT), tmp_path / "checkpoint")
    stages = {"llm_compress_layer_list": [1, 3], "llm_image_token_ratio_list": [1, 0.75, 0.25]}
    edit_json(
        checkpoint / "config.json", mm_llm_compress=True, llm_compress_type="uniform0_attention", **stages
    )
    exact = foveal.load(checkpoint, precision="f32")
    assert likeness([exact, load_cuda("f16", checkpoint)], [exact.encode(film)]) > 0.999
    text_only = foveal.export(checkpoint, tmp_path / "text", target="cuda", text_only=True)
    assert likeness([exact, foveal.load(text_only)], []) > 0.9999


def test_batches_shared_prefixes_and_growth_change_no_logits(load_cuda):
    """f16 can flip a near tie, so this compares logits: within 0.05, about thirty of its steps."""
    requests = [*REQUESTS[::-1], {"prompt": "x" * 1500, "media": [], "max_tokens": 5}]
    alone = [forced_together(load_cuda(), [each])[0] for each in requests]
    model = load_cuda(max_batch=4)
    for _ in ("cold", "warm"):
        for together, single in zip(forced_together(model, requests), alone, strict=True):
            np.testing.assert_allclose(together, single, rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("device", "tower"), [("cuda:0,cuda:0", None), ("cuda,cpu", None), ("cpu,cuda", "cuda"), ("cuda", "cpu")]
)
def test_stages_and_the_tower_on_devices_of_their_own(device, tower, load_cuda, qwen, film):
    placed = foveal.load(qwen("qwen3_vl"), precision="f16", device=device, tower_device=tower)
    assert likeness([foveal.load(qwen("qwen3_vl"), precision="f32"), placed], [noise(150, 90), film]) > 0.999


@needs_gpu
def test_more_stages_than_gpus_are_refused(vlm):
    with pytest.raises(foveal.FovealError, match="There is no cuda:99"):
        foveal.load(vlm, device="cuda:0,cuda:99")


@pytest.mark.parametrize("precision", ["f16", "int4"])
def test_a_tower_that_overflows_goes_on_in_f32(precision, load_cuda, qwen, tmp_path, caplog):
    def enlarge(tensors):
        for name in tensors:
            if "visual.blocks.2.mlp" in name and name.endswith("weight"):
                tensors[name] *= 100

    edit_tensors(checkpoint := copy(qwen("qwen2_5_vl"), tmp_path / "checkpoint"), enlarge)
    exact = foveal.load(checkpoint, precision="f32").encode(noise(150, 90)).embeddings
    ours = load_cuda(precision, checkpoint).encode(noise(150, 90)).embeddings
    assert caplog.text.count("it runs in f32") == 1
    assert np.linalg.norm(ours - exact) < (0.01 if precision == "f16" else 0.1) * np.linalg.norm(exact)


def test_features_and_embeddings_stay_on_the_gpu(load_cuda):
    engine = (model := load_cuda())._engine
    model.generate("Why?", [noise(80, 50)], max_tokens=2)
    (features,) = engine.vision_cache._features.values()
    assert features.device.id == engine.graphs.embed([5, 6]).device.id == 0


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", QWEN_VL])
def test_recorded_steps_equal_plain_ones_among_prompts_and_threads(kind, load_cuda, qwen, monkeypatch):
    """The long prompt moves the KV memory while the others decode."""

    def answers(model):
        def forced(length):
            return np.array(model._forced(chr(97 + length % 26) * length, [], {}, range(50, 90)))

        with ThreadPoolExecutor(5) as pool:
            return np.array(list(pool.map(forced, [5, 60, 200, 31, 1500, 9, 77, 400])))

    recorded = answers(model := foveal.load(qwen(kind), device="cuda"))
    assert model._engine.graphs.stages[0]._recordings._by_size
    monkeypatch.setenv("FOVEAL_CUDA_GRAPHS", "off")
    plain = answers(model := foveal.load(qwen(kind), device="cuda"))
    assert model._engine.graphs.stages[0]._recordings is None
    errors = np.linalg.norm(recorded - plain, axis=-1) / np.linalg.norm(plain, axis=-1)
    assert np.median(errors, axis=1).max() < 0.01  # the median, as f16 can send a token to another expert


@needs_gpu
@pytest.mark.parametrize("kind", [*FAMILIES, *WRITERS])
def test_a_real_gpus_recordings_pass_their_check(kind, qwen, caplog):
    model = foveal.load(qwen(kind), device="cuda")
    forced_together(model, [{"prompt": "Why?" * n, "media": [], "max_tokens": 9} for n in (1, 20, 90)])
    assert "without CUDA graphs" not in caplog.text
    assert model._engine.graphs.stages[0]._recordings._by_size


@needs_gpu
@pytest.mark.parametrize(("switch", "enabled"), [("on", "1"), ("off", "0")])
def test_the_switch_reaches_a_real_session(switch, enabled, vlm, monkeypatch):
    monkeypatch.setenv("FOVEAL_CUDA_GRAPHS", switch)
    model = foveal.load(vlm, device="cuda")
    options = model._engine.graphs.stages[0]._session.get_provider_options()
    assert options["CUDAExecutionProvider"]["enable_cuda_graph"] == enabled


@needs_gpu
def test_closing_empties_cupys_pool(vlm):
    import cupy

    gc.collect()
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    before = pool.total_bytes()
    with foveal.load(vlm, device="cuda") as model:
        model.generate("Why?", [noise(80, 50)], max_tokens=4)
        assert pool.total_bytes() > before
    assert pool.total_bytes() <= before


@needs_gpu
def test_closing_models_spoils_no_recording_on_another_thread(vlm, caplog):
    def use_and_close(_):
        with foveal.load(vlm, device="cuda") as model:
            return model.generate("Why?", max_tokens=4, temperature=0).token_ids

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use_and_close, range(16))) == [use_and_close(0)] * 16
    assert "without CUDA graphs" not in caplog.text
