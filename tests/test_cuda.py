"""The CUDA target."""

import numpy as np
import onnxruntime
import pytest

import foveal
from foveal.runtime import devices
from tests.checkpoints import noise
from tests.qwen_checkpoints import FAMILIES
from tests.test_engine import REQUESTS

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


@pytest.fixture(params=[pytest.param("gpu", marks=needs_gpu), "cpu provider"])
def load_cuda(request, vlm, monkeypatch, tmp_path):
    """Without a GPU, the CPU provider can still run the f16 graphs that are written for one."""
    if request.param != "gpu":
        monkeypatch.setitem(
            devices.BACKENDS, "cuda", type("HalfCpu", (devices.Cpu,), {"dtype": np.dtype(np.float16)})
        )
    return lambda precision="f16", checkpoint=vlm, **options: foveal.load(
        foveal.export(checkpoint, tmp_path / precision, target="cuda", precision=precision), **options
    )


@pytest.mark.parametrize(("precision", "cosine"), [("f16", 0.9999), ("int8", 0.99), ("int4", 0.8)])
def test_logits_follow_the_cpus_f32(precision, cosine, load_cuda, model):
    models, tokens = (model, load_cuda(precision)), range(50, 60)
    exact, ours = (np.ravel(each._forced("Hello", [noise(80, 50)], {}, tokens)) for each in models)
    assert cosine < exact @ ours / np.linalg.norm(exact) / np.linalg.norm(ours)


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize(("precision", "cosine"), [("f16", 0.999), ("int8", 0.98)])
def test_every_family_follows_the_cpus_f32(kind, precision, cosine, load_cuda, qwen, film):
    models = (foveal.load(qwen(kind), precision="f32"), load_cuda(precision, qwen(kind)))
    exact, ours = (
        np.ravel(each._forced("Hello", [noise(150, 90), film], {}, range(50, 60))) for each in models
    )
    assert cosine < exact @ ours / np.linalg.norm(exact) / np.linalg.norm(ours)


def forced_together(model, requests):
    """Each request's logits, when all run at once and every answer is made to repeat token 50."""
    seen, jobs = [], []
    for request in requests:
        seen.append(rows := [])
        limit = {"max_tokens": request["max_tokens"]}
        jobs.append(
            model._job(request["prompt"], request["media"], limit, lambda x, to=rows: to.append(x) or 50)
        )
        model._engine.submit(jobs[-1])
    model._engine.run_until(lambda: all(job.outcome for job in jobs))
    assert {job.outcome for job in jobs} == {"length"}
    return seen


def test_batches_shared_prefixes_and_growth_change_no_logits(load_cuda):
    """f16 can flip a near tie, so this compares logits: within 0.05, about thirty of its steps."""
    requests = [*REQUESTS[::-1], {"prompt": "x" * 1500, "media": [], "max_tokens": 5}]
    alone = [forced_together(load_cuda(), [each])[0] for each in requests]
    model = load_cuda(max_batch=4)
    for _ in ("cold", "warm"):
        for together, single in zip(forced_together(model, requests), alone, strict=True):
            np.testing.assert_allclose(together, single, rtol=0, atol=0.05)
