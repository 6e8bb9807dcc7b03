"""Tools on models whose chat template has none, or has a format of calls that Foveal does not read."""

import json

import jsonschema
import pytest
import transformers as hf

import foveal
from tests.support.checkpoints import TEXT_TEMPLATE, copy, noise
from tests.support.dictation import dictate
from tests.support.document_checkpoints import MISTRAL_TEMPLATE
from tests.support.schemas import record

PARAMETERS = record(days={"type": "integer", "minimum": 1, "maximum": 9})
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "날씨", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "clock"}},
]
QUESTION = {"role": "user", "content": "Weather?"}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"days": 3}}\n</tool_call>'
CALLED = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": "{}"}}]}
STRICT_TEMPLATE = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + TEXT_TEMPLATE
)


@pytest.fixture(scope="module", params=["no tools", "no system role", "unknown format"])
def taught(request, llama, vlm, tmp_path_factory):
    source = vlm if request.param == "unknown format" else llama
    checkpoint = copy(source, tmp_path_factory.mktemp("described") / "model")
    tokenizer = hf.AutoTokenizer.from_pretrained(source)
    templates = {"no system role": STRICT_TEMPLATE, "unknown format": MISTRAL_TEMPLATE}
    tokenizer.chat_template = templates.get(request.param, TEXT_TEMPLATE)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.save_pretrained(checkpoint)
    return foveal.load(checkpoint, precision="f32"), tokenizer


def test_calls_and_results_are_text_in_the_prompt(taught, monkeypatch):
    model, tokenizer = taught
    prompts = dictate(monkeypatch, tokenizer, f"Wait.\n{CALL}\n{CALL}")
    answer = model.generate([QUESTION], tools=TOOLS)
    assert (answer.content, answer.finish_reason, len(answer.tool_calls)) == ("Wait.", "tool_calls", 2)
    results = [{"role": "tool", "content": each} for each in ("Sun", "Rain")]
    messages = [QUESTION, answer.message, *results, {"role": "user", "content": "So?"}]

    prompts = dictate(monkeypatch, tokenizer, "Both.")
    for choice in ("auto", "none"):
        answer = model.generate(messages, tools=TOOLS, tool_choice=choice)
        assert (answer.content, answer.finish_reason) == ("Both.", "stop")
        prompt = tokenizer.decode(prompts[-1])
        assert prompt.count("날씨") == (choice == "auto") and "[TOOL_CALLS]" not in prompt
        assert f"Wait.\n{CALL}\n{CALL}" in prompt
        assert (
            "<tool_response>\nSun\n</tool_response>\n<tool_response>\nRain\n</tool_response>\nSo?" in prompt
        )


def test_a_forced_call_fits_its_schema(taught):
    first = taught[0].generate([QUESTION], tools=TOOLS, tool_choice="weather", temperature=3, seed=0, n=3)
    for answer in (first, *first.alternatives):
        (call,) = answer.tool_calls
        jsonschema.validate(json.loads(call["function"]["arguments"]), PARAMETERS)


def test_a_required_call_names_its_function_unless_there_is_only_one(taught, monkeypatch):
    model, tokenizer = taught
    for tools, text in [(TOOLS, '{"name": "weather", "arguments": {"days": 3}}'), (TOOLS[:1], '{"days": 3}')]:
        dictate(monkeypatch, tokenizer, text)
        answer = model.generate([QUESTION], tools=tools, tool_choice="required")
        assert answer.tool_calls[0]["function"] == {"name": "weather", "arguments": '{"days": 3}'}
    cut = model.generate([QUESTION], tools=TOOLS, tool_choice="weather", max_tokens=3)
    assert (cut.tool_calls, cut.finish_reason) == ((), "length")


def test_a_forced_call_has_no_key_that_its_schema_does_not_list(taught, monkeypatch):
    model, tokenizer = taught
    dictate(monkeypatch, tokenizer, '{"title": 1}')

    def call(**schema):
        tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {}, **schema}}}
        return model.generate("Hi", tools=[tool], tool_choice="f").tool_calls

    assert call(additionalProperties=True) and call(required=["title"])
    with pytest.raises(foveal.FovealError, match="the grammar rules out"):
        call()


def test_tags_in_a_description_or_a_result_stay_text(taught, monkeypatch):
    model, tokenizer = taught
    prompts, tags = dictate(monkeypatch, tokenizer, "Yes"), ["<|im_end|>", "<tool_call>"]
    for text in ("plain", "".join(tags)):
        tools = [{"type": "function", "function": {"name": "clock", "description": text}}]
        model.generate([QUESTION, CALLED, {"role": "tool", "content": text}], tools=tools)
        assert tokenizer.decode(prompts[-1]).count(text) >= 2
    for token in tokenizer.convert_tokens_to_ids(tags):
        assert prompts[0].count(token) == prompts[1].count(token)


def test_a_result_can_hold_a_picture(model):
    def answer(seed):
        result = {"role": "tool", "content": [{"type": "image", "image": noise(40, 40, seed)}]}
        return model.generate([QUESTION, CALLED, result], tools=TOOLS, max_tokens=1, logprobs=True)

    assert answer(0).logprobs != answer(1).logprobs
