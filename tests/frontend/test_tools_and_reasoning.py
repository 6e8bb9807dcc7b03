"""Reasoning and tool calls with Qwen3.5's published templates, on a small model whose tokens are dictated."""

import json
from enum import StrEnum
from functools import cache

import jsonschema
import openai
import pydantic
import pytest
import transformers as hf

import foveal
from tests.support.checkpoints import copy
from tests.support.dictation import dictate
from tests.support.helpers import PUBLISHED, cli, needs_published
from tests.support.serving import serving

pytestmark = needs_published

QUESTION = {"role": "user", "content": "Weather?"}


class Unit(StrEnum):
    METRE = "m"
    MILE = "mi"


class Place(pydantic.BaseModel, extra="forbid"):
    floor: int = pydantic.Field(ge=0, le=9)


class Trip(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=6)
    unit: Unit
    note: str | None = pydantic.Field(None, min_length=1, max_length=4)
    stops: list[Place] = pydantic.Field([], max_length=2)
    fast: bool = False


def tool(parameters, name="plan"):
    return {"type": "function", "function": {"name": name, "description": "Plans.", "parameters": parameters}}


TOOLS = [tool(Trip.model_json_schema())]
TRIP = {"city": "12\n<é", "unit": "mi", "note": None, "stops": [{"floor": 3}], "fast": True}


@pytest.fixture(scope="module")
def taught(llama, tmp_path_factory):
    """Gives a model with a published template, its tokenizer and its checkpoint."""

    @cache
    def load(name="Qwen3.8-27B", special=False):
        checkpoint = copy(llama, tmp_path_factory.mktemp("taught") / name)
        tokenizer = hf.AutoTokenizer.from_pretrained(llama)
        tokenizer.chat_template = (PUBLISHED / name / "chat_template.jinja").read_text()
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=special)
        tokenizer.save_pretrained(checkpoint)
        return foveal.load(checkpoint, precision="f32"), tokenizer, checkpoint

    return load


def ids_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def as_the_template_writes(tokenizer, arguments):
    said = {"role": "assistant", "content": "", "tool_calls": [{"name": "plan", "arguments": arguments}]}
    text = tokenizer.apply_chat_template([QUESTION, said], tokenize=False)
    return text[text.index("<tool_call>") : text.rindex("<|im_end|>")]


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3.8-27B"])
def test_a_call_and_its_result(name, taught, monkeypatch):
    model, tokenizer, _ = taught(name)
    text = f"I need it.\n</think>\n\nOne moment.\n\n{as_the_template_writes(tokenizer, TRIP)}"
    prompts = dictate(monkeypatch, tokenizer, text)
    with model.stream([QUESTION], tools=TOOLS) as stream:
        deltas, answer = list(stream.deltas()), stream.answer
    assert (answer.text, answer.reasoning, answer.content) == (text, "I need it.", "One moment.")
    (call,) = answer.tool_calls
    assert json.loads(call["function"]["arguments"]) == TRIP and answer.finish_reason == "tool_calls"
    assert "".join(each.reasoning for each in deltas) == answer.reasoning
    assert [each.tool_calls for each in deltas if each.tool_calls] == [answer.tool_calls]

    result = {"role": "tool", "tool_call_id": call["id"], "content": "Sunny"}
    model.generate([QUESTION, answer.message, result], tools=TOOLS, max_tokens=1)
    said = answer.message | {"tool_calls": [{"name": "plan", "arguments": TRIP}]}
    assert prompts[-1] == ids_of(tokenizer, [QUESTION, said, result], tools=TOOLS)
    assert prompts[-1][: len(prompts[0]) + len(answer.token_ids)] == prompts[0] + answer.token_ids


def test_a_forced_call_may_be_written_as_the_template_writes_it(taught, monkeypatch):
    model, tokenizer, _ = taught()
    for arguments in (TRIP, {"city": "", "unit": "m"}):
        dictate(monkeypatch, tokenizer, f"So.\n</think>\n\n{as_the_template_writes(tokenizer, arguments)}")
        answer = model.generate([QUESTION], tools=TOOLS, tool_choice="plan")
        assert json.loads(answer.tool_calls[0]["function"]["arguments"]) == arguments
        assert (answer.reasoning, answer.content) == ("So.", "")
    for wrong in ({"unit": "m"}, TRIP | {"city": "1234567"}, TRIP | {"unit": "km"}, TRIP | {"fast": 1}):
        dictate(monkeypatch, tokenizer, as_the_template_writes(tokenizer, wrong))
        with pytest.raises(foveal.FovealError, match="the grammar rules out"):
            model.generate([QUESTION], tools=TOOLS, tool_choice="required", thinking=False)


