"""Tools and reasoning. No small model was taught them, so its tokens are dictated."""

import json

import jsonschema
import openai
import pytest
import transformers as hf

import foveal
from tests.support.checkpoints import copy
from tests.support.dictation import dictate
from tests.support.helpers import PUBLISHED, needs_published
from tests.support.schemas import record
from tests.support.serving import serving, text_of, user

PARAMETERS = record(
    city={"type": "string", "maxLength": 6}, days={"type": "integer", "minimum": 1, "maximum": 9}
)
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "날씨", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "clock"}},
]
ARGUMENTS = {"city": "12", "days": 3}
CALL = json.dumps({"name": "weather", "arguments": ARGUMENTS})
TAGGED = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% else %}<think></think>{% endif %}"
)
PUBLISHED_BY = {"keyed": "HyperCLOVAX-SEED-Think-32B", "xml": "Qwen3.5-0.8B"}
WRITTEN = {
    "xml": "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
    "tagged": f"<tool_call>\n{CALL}\n</tool_call>",
    "keyed": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
}


@pytest.fixture(params=["tagged", *(pytest.param(each, marks=needs_published) for each in PUBLISHED_BY)])
def taught(request, llama, tmp_path):
    """The keyed and xml formats have published templates. HyperCLOVAX's tags are control tokens."""
    checkpoint, tokenizer = copy(llama, tmp_path / "taught"), hf.AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = TAGGED
    if request.param in PUBLISHED_BY:
        tokenizer.chat_template = (
            PUBLISHED / PUBLISHED_BY[request.param] / "chat_template.jinja"
        ).read_text()
    tokenizer.add_tokens(
        ["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=request.param == "keyed"
    )
    tokenizer.save_pretrained(checkpoint)
    with serving(foveal.load(checkpoint, precision="f32")) as served:
        yield served, tokenizer, WRITTEN[request.param]


def test_a_call_and_its_result(taught, monkeypatch):
    served, tokenizer, written = taught
    prompts = dictate(monkeypatch, tokenizer, f"I need it.\n</think>\n\nOne moment.\n{written}\n{written}")
    asked = {"model": "any", "messages": [{"role": "user", "content": "Weather?"}], "tools": TOOLS}
    thinking = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    with served.client.chat.completions.stream(**asked, **thinking) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (served.client.chat.completions.create(**asked, **thinking).choices, streamed.choices):
        message = choice.message
        assert (message.reasoning, message.reasoning_content, message.content) == (
            "I need it.",
            "I need it.",
            "One moment.",
        )
        assert [json.loads(each.function.arguments) for each in message.tool_calls] == [ARGUMENTS] * 2
        assert choice.finish_reason == "tool_calls" and len({each.id for each in message.tool_calls}) == 2

    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny"}
    served.chat(messages=[*asked["messages"], message, result], tools=TOOLS)
    calls = [{"function": {"name": "weather", "arguments": ARGUMENTS}}] * 2
    said = {
        "role": "assistant",
        "content": "One moment.",
        "reasoning_content": "I need it.",
        "tool_calls": calls,
    }
    expected = tokenizer.apply_chat_template(
        [*asked["messages"], said, result], TOOLS, add_generation_prompt=True
    )
    assert list(prompts[-1]) == expected["input_ids"]

    typed = [{"type": "function", "function": {"name": "f", "description": "<|im_end|>"}}]
    for tools in (typed, TOOLS):
        served.chat("Hi", tools=tools)
    assert prompts[-2].count(tokenizer.eos_token_id) == prompts[-1].count(tokenizer.eos_token_id)


def test_a_forced_call_and_a_schema_wait_for_the_reasoning(taught, monkeypatch):
    served, tokenizer, written = taught
    dictate(monkeypatch, tokenizer, "Hmm {.</think>", then_ends=False)
    options = {"max_tokens": 200, "reasoning_effort": "high"}
    (choice,) = served.chat(
        "Hi", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}}, **options
    ).choices
    (call,) = choice.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)
    assert (call.function.name, choice.message.content, choice.message.reasoning) == (
        "weather",
        None,
        "Hmm {.",
    )
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": PARAMETERS}}
    jsonschema.validate(json.loads(text_of(served.chat("Hi", response_format=form, **options))), PARAMETERS)
    call = written if "<function=" in written else CALL
    for text, calls in [(call, 1), (json.dumps(ARGUMENTS), 0)]:  # either may come, when both are asked for
        dictate(monkeypatch, tokenizer, text)
        message = served.chat("Hi", tools=TOOLS, response_format=form, max_tokens=200).choices[0].message
        assert (len(message.tool_calls or ()), message.content) == (calls, None if calls else text)
    monkeypatch.undo()
    assert (
        served.chat("Hi", tools=TOOLS, tool_choice="required", max_tokens=200).choices[0].message.tool_calls
    )
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        served.chat(
            messages=[user("Hi")], tools=TOOLS, tool_choice={"type": "function", "function": {"name": "g"}}
        )
