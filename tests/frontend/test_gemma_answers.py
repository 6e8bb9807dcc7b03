"""Reasoning and tool calls with Gemma 4's published templates, on a small Llama whose tokens are dictated."""

import json
from functools import cache
from types import SimpleNamespace

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.cli.serving.utils import get_response_template

import foveal
from tests.support.checkpoints import copy, edit_json
from tests.support.dictation import dictate
from tests.support.gemma_decoders import gemma_decoder
from tests.support.gemma_tokenizers import GEMMA_3, GEMMA_4, gemma_style_tokenizer, reference_ids
from tests.support.helpers import cli, needs_published, prompt_ids
from tests.support.serving import serving

pytestmark = needs_published

QUESTION = {"role": "user", "content": "Weather?"}
THOUGHT = "<|channel>thought\nI need it.\n<channel|>"


class Place(pydantic.BaseModel):
    floor: int = pydantic.Field(ge=0, le=9)


class Trip(pydantic.BaseModel):
    stops: list[Place]
    city: str = pydantic.Field(max_length=8)
    note: str | None = None


TOOLS = [{"type": "function", "function": {"name": "plan", "parameters": Trip.model_json_schema()}}]
TRIP = {"city": '12\n"é🙂', "note": None, "stops": [{"floor": 3}]}
CALL = '<|tool_call>call:plan{city:<|"|>12\n"é🙂<|"|>,note:null,stops:[{floor:3}]}<tool_call|>'


@pytest.fixture(scope="module")
def taught(llama, tmp_path_factory):
    """Gives a model with a published template, its tokenizer and its checkpoint."""

    @cache
    def load(name=GEMMA_4[0]):
        checkpoint = copy(llama, tmp_path_factory.mktemp("taught") / name)
        tokenizer = gemma_style_tokenizer(name)
        tokenizer.save_pretrained(checkpoint)
        ends = tokenizer.convert_tokens_to_ids(["<eos>", "<turn|>"])
        edit_json(checkpoint / "generation_config.json", eos_token_id=ends)
        return foveal.load(checkpoint, precision="f32"), tokenizer, checkpoint

    return load


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """A small Gemma 4 with the template that ends a prompt with an empty channel, and its tokenizer."""
    checkpoint = gemma_decoder(tmp_path_factory.mktemp("windowed"), "sharing", eos_token_id=1)
    tokenizer = gemma_style_tokenizer(GEMMA_4[1])
    tokenizer.save_pretrained(checkpoint)
    return foveal.load(checkpoint, precision="f32"), tokenizer


def arguments_of(answer):
    return [json.loads(each["function"]["arguments"]) for each in answer.tool_calls]


def dictate_ids(monkeypatch, ids):
    dictate(monkeypatch, SimpleNamespace(encode=lambda *_, **__: ids, eos_token_id=1, decode=str), "")


def written_by_the_template(model, tokenizer, arguments):
    """The tokens of a call in a prompt, where the control tokens that its arguments quote are spelt out."""
    said = {"role": "assistant", "tool_calls": [{"function": {"name": "plan", "arguments": arguments}}]}
    ids = prompt_ids(model, [QUESTION, said])
    return ids[ids.index(tokenizer.convert_tokens_to_ids("<|tool_call>")) :]


@pytest.mark.parametrize("name", GEMMA_4)
def test_a_call_and_its_result(name, taught, monkeypatch):
    model, tokenizer, _ = taught(name)
    options = {"tools": TOOLS, "thinking": True}
    # The checkpoint does not list the last of these tokens as one that ends an answer.
    prompts = dictate(monkeypatch, tokenizer, f"{THOUGHT}{CALL}<|tool_response>made up")
    with model.stream([QUESTION], **options) as stream:
        deltas, answer = list(stream.deltas()), stream.answer
    assert (answer.text, answer.reasoning, answer.content) == (THOUGHT + CALL, "I need it.", "")
    assert arguments_of(answer) == [TRIP] and answer.finish_reason == "tool_calls"
    assert "".join(each.reasoning for each in deltas) == answer.reasoning
    assert [each.tool_calls for each in deltas if each.tool_calls] == [answer.tool_calls]
    first = prompts[0] + answer.token_ids

    result = {"role": "tool", "tool_call_id": answer.tool_calls[0]["id"], "content": "Sunny"}
    messages = [QUESTION, answer.message, result]
    prompts = dictate(monkeypatch, tokenizer, "Good.\n<channel|>It is sunny.<turn|>")  # the prompt opens it
    answer = model.generate(messages, **options)
    assert (answer.reasoning, answer.content, answer.finish_reason) == ("Good.", "It is sunny.", "stop")
    assert prompts[0] == reference_ids(tokenizer, messages, tools=TOOLS, enable_thinking=True)
    assert prompts[0][: len(first)] == first


