"""A video that the client has encoded already, as a `video_embeds` part."""

import numpy as np
import pytest
import torch

import foveal
from tests.support.oracle import Oracle, user_turn
from tests.support.qwen3_5_checkpoints import qwen3_5_checkpoint
from tests.support.qwen_checkpoints import HYPERCLOVAX
from tests.support.remote_checkpoints import QWEN_VL, VIDEOCHAT
from tests.support.serving import saved, serving, user, video


def embeds(rows, **fields):
    return {"type": "video_embeds", "video_embeds": {"video_embeds": saved(torch.as_tensor(rows)), **fields}}


def seen(served, part):
    """The prompt's length, and log-probabilities that move with any of its tokens or positions."""
    answer = served.chat(part, "Hi", max_tokens=1, logprobs=True, top_logprobs=5)
    top = answer.choices[0].logprobs.content[0].top_logprobs
    return [answer.usage.prompt_tokens, *(each.logprob for each in top)]


def refusal(served, *parts):
    response = served.http.post("/v1/chat/completions", json={"messages": [user(*parts, "Hi")]})
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    "kind",
    [
        "idefics3",
        "qwen2_vl",
        *(
            pytest.param(each, marks=pytest.mark.proof)
            for each in ("qwen2_5_vl", "qwen3_vl", "qwen3_5", HYPERCLOVAX, VIDEOCHAT)
        ),
    ],
)
def test_it_gives_what_the_video_gives(kind, qwen, vlm, film, tmp_path):
    own = {"idefics3": lambda: vlm, "qwen3_5": lambda: qwen3_5_checkpoint(tmp_path)}
    model = foveal.load(own.get(kind, lambda: qwen(kind))(), precision="f32")
    encoded = model.encode(film)
    rows, grid = encoded.embeddings.copy(), saved(torch.tensor([encoded.grid]))
    with serving(model) as served:
        expected = pytest.approx(seen(served, video(film)), abs=1e-5)
        timing = {"timestamps": encoded.times, "duration": encoded.duration}
        assert seen(served, embeds(rows, video_grid_thw=grid, **timing)) == expected
        assert seen(served, embeds(rows[::-1].copy(), video_grid_thw=grid, **timing)) != expected
        if encoded.grid[1:] == (1, 1):
            assert seen(served, embeds(rows.reshape(encoded.grid[0], -1, 64), **timing)) == expected
        if kind == "qwen2_vl":
            assert seen(served, embeds(rows, video_grid_thw=grid)) == expected
        else:
            assert "the times of its frames" in refusal(served, embeds(rows, video_grid_thw=grid))


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_vllms_fields_as_transformers_computes_them(kind, qwen, film):
    oracle, model = Oracle(qwen(kind)), foveal.load(qwen(kind), precision="f32")
    inputs, encoded = oracle.inputs([user_turn("Hi", videos=[film])]), model.encode(film)
    if kind == "qwen2_5_vl":
        field, value = "second_per_grid_ts", np.array(inputs["second_per_grid_ts"].tolist())
    else:
        frames = [round(each * 10) for each in encoded.times]
        field, value = "timestamps", np.array([oracle.processor._calculate_timestamps(frames, 10, 2)])
    with torch.no_grad():
        top = oracle.model(**inputs).logits[0, -1].log_softmax(0).topk(5).values.tolist()
    expected = pytest.approx([inputs["input_ids"].shape[1], *top], abs=1e-3)
    rows, grid = encoded.embeddings.copy(), inputs["video_grid_thw"].tolist()
    with serving(model) as served:
        for spelled in (saved(torch.tensor(value).float()), value.tolist()):
            assert seen(served, embeds(rows, video_grid_thw=grid, **{field: spelled})) == expected
        assert seen(served, embeds(rows, video_grid_thw=grid, **{field: (3 * value).tolist()})) != expected
        assert "the times of its frames" in refusal(served, embeds(rows, video_grid_thw=grid))


def test_a_wrong_part_is_refused(model):
    rows, timed = torch.zeros(2, 4, 64), {"duration": 2}
    with serving(model, max_media=2) as served:
        for part, words in [
            ({"type": "video_embeds", "video_embeds": "bm8gdGVuc29y"}, "not one dense tensor"),
            ({"type": "video_embeds", "video_embeds": None, "uuid": "a"}, "video_embeds"),
            (embeds(torch.zeros(1).expand(1 << 20, 1 << 14)), "repeats its values"),
            (embeds(torch.zeros(2, 5, 64), **timed), "shaped (8, 64), not (10, 64)"),
            (embeds(torch.zeros(0, 4, 64), **timed), "three whole numbers"),
            (embeds(torch.tensor(1.0), **timed), "shaped"),
            (embeds(rows * torch.nan, **timed), "NaN"),
            (embeds(rows, video_grid_thw=[2, 2, 1], **timed), "has no grid (2, 2, 1)"),
            (embeds(rows, video_grid_thw=[[2, 1, 1], [2, 1, 1]], **timed), "for one image or video"),
            (embeds(rows, video_grid_thw=saved(torch.tensor([torch.inf, 1, 1])), **timed), "whole numbers"),
            (embeds(rows, video_grid_thw=[10**12, 1, 1], **timed), "limit of 20,000 frames"),
            (embeds(rows, timestamps=saved(torch.arange(30_000))), "limit of 20,000 frames"),
            (embeds(rows, timestamps=[0, 1, 2]), "over 3 frames"),
            (embeds(rows, timestamps=[]), "one or more times"),
            (embeds(rows, timestamps=[1, 0]), "earliest first"),
            (embeds(rows, timestamps=[-1, 0]), "greater than or equal to 0"),
            (embeds(rows, timestamps=saved(torch.tensor([0, torch.nan]))), "times"),
            (embeds(rows, second_per_grid_ts=0), "above 0"),
            (embeds(rows, second_per_grid_ts=1e300), "less than or equal"),
            (embeds(rows, second_per_grid_ts=1, **timed), "keep one"),
            (embeds(rows, fps=2), "fps"),
            (embeds(torch.zeros(600, 4, 64), **timed), "context holds"),
        ]:
            assert words in refusal(served, part)
        assert "--max-media" in refusal(served, *[embeds(rows, **timed)] * 3)
        assert served.chat(embeds(rows.bfloat16(), **timed), "Hi")


@pytest.mark.proof
def test_a_model_that_takes_no_video_refuses_it(llama, qwen):
    for checkpoint, words in [(llama, "reads only text"), (qwen(QWEN_VL), "takes no video")]:
        with serving(foveal.load(checkpoint, precision="f32")) as served:
            assert words in refusal(served, embeds(torch.zeros(4, 64), duration=1))
