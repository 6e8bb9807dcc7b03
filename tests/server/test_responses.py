"""/v1/responses gives the chat route's answers, in objects and events that fit the openai package's types."""

import json
import threading

import openai
import pydantic
import pytest
import transformers as hf
from openai.types.responses import Response, ResponseStreamEvent

import foveal
from foveal.frontend import generation
from foveal.server import responses
from tests.support.checkpoints import copy, noise
from tests.support.dictation import dictate
from tests.support.serving import data_url, image, pdf, serving, text_of, user

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}<|im_end|>"
    "{% endfor %}<|im_start|>assistant\n{{ '<think>' if enable_thinking else '<think></think>' }}"
)


class Floor(pydantic.BaseModel):
    floor: int = pydantic.Field(ge=0, le=9)


LIFT = {
    "type": "function",
    "name": "lift",
    "parameters": Floor.model_json_schema() | {"additionalProperties": False},
}
CLOCK = {"type": "function", "name": "clock"}


@pytest.fixture(scope="module")
def served(folder):
    with serving(foveal.load(folder)) as served:
        yield served


def events_of(served, **body):
    text = served.http.post("/v1/responses", json=body | {"stream": True}).text
    events = []
    for block in text.strip().split("\n\n"):
        name, data = block.split("\n")
        events.append(EVENT.validate_json(data.removeprefix("data: "), strict=True))
        assert name == f"event: {events[-1].type}"
    assert [each.sequence_number for each in events] == list(range(len(events)))
    return events


def respond(served, **body):
    """The whole response, once the streamed one is seen to be the same."""
    body = {"max_output_tokens": 8, "temperature": 0} | body
    whole = Response.model_validate_json(served.http.post("/v1/responses", json=body).text, strict=True)
    first, *events, last = events_of(served, **body)
    assert (first.type, first.response.output, last.type) == (
        "response.created",
        [],
        f"response.{whole.status}",
    )
    assert [each.item for each in events if each.type == "response.output_item.done"] == last.response.output
    for at, (item, streamed) in enumerate(zip(whole.output, last.response.output, strict=True)):
        deltas = "".join(each.delta for each in events if hasattr(each, "delta") and each.output_index == at)
        assert deltas == (item.arguments if item.type == "function_call" else item.content[0].text)
        assert (item.type, item.status) == (streamed.type, streamed.status)
    return whole


def test_text_pictures_and_files_get_the_answer_of_the_chat_route(served):
    picture, document = data_url(noise(90, 60)), pdf(noise(30, 40), noise(30, 40, 1))
    pages = document["file"]["file_data"]
    answers = set()
    for part, in_chat in [
        ({"type": "input_text", "text": "So."}, "So."),
        ({"type": "input_image", "image_url": picture}, image(picture)),
        ({"type": "input_image", "image_url": picture, "detail": "low"}, image(picture, detail="low")),
        ({"type": "input_file", **document["file"]}, document),
        ({"type": "input_file", "file_data": pages, "detail": "low"}, image(pages, detail="low")),
    ]:
        asked = [{"role": "user", "content": [part, {"type": "input_text", "text": "Hi"}]}]
        response = respond(served, instructions="Be brief.", input=asked)
        expected = served.chat(messages=[{"role": "system", "content": "Be brief."}, user(in_chat, "Hi")])
        assert response.output_text == text_of(expected)
        assert response.usage.total_tokens == expected.usage.total_tokens
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        answers.add(response.usage.total_tokens)
    assert len(answers) == 5