def arguments_with(keys, words):
    strings = st.lists(st.sampled_from(words), max_size=4).map("".join)
    scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    values = st.recursive(
        strings | scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=4
    )
    return st.dictionaries(keys, values, max_size=3)


WORDS = [*'a1 \n"\\:,{}[]é🙂', "null", "b:"]


@settings(max_examples=30)
@given(arguments_with(st.text("aB_1", min_size=1, max_size=3), WORDS))
def test_a_call_is_read_as_transformers_reads_it(taught, arguments):
    model, tokenizer, _ = taught()
    ids = written_by_the_template(model, tokenizer, arguments)
    response_template = get_response_template(tokenizer, SimpleNamespace(model_type="gemma4"))
    (theirs,) = tokenizer.parse_response(ids, response_template, prefix="")["tool_calls"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        dictate_ids(monkeypatch, ids)
        (ours,) = arguments_of(model.generate("Hi", tools=TOOLS))
    assert ours == theirs["function"]["arguments"] == arguments


@settings(max_examples=30)
@given(
    arguments_with(
        st.sampled_from(["a", "a b", "x-é.1"]), [*WORDS[:3], '<|"|>', "<tool_call|>", "<|channel>"]
    ),
    st.sampled_from([None, True, False]),
)
def test_a_call_that_quotes_tags_comes_back_whole(taught, arguments, skip):
    model, tokenizer, _ = taught()
    with pytest.MonkeyPatch.context() as monkeypatch:
        dictate_ids(monkeypatch, written_by_the_template(model, tokenizer, arguments))
        # The stop string never comes, but makes the stream hold back the end of each tag.
        with model.stream("Hi", tools=TOOLS, stop="|>!", skip_special_tokens=skip) as stream:
            (streamed,) = (each for each in stream.deltas() if each.tool_calls)
            ours = arguments_of(stream.answer)
    assert json.dumps(ours, sort_keys=True) == json.dumps([arguments], sort_keys=True)
    assert streamed.tool_calls == stream.answer.tool_calls


@pytest.mark.parametrize("thought", ["", THOUGHT, THOUGHT.removesuffix("<channel|>")])
def test_a_forced_call_comes_after_any_reasoning(thought, taught, monkeypatch):
    model, tokenizer, _ = taught()
    options = {"tools": TOOLS, "tool_choice": "plan", "thinking": True}
    dictate(monkeypatch, tokenizer, thought + CALL)
    answer = model.generate("Hi", **options)
    assert (answer.reasoning, answer.content, arguments_of(answer)) == (thought and "I need it.", "", [TRIP])
    for wrong in ("Yes", CALL.replace("3", "30")):
        dictate(monkeypatch, tokenizer, thought + wrong)
        with pytest.raises(foveal.FovealError, match="the grammar rules out"):
            model.generate("Hi", **options)


def test_a_schema_starts_after_the_reasoning(taught, monkeypatch):
    model, tokenizer, _ = taught()
    dictate(monkeypatch, tokenizer, '<|channel>thought\nNot </think> {.<channel|>{"floor": 2}')
    answer = model.generate("Hi", schema=Place, thinking=True)
    assert (answer.reasoning, answer.content, answer.parsed) == (
        "Not </think> {.",
        '{"floor": 2}',
        Place(floor=2),
    )
    cut = model.generate("Hi", schema=Place, thinking=True, max_tokens=11)
    assert (cut.reasoning, cut.content, cut.parsed, cut.finish_reason) == ("Not", "", None, "length")
    with pytest.raises(foveal.FovealError, match=r"rules out '<\|channel>'"):
        model.generate("Hi", schema=Place)


def test_an_answer_under_a_schema_is_parsed_unless_it_is_a_call(taught, monkeypatch):
    model, tokenizer, _ = taught()
    for text, parsed in [('{"floor": 2}', Place(floor=2)), (CALL, None)]:
        dictate(monkeypatch, tokenizer, THOUGHT + text)
        answer = model.generate("Hi", tools=TOOLS, schema=Place, thinking=True)
        assert (answer.parsed, len(answer.tool_calls)) == (parsed, parsed is None)


def test_gemma_3_has_schemas_and_described_tools_but_no_thinking(taught):
    model = taught(GEMMA_3)[0]
    assert isinstance(model.generate("Hi", schema=Place, temperature=2, seed=0).parsed, Place)
    tools = [{"type": "function", "function": {"name": "clock"}}]
    assert model.generate("Hi", tools=tools, tool_choice="required").finish_reason == "tool_calls"
    with pytest.raises(foveal.RequestError, match="no switch for thinking"):
        model.generate("Hi", thinking=True)


def test_the_server(taught, monkeypatch):
    model, tokenizer, _ = taught(GEMMA_4[1])
    prompts = dictate(monkeypatch, tokenizer, f"{THOUGHT}Wait 🙂{CALL}{CALL}<|tool_response>")
    asked = {"model": "any", "messages": [QUESTION], "tools": TOOLS, "reasoning_effort": "low"}
    with serving(model) as served:
        completions = served.client.chat.completions
        with completions.stream(**asked) as stream:
            streamed = stream.get_final_completion()
        for (choice,) in (completions.create(**asked).choices, streamed.choices):
            message = choice.message
            assert (message.reasoning, message.content) == ("I need it.", "Wait 🙂")
            assert [json.loads(each.function.arguments) for each in message.tool_calls] == [TRIP, TRIP]
            assert choice.finish_reason == "tool_calls"

        said = completions.create(**asked).choices[0].message.model_dump(exclude_none=True)
        results = [
            {"role": "tool", "tool_call_id": each["id"], "content": "Sun"} for each in said["tool_calls"]
        ]
        served.chat(messages=(messages := [QUESTION, said, *results]), tools=TOOLS)
        assert prompts[-1] == reference_ids(tokenizer, messages, tools=TOOLS)

        dictate(monkeypatch, tokenizer, THOUGHT + CALL)
        strict = {"tools": [openai.pydantic_function_tool(Trip, name="plan")], "tool_choice": "required"}
        (call,) = completions.parse(**asked | strict).choices[0].message.tool_calls
        assert call.function.parsed_arguments == Trip(**TRIP)


def test_the_commands(taught, monkeypatch, tmp_path):
    _, tokenizer, checkpoint = taught()
    flags = ["-m", checkpoint, "--precision", "f32", "--thinking"]
    prompts = dictate(monkeypatch, tokenizer, THOUGHT + "Yes")
    assert cli("chat", *flags, input="Weather?\nWeather?\n").stdout == f"{THOUGHT}Yes\n" * 2
    messages = [QUESTION, {"role": "assistant", "content": "Yes"}, QUESTION]
    assert prompts[-1] == reference_ids(tokenizer, messages, enable_thinking=True)

    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    dictate(monkeypatch, tokenizer, THOUGHT + CALL)
    printed = json.loads(cli("run", "Hi", *flags, "--tools", tools, "--json").stdout)
    assert (printed["reasoning"], printed["content"]) == ("I need it.", "")
    assert [json.loads(each["function"]["arguments"]) for each in printed["tool_calls"]] == [TRIP]


@pytest.mark.parametrize("thinking", [False, True])
def test_windowed_layers_resume_after_the_last_question(thinking, windowed, monkeypatch):
    """The answers are longer than the window, so only a snapshot lets a request skip the earlier turns."""
    model, tokenizer = windowed
    messages, lengths = [], []
    for turn in range(3):
        messages.append({"role": "user", "content": f"Weather on day {turn}?"})
        for text in (CALL, CALL, "It will be sunny from morning to night."):
            is_open = thinking and messages[-1]["role"] == "tool"
            thought = THOUGHT.removeprefix("<|channel>thought\n" * is_open) * thinking
            prompts = dictate(monkeypatch, tokenizer, thought + text)
            answer = model.generate(messages, tools=TOOLS, thinking=thinking, max_tokens=200)
            prompt = tokenizer.decode(prompts[0])
            if lengths:
                assert answer.cached_tokens >= lengths[-1]
            if messages[-1]["role"] == "user":
                lengths.append(len(tokenizer.encode(prompt[: prompt.rindex("<|turn>model")])))
            messages.append(answer.message)
            messages += [
                {"role": "tool", "tool_call_id": each["id"], "content": "Sun"} for each in answer.tool_calls
            ]
    assert len(messages) == 18
