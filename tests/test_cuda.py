"""The CUDA path. Most of this needs a GPU."""

import numpy as np
import onnxruntime
import pytest

import foveal
from tests.checkpoints import noise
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


@needs_gpu
@pytest.mark.parametrize(("precision", "cosine"), [("f16", 0.9999), ("int8", 0.99), ("int4", 0.8)])
def test_logits_follow_the_cpus_f32(precision, cosine, vlm, model):
    gpu, tokens = foveal.load(vlm, device="cuda", precision=precision), range(50, 60)
    exact, ours = (np.ravel(each._forced("Hello", [noise(80, 50)], {}, tokens)) for each in (model, gpu))
    assert cosine < exact @ ours / np.linalg.norm(exact) / np.linalg.norm(ours)


@needs_gpu
def test_batches_shared_prefixes_and_growth_change_no_logits(vlm):
    """f16 can flip a near tie, so this compares logits: within 0.05, about thirty of its steps."""

    def first_rows(model, requests):
        seen = [[] for _ in requests]
        jobs = [
            model._job(
                each["prompt"],
                each["media"],
                {"max_tokens": each["max_tokens"]},
                lambda x, s=s: s.append(x) or 50,
            )
            for each, s in zip(requests, seen, strict=True)
        ]
        for job in jobs:
            model._engine.submit(job)
        model._engine.run_until(lambda: all(job.outcome for job in jobs))
        assert all(job.outcome == "length" for job in jobs), [job.outcome for job in jobs]
        return seen

    requests = [*REQUESTS[::-1], {"prompt": "x" * 1500, "media": [], "max_tokens": 5}]
    alone = [first_rows(foveal.load(vlm, device="cuda"), [each])[0] for each in requests]
    model = foveal.load(vlm, device="cuda", max_batch=4)
    for _ in ("cold", "warm"):
        for together, single in zip(first_rows(model, requests), alone, strict=True):
            np.testing.assert_allclose(together, single, rtol=0, atol=0.05)
