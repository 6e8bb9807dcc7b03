"""Chats with a small Qwen3.5 under the published templates. Its recurrent state cannot be cut, so a turn
skips the past only if a snapshot lies where the template makes its prompt part from the last one.
"""

from functools import cache
from itertools import pairwise

import pytest
import transformers as hf

import foveal
from foveal.frontend.frontend import Frontend
from tests.support.checkpoints import CONTROLS, copy, noise
from tests.support.dictation import dictate
from tests.support.helpers import PUBLISHED, cli, needs_published
from tests.support.qwen3_5_checkpoints import qwen3_5_checkpoint
from tests.support.serving import image, serving, user

pytestmark = needs_published

TEMPLATES = ["Qwen3.5-0.8B", "Qwen3.6-27B", "Qwen3.8-27B"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
TURN_START = CONTROLS.index("<|im_start|>")
PICTURE = noise(200, 130)
TOOLS = [{"type": "function", "function": {"name": "zoom", "parameters": {"type": "object"}}}]
CALL = "<tool_call>\n<function=zoom>\n<parameter=times>\n2\n</parameter>\n</function>\n</tool_call>"
ANSWER, THOUGHT = "A cat sat on the mat.", "Let me look.\n</think>\n\n"


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """Gives a compiled folder with a published template, and transformers' tokenizer for it."""
    plain = qwen3_5_checkpoint(tmp_path_factory.mktemp("plain"), text={"max_position_embeddings": 4096})
    tokenizer = hf.AutoTokenizer.from_pretrained(plain)
    tokenizer.add_tokens(TAGS)
    tokenizer.save_pretrained(plain)

    @cache
    def folder(name):
        checkpoint = copy(plain, tmp_path_factory.mktemp("taught") / name)
        (checkpoint / "chat_template.jinja").write_text(
            (PUBLISHED / name / "chat_template.jinja").read_text()
        )
        return foveal.export(checkpoint, checkpoint.parent / "folder", precision="f32"), tokenizer

    return folder


@pytest.fixture
def jobs(monkeypatch):
    """Collects the job of every request, whichever front it comes through."""
    made, make = [], Frontend.jobs

    def recorded(frontend, *arguments):
        (job,) = make(frontend, *arguments)
        text = frontend.prompts.tokenizer.decode(job.prompt.token_ids)
        job.follows_a_call = text.rfind("</tool_response>") > text.rfind("corner")
        made.append(job)
        return [job]

    monkeypatch.setattr(Frontend, "jobs", recorded)
    return made


def answer_start(job):
    """Where the assistant's turn starts in its prompt."""
    return max(at for at, token in enumerate(job.prompt.token_ids) if token == TURN_START)


def assert_skips_the_past(jobs):
    """No request reads the last question again, nor anything before it."""
    assert len(jobs) >= 5
    question = jobs[0]
    for before, job in pairwise(jobs):
        question = question if before.follows_a_call else before
        assert job.reused > answer_start(before if job.follows_a_call else question)


def converse(ask, say, calls=0):
    """Five turns about a picture. In the second, the model first calls a tool `calls` times."""
    messages = []
    for turn in range(5):
        messages.append(user(*[image(PICTURE)] * (turn == 0), f"What is in corner {turn}?"))
        for _ in range(calls * (turn == 1)):
            say(CALL)
            messages.append(said := ask(messages))
            messages.append({"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "Fur."})
        say(ANSWER)
        messages.append(said := ask(messages))
        assert said["content"] == ANSWER
    return messages


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_python(name, thinking, taught, jobs, monkeypatch):
    folder, tokenizer = taught(name)
    with foveal.load(folder) as model:
        converse(
            lambda messages: model.generate(messages, thinking=thinking, tools=TOOLS).message,
            lambda text: dictate(monkeypatch, tokenizer, THOUGHT * thinking + text),
            calls=1,
        )
        assert_skips_the_past(jobs)
        other = model.generate([user(image(PICTURE), "How old is it?")], thinking=thinking, tools=TOOLS)
    assert other.cached_tokens > jobs[-1].prompt.spans[0].rows[-1]


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_chat_command(name, thinking, taught, jobs, monkeypatch, tmp_path):
    folder, tokenizer = taught(name)
    PICTURE.save(path := tmp_path / "picture.png")
    dictate(monkeypatch, tokenizer, THOUGHT * thinking + ANSWER)
    questions = "".join(f"What is in corner {turn}?\n" for turn in range(5))
    cli(
        "chat", path, "-m", folder, "--thinking" if thinking else "--no-thinking", input=questions, check=True
    )
    assert_skips_the_past(jobs)


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_client_that_sends_no_reasoning_back(name, thinking, taught, jobs, monkeypatch):
    folder, tokenizer = taught(name)
    cached = []

    def ask(messages):
        switches = {"chat_template_kwargs": {"enable_thinking": thinking}}
        response = served.chat(messages=messages, tools=TOOLS, max_tokens=200, extra_body=switches)
        cached.append(response.usage.prompt_tokens_details.cached_tokens)
        return response.choices[0].message.model_dump(include={"role", "content", "tool_calls"})

    with serving(foveal.load(folder)) as served:
        converse(ask, lambda text: dictate(monkeypatch, tokenizer, THOUGHT * thinking + text), calls=2)
        assert_skips_the_past(jobs)
        ask([user(image(PICTURE), "How old is it?")])
    assert cached == [job.reused for job in jobs]
    assert cached[-1] > jobs[-1].prompt.spans[0].rows[-1]


def test_a_chat_that_arrives_in_the_middle_of_its_calls(taught, jobs, monkeypatch):
    """No earlier request has left a snapshot at the question, where the next question parts from it."""
    folder, tokenizer = taught("Qwen3.6-27B")
    dictate(monkeypatch, tokenizer, THOUGHT + ANSWER)
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "zoom"}}]}
    result = user(image(noise(70, 70)), "Fur.") | {"role": "tool"}
    messages = [user(image(PICTURE), "What is it?"), call, result]
    with foveal.load(folder) as model:
        said = model.generate(messages).message
        later = model.generate([*messages, said, user("And?")])
    skipped = tokenizer.decode(jobs[-1].prompt.token_ids[: later.cached_tokens])
    assert skipped.endswith("What is it?<|im_end|>\n<|im_start|>assistant\n")


def test_boxes_in_the_reasoning_are_drafts(taught, monkeypatch):
    folder, tokenizer = taught("Qwen3.6-27B")
    draft, final = (f'{{"bbox_2d": [0, 0, {edge}, {edge}]}}' for edge in (100, 500))
    with foveal.load(folder) as model:
        for text, boxes in [(f"Is it {draft}?</think>{final}", [(0, 0, 100, 65)]), (f"Is it {draft}", [])]:
            dictate(monkeypatch, tokenizer, text)
            assert [each.xyxy for each in model.generate("Find it.", [PICTURE]).boxes] == boxes


def test_a_small_cache_keeps_the_picture_and_the_question_through_many_calls(taught, jobs, monkeypatch):
    folder, tokenizer = taught("Qwen3.6-27B")
    with foveal.load(folder, max_batch=1) as model:
        converse(
            lambda messages: model.generate(messages, tools=TOOLS).message,
            lambda text: dictate(monkeypatch, tokenizer, THOUGHT + text),
            calls=4,
        )
        assert_skips_the_past(jobs)
        other = model.generate([user(image(PICTURE), "How old is it?")], tools=TOOLS)
    assert other.cached_tokens > jobs[-1].prompt.spans[0].rows[-1]