def one_argument(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"], "additionalProperties": False}


def test_a_forced_string_of_any_length_ends_only_at_its_tag(taught, monkeypatch):
    model, tokenizer, _ = taught()
    arguments = {"x": "\nif a </b>:\n    </function> </param\n"}
    dictate(monkeypatch, tokenizer, as_the_template_writes(tokenizer, arguments))
    answer = model.generate(
        "Hi", tools=[tool(one_argument({"type": "string"}))], tool_choice="plan", thinking=False
    )
    assert json.loads(answer.tool_calls[0]["function"]["arguments"]) == arguments


@pytest.mark.parametrize(
    ("parameters", "start"),
    [
        (Trip.model_json_schema(), "<function=plan>"),
        (one_argument({"type": ["string", "null"], "maxLength": 4}), "<function=plan>"),
        (one_argument({"enum": ["1", "12", None]}), "<function=plan>"),
        (None, "<function=plan>"),
        (one_argument({"type": "string", "pattern": "^[a-c]{2}$"}), '{"name"'),
        (one_argument({"enum": ["1", 1, True]}), '{"name"'),
    ],
    ids=["model", "nullable", "enum", "no arguments", "pattern", "mixed types"],
)
def test_any_forced_call_fits_its_schema(parameters, start, taught):
    options = {"tool_choice": "required", "thinking": False, "temperature": 3, "seed": 0, "n": 4}
    first = taught()[0].generate([QUESTION], tools=[tool(parameters)], **options)
    for answer in (first, *first.alternatives):
        assert answer.text.lstrip().startswith(f"<tool_call>\n{start}")
        (call,) = answer.tool_calls
        jsonschema.validate(json.loads(call["function"]["arguments"]), parameters or {"const": {}})


def test_an_answer_under_a_schema_is_parsed_unless_it_is_a_call(taught, monkeypatch):
    model, tokenizer, _ = taught()
    for text, parsed in [('{"floor": 2}', Place(floor=2)), (as_the_template_writes(tokenizer, TRIP), None)]:
        dictate(monkeypatch, tokenizer, text)
        answer = model.generate([QUESTION], tools=TOOLS, schema=Place, thinking=False)
        assert (answer.parsed, len(answer.tool_calls)) == (parsed, parsed is None)


def test_reasoning_is_found_even_if_its_tags_are_skipped(taught, monkeypatch):
    model, tokenizer, _ = taught(special=True)
    dictate(monkeypatch, tokenizer, "So.</think>Yes")
    with model.stream("Hi", skip_special_tokens=True) as stream:
        assert list(stream) == [tokenizer.decode([each]) for each in tokenizer.encode("So.Yes")]
        assert (stream.answer.text, stream.answer.reasoning, stream.answer.content) == (
            "So.Yes",
            "So.",
            "Yes",
        )


def test_the_server_hands_the_template_its_switches(taught, monkeypatch):
    model, tokenizer, _ = taught()
    prompts = dictate(monkeypatch, tokenizer, "So.</think>Yes")
    messages = [QUESTION, {"role": "assistant", "content": "Sun.", "reasoning_content": "Hm."}, QUESTION]
    with serving(model) as served:
        for switches in (
            {},
            {"preserve_thinking": False},
            {"reasoning_effort": "low"},
            {"enable_thinking": False},
        ):
            served.chat(messages=messages, extra_body={"chat_template_kwargs": switches})
            assert prompts[-1] == ids_of(tokenizer, messages, **switches)
        served.chat(messages=messages, reasoning_effort="medium")
        assert prompts[-1] == ids_of(tokenizer, messages, reasoning_effort="medium")
        with pytest.raises(openai.BadRequestError, match="Supported types are xhigh"):
            served.chat(messages=messages, reasoning_effort="high")
    assert len({tuple(each) for each in prompts}) == 5


def test_the_commands(taught, monkeypatch, tmp_path):
    _, tokenizer, checkpoint = taught()
    flags = ["-m", checkpoint, "--precision", "f32"]
    prompts = dictate(monkeypatch, tokenizer, "So.\n</think>\n\nYes")
    assert cli("chat", *flags, input="Weather?\nWeather?\n").stdout == "So.\n</think>\n\nYes\n" * 2
    said = {"role": "assistant", "content": "Yes", "reasoning_content": "So."}
    assert prompts[-1] == ids_of(tokenizer, [QUESTION, said, QUESTION])

    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    dictate(monkeypatch, tokenizer, "So.</think>" + as_the_template_writes(tokenizer, {"unit": "m"}) * 2)
    printed = json.loads(
        cli("run", "Hi", *flags, "--tools", tools, "--no-parallel-tool-calls", "--json").stdout
    )
    assert (printed["reasoning"], printed["content"], printed["finish_reason"]) == ("So.", "", "tool_calls")
    assert [json.loads(each["function"]["arguments"]) for each in printed["tool_calls"]] == [{"unit": "m"}]
