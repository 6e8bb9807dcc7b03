"""The server's answers are the library's, on small random models."""

import base64
import json
import math
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
import torch

import foveal
from benchmarks.traffic import mixed_request
from foveal.media.workers import limits
from foveal.runtime.devices.cpu import InMainMemory
from tests.support.checkpoints import noise
from tests.support.engine import count_work
from tests.support.helpers import assert_refused, cli_process
from tests.support.serving import image, pdf, saved, serving, text_of, until, user, video

LONG = {"max_tokens": 1500, "extra_body": {"ignore_eos": True}}


@pytest.fixture
def served(model):
    with serving(model) as served:
        yield served


@pytest.fixture(scope="module")
def alone(folder):
    return foveal.load(folder, cache_mb=0)


def test_sixteen_clients_with_pictures_of_one_size(served, alone):
    pictures = [noise(60, 40, seed) for seed in range(16)]
    expected = [alone.generate("Hi", [each], max_tokens=20).text for each in pictures]
    assert len(set(expected)) == 16
    with ThreadPoolExecutor(16) as pool:
        for stream in (False, True):  # cold, and from the caches
            answers = pool.map(
                lambda each, s=stream: text_of(served.chat(image(each), "Hi", max_tokens=20, stream=s)),
                pictures,
            )
            assert list(answers) == expected


def test_several_pictures_keep_their_order(served, alone):
    a, b = noise(60, 40), noise(40, 60, 1)
    turns = [user(image(a), "One"), {"role": "assistant", "content": "Yes"}, user(image(b), "Two")]
    for messages in ([user(image(a), image(b), "Hi")], [user(image(b), image(a), "Hi")], turns):
        expected, answer = alone.generate(messages, max_tokens=8), served.chat(messages=messages)
        assert (text_of(answer), answer.usage.prompt_tokens) == (expected.text, expected.prompt_tokens)


def test_a_stream_ends_with_its_usage(served, alone):
    body = {"model": "any", "messages": [user(image(picture := noise(60, 40)), "Hi")], "max_tokens": 3}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *_, last, done = served.http.post("/v1/chat/completions", json=body).text.split("data: ")
    usage, expected = json.loads(last), alone.generate("Hi", [picture], max_tokens=3)
    assert (usage["choices"], done) == ([], "[DONE]\n\n")
    assert usage["usage"]["total_tokens"] == expected.prompt_tokens + len(expected.token_ids)


def test_tools_beside_a_picture_are_never_ignored(served):
    content, tools = (image(noise(60, 40)), "Hi"), [{"type": "function", "function": {"name": "f"}}]
    told = served.chat(*content, tools=tools)
    assert text_of(told) and told.usage.prompt_tokens > served.chat(*content).usage.prompt_tokens
    assert served.chat(*content, tools=tools, tool_choice="required").choices[0].message.tool_calls


def test_every_kind_of_part(qwen, film):
    model, picture = foveal.load(qwen("qwen2_5_vl"), precision="f32"), noise(90, 60)
    seen, document = model.encode(picture), pdf(picture, noise(60, 90, 1))
    pages = list(foveal.prompt.messages.read_pages(document["file"]["file_data"]))
    tensors = {
        "image_embeds": saved(torch.tensor(seen.embeddings)),
        "image_grid_thw": saved(torch.tensor([seen.grid])),
    }
    cases = [
        (video(film), [film], {}),
        (video(film), [film], {"fps": 1, "max_frames": 2}),
        (document, pages, {"max_pixels": 5000}),
        ({"type": "image_embeds", "image_embeds": tensors}, [picture], {}),
    ]
    expected = [model.generate("Hi", media, max_tokens=8, **options) for _, media, options in cases]
    with serving(model) as served:
        for (part, _, options), wanted in zip(cases, expected, strict=True):
            answer = served.chat(part, "Hi", extra_body={"mm_processor_kwargs": options})
            assert (text_of(answer), answer.usage.prompt_tokens) == (wanted.text, wanted.prompt_tokens)