def test_logprobs(served):
    (message,) = respond(served, input="Hi", top_logprobs=2, include=["message.output_text.logprobs"]).output
    expected = served.chat("Hi", logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [each.token for each in message.content[0].logprobs] == [each.token for each in expected]


def test_the_clients_helpers_parse_structured_output(served):
    asked = {"model": "any", "input": "Hi", "text_format": Floor, "temperature": 0}
    parsed = served.client.responses.parse(**asked).output_parsed
    with served.client.responses.stream(**asked) as stream:
        assert stream.get_final_response().output_parsed == parsed and isinstance(parsed, Floor)
    form = {"type": "json_schema", "name": "floor", "schema": LIFT["parameters"]}
    assert respond(served, input="Hi", text={"format": form}, max_output_tokens=50).status == "completed"


@pytest.mark.parametrize(
    "choice",
    [{"type": "function", "name": "lift"}, {"type": "allowed_tools", "mode": "required", "tools": [LIFT]}],
)
def test_a_forced_call(choice, served):
    (call,) = respond(
        served, input="Hi", tools=[CLOCK, LIFT], tool_choice=choice, max_output_tokens=99
    ).output
    assert call.name == "lift" and Floor.model_validate_json(call.arguments)


def test_reasoning_text_and_calls_go_back_in_as_one_message(llama, tmp_path, monkeypatch):
    checkpoint, tokenizer = copy(llama, tmp_path / "thinks"), hf.AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = THINKING_TEMPLATE
    tokenizer.save_pretrained(checkpoint)
    call = '<tool_call>\n{"name": "lift", "arguments": {"floor": 3}}\n</tool_call>'
    prompts = dictate(monkeypatch, tokenizer, f"Go up.</think>Wait.\n{call}\n{call}")
    options = {"tools": [LIFT], "reasoning": {"effort": "low", "summary": "auto"}, "max_output_tokens": 300}
    with serving(foveal.load(checkpoint, precision="f32")) as served:
        response = respond(served, input="Hi", **options)
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Go up.", "Wait.")
        assert [json.loads(each.arguments) for each in calls] == [{"floor": 3}] * 2
        assert response.usage.output_tokens_details.reasoning_tokens == len(tokenizer.encode("Go up."))
        results = [
            {"type": "function_call_output", "call_id": each.call_id, "output": "Up"} for each in calls
        ]
        history = [{"role": "user", "content": "Hi"}, *response.output, *results]
        served.client.responses.create(model="any", input=history, **options)
    result = "<tool_response>\nUp\n</tool_response>"
    assert tokenizer.decode(prompts[-1]).endswith(
        f"assistant\nGo up.Wait.\n{call}\n{call}<|im_end|><|im_start|>user\n{result}\n{result}<|im_end|>"
        "<|im_start|>assistant\n<think>"
    )


def test_a_failure_during_a_stream_is_an_event_and_raises_in_the_client(served, monkeypatch):
    begun, start = threading.Semaphore(0), responses.event_stream

    def failing(*_):
        tokens = [70]

        def choose(logits):
            if not tokens:
                begun.acquire(timeout=60)
                raise foveal.RequestError("No token is left.")
            return tokens.pop()

        return choose

    monkeypatch.setattr(generation, "Sampler", failing)
    monkeypatch.setattr(responses, "event_stream", lambda events: begun.release() or start(events))
    *_, error, last = events_of(served, input="Hi")
    assert (error.message, last.response.status) == ("No token is left.", "failed")
    with pytest.raises(openai.APIError, match="No token is left"):
        list(served.client.responses.create(model="any", input="Hi", stream=True))


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": [{"id": "msg_1"}]}, "input", "item_reference"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]},
            "input",
            "file_id",
        ),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input",
            "file_data or file_url",
        ),
        ({"input": []}, "input", "at least 1"),
        ({"tools": [{"type": "web_search"}]}, "tools", "no built-in tools"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "takes a schema"),
        ({"temperature": "hot"}, "temperature", "valid number"),
        ({"mirostat": 2}, "mirostat", "not a known name"),
        ({"messages": []}, "messages", "/v1/chat/completions"),
    ],
)
def test_a_mistake_is_named(body, param, words, served):
    answer = served.http.post("/v1/responses", json={"input": "Hi", "stream": True} | body)
    error = answer.json()["error"]
    assert (answer.status_code, error["param"]) == (400, param) and words in error["message"]
