"""The official client, against `foveal serve` with the real SmolVLM."""

import json
import math
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest
import torch
from PIL import Image, ImageDraw

import foveal
from tests.support.films import write_film
from tests.support.helpers import ROOT
from tests.support.schemas import SCHEMAS
from tests.support.serving import image, pdf, saved, server_process, text_of, user, video

SIGN = Image.open(ROOT / "examples" / "sign.png").convert("RGB")
WHEN = (image(SIGN), "When does the bakery open?")


@pytest.fixture(scope="module")
def served():
    with server_process("--threads", 1, "--detail", "low", key="secret") as served:
        yield served


def test_a_picture_whole_streamed_and_in_a_later_turn(served):
    first = served.chat(*WHEN, max_tokens=20)
    assert "7" in text_of(first) and first.choices[0].finish_reason == "stop"
    assert first.usage.prompt_tokens > 64 and first.usage.prompt_tokens_details.cached_tokens < 8

    *chunks, last = served.chat(*WHEN, max_tokens=20, stream=True, stream_options={"include_usage": True})
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == text_of(first)
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert last.choices == [] and last.usage.total_tokens == first.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens > 64

    messages = [user(*WHEN), first.choices[0].message, user("What kind of shop is it?")]
    later = served.chat(messages=messages, max_tokens=20)
    assert "bakery" in text_of(later).lower()
    assert later.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_the_manuals_example(served, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "server.md").read_text(), re.DOTALL)[1]
    exec(example.replace("http://127.0.0.1:8000", served.url).replace('"none"', '"secret"'), {})
    assert "bakery" in capsys.readouterr().out.lower()


@pytest.mark.proof
def test_high_detail_is_every_tile(served):
    strip = SIGN.resize((640, 160))
    low, high = (served.chat(image(strip, detail=each), "Read.", max_tokens=1) for each in ("low", "high"))
    assert (high.usage.prompt_tokens - low.usage.prompt_tokens) // 64 == 4


@pytest.mark.proof
def test_a_video_a_pdf_and_embeddings(served, tmp_path):
    film = served.chat(video(write_film(tmp_path / "a.mp4", count=20)), "What is this?")
    assert film.usage.prompt_tokens > 2 * 64 and text_of(film)
    assert "7" in text_of(served.chat(pdf(SIGN), WHEN[1], max_tokens=20))
    rows = foveal.load(threads=1).encode(SIGN, detail="low").embeddings
    part = {"type": "image_embeds", "image_embeds": saved(torch.tensor(rows)[None])}
    assert text_of(served.chat(part, WHEN[1], max_tokens=20)) == text_of(served.chat(*WHEN, max_tokens=20))


def test_choices_seeds_stops_and_limits(served):
    def sampled(seed):
        answer = served.chat("Write a story.", n=3, seed=seed, temperature=1.0)
        return [each.message.content for each in answer.choices]

    assert sampled(1) == sampled(1) != sampled(7) and len(set(sampled(1))) == 3
    whole = text_of(served.chat(*WHEN, max_tokens=20))
    assert text_of(served.chat(*WHEN, stop=["ery op"], stream=True)) == whole[: whole.index("ery op")]
    for limit in ({"max_tokens": 3}, {"max_tokens": None, "max_completion_tokens": 3}):
        cut = served.chat(*WHEN, **limit)
        assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (3, "length")


def test_logprobs(served):
    answer = served.chat(*WHEN, max_tokens=4, logprobs=True, top_logprobs=5)
    entries = answer.choices[0].logprobs.content
    assert b"".join(bytes(each.bytes) for each in entries).decode().strip() == text_of(answer)
    for each in entries:
        assert (each.token, each.logprob) == (each.top_logprobs[0].token, each.top_logprobs[0].logprob)
        assert 0.5 < sum(math.exp(top.logprob) for top in each.top_logprobs) <= 1


def test_a_pydantic_model_through_the_clients_parser(served):
    class Shop(pydantic.BaseModel):
        kind: str = pydantic.Field(max_length=20)
        opens_at_hour: int = pydantic.Field(ge=0, le=23)

    question = user(image(SIGN), "What kind of shop is it, and when does it open? Answer in JSON.")
    answer = served.client.chat.completions.parse(model="any", messages=[question], response_format=Shop)
    assert isinstance(answer.choices[0].message.parsed, Shop)


def test_completions_models_metrics_and_refusals(served):
    answer = served.client.completions.create(model="any", prompt="1, 2, 3, 4,", max_tokens=3)
    assert answer.choices[0].text == " 5,"
    (listed,) = served.client.models.list()
    assert (
        served.client.models.retrieve(listed.id).id == answer.model == "HuggingFaceTB/SmolVLM-256M-Instruct"
    )
    assert served.metric("foveal_requests_total", route="/v1/completions", status="200") == 1
    tools = [{"type": "function", "function": {"name": "clock"}}]
    (choice,) = served.chat("Hi", tools=tools, tool_choice="required", max_tokens=40).choices
    assert choice.message.tool_calls[0].function.name == "clock"
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="guess").models.list()


@pytest.mark.proof
def test_a_hundred_constrained_answers(served):
    def ask(seed):
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMAS[seed % len(SCHEMAS)]}}
        options = {"response_format": form, "temperature": 1.0, "seed": seed, "max_tokens": 200}
        return served.chat(image(SIGN), "Describe the sign in JSON.", **options).choices[0]

    with ThreadPoolExecutor(8) as pool:
        whole = {
            seed: each for seed, each in enumerate(pool.map(ask, range(100))) if each.finish_reason == "stop"
        }
    for seed, each in whole.items():
        jsonschema.validate(json.loads(each.message.content), SCHEMAS[seed % len(SCHEMAS)])
    print(f"{len(whole)} of 100 finished")
    assert len(whole) > 80


@pytest.mark.proof
def test_sixteen_clients_get_what_each_gets_alone():
    def numbered(number):
        ImageDraw.Draw(page := Image.new("RGB", (300, 300), "white")).text(
            (60, 90), str(number), "black", font_size=110
        )
        return page

    def ask(number):
        options = {"max_tokens": 24, "extra_body": {"ignore_eos": True}}
        question = "What number is shown? Answer in a sentence."
        return text_of(served.chat(image(numbered(number), detail="low"), question, **options))

    numbers = range(10, 58, 3)
    with server_process("--precision", "f32", "--cache-mb", "0") as served, ThreadPoolExecutor(16) as pool:
        alone = list(map(ask, numbers))
        assert list(pool.map(ask, numbers)) == alone
    assert [text[:2] for text in alone] == list(map(str, numbers))


def test_sigterm_lets_an_open_stream_finish(served):
    """It comes last, as it ends the server."""
    stream = served.chat(
        "Count.",
        max_tokens=60,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    next(stream)
    served.process.send_signal(signal.SIGTERM)
    assert list(stream)[-1].usage.completion_tokens == 60
    assert served.process.wait(30) == 0
    with pytest.raises(openai.APIConnectionError):
        served.client.models.list()