def test_logprobs_are_the_models_own_whole_or_streamed(served, alone):
    options = {"logprobs": True, "top_logprobs": 3, "temperature": 0.7, "seed": 3, "n": 2}
    whole = served.chat("Hi", **options)
    logs = torch.tensor(alone.logits("Hi")).log_softmax(0).topk(3).values
    first = whole.choices[0].logprobs.content[0]
    np.testing.assert_allclose([each.logprob for each in first.top_logprobs], logs, atol=1e-4)
    chunks = [chunk.choices[0] for chunk in served.chat("Hi", **options, stream=True)]
    for choice in whole.choices:
        own = [each for each in chunks if each.index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        entries = [entry for each in own if each.logprobs for entry in each.logprobs.content]
        assert [each.bytes for each in entries] == [each.bytes for each in choice.logprobs.content]
    assert whole.usage.completion_tokens == sum(len(each.logprobs.content) for each in whole.choices)


def test_the_other_ways_to_steer_an_answer(served, model):
    token = model._prompts.tokenizer.token_id("A")
    assert text_of(served.chat("Hi", logit_bias={token: 100})) == "A" * 8
    assert text_of(served.chat("Hi", extra_body={"structured_outputs": {"choice": ["yes", 'n"o']}})) in (
        "yes",
        'n"o',
    )
    assert re.fullmatch(r"a/\d\d", text_of(served.chat("Hi", extra_body={"guided_regex": r"a/\d\d"})))
    closing = {model._prompts.tokenizer.token_id(each): 30 for each in '"}'}
    answer = served.chat("Hi", response_format={"type": "json_object"}, logit_bias=closing, max_tokens=99)
    assert isinstance(json.loads(text_of(answer)), dict)
    assert (
        served.chat(
            "Hi", logit_bias={token: 100}, extra_body={"stop_token_ids": [token]}
        ).usage.completion_tokens
        == 1
    )


def test_what_other_clients_add_changes_nothing(served):
    said = {
        "role": "assistant",
        "content": "Yes",
        "provider_specific_fields": {"refusal": None},
        "function_call": None,
    }
    usual = {
        "min_tokens": 0,
        "skip_special_tokens": True,
        "add_generation_prompt": True,
        "top_k": -1,
        "user": "a",
    }
    usual |= {
        "mm_processor_kwargs": {"do_sample_frames": True},
        "chat_template_kwargs": {"enable_thinking": False},
    }
    plain = served.chat(messages=[user("Hi"), {"role": "assistant", "content": "Yes"}, user("Why?")])
    assert text_of(served.chat(messages=[user("Hi"), said, user("Why?")], extra_body=usual)) == text_of(plain)


def test_completions_take_a_prompt_as_it_is(served, alone):
    create, tokenizer = served.client.completions.create, alone._prompts.tokenizer
    rendered = "<|im_start|>user: Hi<end_of_utterance>\nassistant:"
    prompts = [[rendered, "2 mats"], [tokenizer.encode(rendered), tokenizer.encode("2 mats")]]
    text, ids = (create(model="any", prompt=each, n=2, logprobs=1, temperature=0) for each in prompts)
    assert [each.text for each in text.choices] == [each.text for each in ids.choices]
    assert text.choices[1].text.strip() == alone.generate("Hi", max_tokens=16).text.strip()
    assert text.usage.prompt_tokens == sum(map(len, prompts[1]))
    assert len(text.choices[3].logprobs.token_logprobs) == 16
    stream = create(model="any", prompt="2 mats", echo=True, stream=True, temperature=0)
    assert "".join(each.choices[0].text for each in stream) == "2 mats" + text.choices[2].text
    assert create(model="any", prompt="<image>").usage.prompt_tokens > 3


def test_a_retrievers_routes(retriever):
    model, pictures = foveal.load(retriever(), precision="f32"), [noise(60, 60, seed) for seed in range(3)]
    queries, pages = model.embed_queries(["revenue", "a cat"]), model.embed_pages(pictures)
    scores, documents = foveal.maxsim(queries, pages), [{"content": [image(each)]} for each in pictures]
    with serving(model) as served:

        def post(route, **body):
            return served.client.post(route, body=body, cast_to=object)

        pooled = post("/pooling", input=["revenue", "a cat"], task="token_embed")
        assert [each["data"] for each in pooled["data"]] == [each.tolist() for each in queries]
        (page,) = post(
            "/pooling", messages=[user(image(pictures[1]), "Describe the image.")], encoding_format="base64"
        )["data"]
        assert base64.b64decode(page["data"]) == pages[1].tobytes()
        ranked = post("/rerank", query="a cat", documents=documents, top_n=2)["results"]
        assert [each["index"] for each in ranked] == np.argsort(-scores[1])[:2].tolist()
        assert ranked[0]["relevance_score"] == pytest.approx(scores[1].max())
        paired = post("/score", text_1=["revenue", "a cat"], text_2=documents[:2])["data"]
        assert [each["score"] for each in paired] == pytest.approx([scores[0, 0], scores[1, 1]])
        assert len(post("/pooling", messages=[user(pdf(*pictures))])["data"]) == 3
        with pytest.raises(openai.BadRequestError, match="is a retriever"):
            served.chat("Hi")


class Hold:
    """Stops the tower inside a pass."""

    def __init__(self, model):
        self.entered, self.go, see = threading.Event(), threading.Event(), model._engine.graphs.encode
        model._engine.graphs.encode = lambda feed: self.entered.set() or (self.go.wait(60) and see(feed))


def test_a_stream_moves_during_a_pass_and_a_full_queue_says_when_to_retry(folder):
    hold = Hold(model := foveal.load(folder, max_batch=2))
    with serving(model, max_queue=1) as served, ThreadPoolExecutor(2) as pool:
        stream = served.chat("Hi", stream=True, **LONG)
        waiting = [pool.submit(served.chat, image(noise(40, 40, seed)), "Hi") for seed in range(2)]
        until(lambda: hold.entered.is_set() and served.metric("foveal_sequences_waiting") == 1)
        (job,) = [each for each in model._engine._steps.jobs if each.token_ids]
        so_far = len(job.token_ids)
        until(lambda: len(job.token_ids) > so_far + 3)
        with pytest.raises(openai.RateLimitError) as refused:
            served.chat("Hi")
        assert int(refused.value.response.headers["Retry-After"]) > 0
        assert served.http.get("/health").is_success
        hold.go.set()
        stream.close()
        assert all(text_of(each.result()) for each in waiting)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work_at_any_stage(stream, model):
    hold = Hold(model)
    with serving(model) as served:

        def leave(*content):
            body = {"messages": [user(*content)], "stream": stream, "max_tokens": 1500, "ignore_eos": True}
            with (
                pytest.raises(httpx.ReadTimeout),
                served.http.stream("POST", "/v1/chat/completions", json=body, timeout=0.5) as r,
            ):
                r.read()

        with ThreadPoolExecutor(2) as pool:  # one in the tower, and one queued behind it
            list(pool.map(leave, [image(noise(90, 90, seed)) for seed in range(2)]))
        until(
            lambda: served.metric("foveal_sequences_running") + served.metric("foveal_sequences_waiting") == 0
        )
        assert served.metric("foveal_requests_total", status="499") == 2

        work, extend = count_work(model), model._engine.graphs.run
        hold.go.set()
        hold.go = threading.Event()
        model._engine.graphs.run = lambda *a, **k: (
            (len(work["runs"]) < 3 or hold.go.wait(60)) and extend(*a, **k)
        )
        leave("Hi")
        until(lambda: served.metric("foveal_requests_open") == 0)
        hold.go.set()
        until(lambda: served.metric("foveal_sequences_running") == 0)
        assert (len(work["runs"]), work["passes"]) == (4, 0)
        assert text_of(served.chat("Hi"))


def test_mixed_traffic_gets_no_server_error(served):
    with ThreadPoolExecutor(12) as pool:
        outcomes = list(pool.map(lambda seed: mixed_request(served.http, random.Random(seed)), range(150)))
    assert {kind for kind, _ in outcomes} >= {"cancelled", "malformed", "picture"}
    for kind, status in outcomes:
        assert status in {"malformed": (400, 404), "cancelled": (200, None)}.get(kind, (200,)), kind
    until(lambda: served.metric("foveal_requests_open") + served.metric("foveal_sequences_running") == 0)


def test_the_context_is_planned_to_fit_the_memory(folder, monkeypatch, caplog):
    small = {"max_body_mb": 1, "max_input_pixels": 1000}
    monkeypatch.setattr(limits, "_planned_bytes", math.inf)  # and puts it back afterwards
    monkeypatch.setattr(InMainMemory, "held_bytes", lambda self: 0)
    monkeypatch.setattr(InMainMemory, "free_bytes", lambda self: 70 << 20)
    with serving(foveal.load(folder, max_batch=64, cache_mb=0), **small) as served:
        assert served.client.models.list().data[0].max_model_len == 1024
        assert "The context is limited to 1,024 tokens" in caplog.text
        assert "only 256 MB" in caplog.text and "more memory than is free" in caplog.text
        with pytest.raises(openai.BadRequestError, match="holds 1,024") as refused:
            served.chat("x" * 1100)
        assert refused.value.code == "context_length_exceeded"
        assert (
            served.chat("x" * 990, max_tokens=None, extra_body={"ignore_eos": True}).usage.total_tokens
            == 1025
        )
    with pytest.raises(foveal.FovealError, match="64 requests of 2,000 tokens at once need"):
        foveal.create_app(foveal.load(folder, max_batch=64, cache_mb=0, context=2000), **small)


def test_a_port_in_use_is_reported_before_the_model_is_loaded(served):
    assert_refused(
        cli_process("serve", "-m", "absent/model", "--offline", "--port", served.url.rsplit(":", 1)[1]),
        "Cannot listen",
    )
