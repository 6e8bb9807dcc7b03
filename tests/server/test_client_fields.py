"""The fields and the small routes that the clients of other servers use."""

import openai
import pytest
import transformers as hf
from qwen_vl_utils import smart_resize

import foveal
from tests.support.checkpoints import noise
from tests.support.schemas import record
from tests.support.serving import image, serving, text_of, user

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("clock", "bell", "lamp")]


@pytest.fixture(scope="module")
def served(folder):
    with serving(foveal.load(folder)) as served:
        yield served


def tokenize(served, **body):
    answer = served.http.post("/tokenize", json=body)
    assert answer.is_success, answer.text
    return answer.json()


def test_fields_that_change_no_answer(served):
    ignored = {"priority": 3, "echo": False, "include_obfuscation": True, "use_beam_search": False}
    stream = served.chat("Hi", stream=True, stream_options={"include_obfuscation": True}, extra_body=ignored)
    assert text_of(stream) == text_of(served.chat("Hi"))
    with pytest.raises(openai.BadRequestError, match="echo"):
        served.chat("Hi", extra_body={"echo": True})


def test_a_top_p_of_0_is_greedy(served):
    greedy, narrowest, sampled = (
        text_of(served.chat("Hi", seed=0, **each))
        for each in ({}, {"temperature": 2, "top_p": 0}, {"temperature": 2})
    )
    assert greedy == narrowest != sampled


def test_stop_with_a_response_format(served):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": record(a={"const": "one two"})}}
    for stop, text in [("\n\n", '{"a": "one two"}'), (" two", '{"a": "one')]:
        assert text_of(served.chat("Hi", response_format=form, stop=stop, max_tokens=50)) == text


def test_allowed_tools(served):
    def called(tools):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools}}
        answer = served.chat("Hi", tools=TOOLS, tool_choice=choice, max_tokens=99, n=8, temperature=9, seed=0)
        return {each.message.tool_calls[0].function.name for each in answer.choices}

    assert called(TOOLS[1:]) == {"bell", "lamp"}
    with pytest.raises(openai.BadRequestError, match="names horn"):
        called([{"type": "function", "function": {"name": "horn"}}])


def test_token_ids_and_tokenize(served, model):
    content, asked = (image(noise(60, 40)), "Hi"), {"extra_body": {"return_token_ids": True}}
    expected = model.generate([user(*content)], max_tokens=8)
    prompt = tokenize(served, messages=[user(*content)])
    assert (prompt["count"], prompt["max_model_len"]) == (expected.prompt_tokens, 2048)
    whole, chunks = served.chat(*content, **asked), list(served.chat(*content, stream=True, **asked))
    assert whole.prompt_token_ids == chunks[0].prompt_token_ids == prompt["tokens"]
    streamed = [token for each in chunks for token in each.choices[0].token_ids]
    assert whole.choices[0].token_ids == streamed == expected.token_ids
    (choice,) = served.client.completions.create(model="any", prompt="2 mats", **asked).choices
    assert choice.prompt_token_ids == tokenize(served, prompt="2 mats")["tokens"] and choice.token_ids


def test_tokenize_counts_as_transformers_does_even_past_the_context(served, vlm):
    tokenizer = hf.AutoTokenizer.from_pretrained(vlm)
    for text in ("", "<|im_start|>A cat 🙂", "x" * 3000):
        counted = tokenize(served, prompt=text, return_token_strs=True)
        assert (counted["tokens"], counted["token_strs"]) == (
            tokenizer.encode(text),
            tokenizer.tokenize(text),
        )
        assert tokenize(served, content=text)["tokens"] == tokenizer.encode(text, add_special_tokens=False)
    for body, words in [({}, "either prompt or messages"), ({"prompt": "x" * 9000}, "counts up to 8,192")]:
        assert words in served.http.post("/tokenize", json=body).json()["error"]["message"]


def test_an_unknown_route_lists_those_that_exist(served):
    assert served.http.get("/models").json() == served.http.get("/v1/models").json()
    missing = served.http.post("/api/chat")
    listed = missing.json()["error"]["message"].partition("The routes are: ")[2].removesuffix(".").split(", ")
    assert missing.status_code == 404 and {"POST /v1/responses", "GET /health"} <= set(listed)
    assert {served.http.request(*each.split()).status_code for each in listed} == {200, 400}


def test_a_model_without_min_pixels_warns_and_one_without_add_vision_id_gets_the_labels(served):
    picture = image(noise(40, 40))
    assert "min_pixels has no effect" in served.chat(picture | {"min_pixels": 9999}, "Hi").warnings[0]
    numbered = tokenize(
        served, messages=[user(picture, picture)], chat_template_kwargs={"add_vision_id": True}
    )
    assert numbered == tokenize(served, messages=[user("Picture 1: ", picture, "Picture 2: ", picture)])


def test_min_pixels_and_add_vision_id_as_in_qwens_cookbooks(qwen):
    model = foveal.load(checkpoint := qwen("qwen2_5_vl"), precision="f32")
    tokenizer, unit = hf.AutoTokenizer.from_pretrained(checkpoint), model._prompts.vision.inputs.unit
    picture, limits = image(noise(70, 50)), {"min_pixels": 20 * unit**2, "max_pixels": 40 * unit**2}
    height, width = smart_resize(50, 70, unit, **limits)
    with serving(model, max_pixels=limits["max_pixels"]) as served:

        def prompt(*parts, **body):
            return tokenizer.decode(tokenize(served, messages=[user(*parts)], **body)["tokens"])

        plain, enlarged = prompt(picture).count("<|image_pad|>"), height * width // unit**2
        assert prompt(picture, mm_processor_kwargs=limits).count("<|image_pad|>") == enlarged > plain
        assert prompt(picture | limits, picture).count("<|image_pad|>") == enlarged + plain
        assert text_of(served.chat(picture | limits, "Hi")) != text_of(served.chat(picture, "Hi"))
        assert (
            prompt(picture, picture, chat_template_kwargs={"add_vision_id": True}).count("Picture 2: ") == 1
        )
        for wrong, words in [
            ({"max_pixels": 10**6}, "this server's limit"),
            ({"min_pixels": 10**6}, "this server's limit"),
            ({"min_pixels": 2000, "max_pixels": 1000}, "max_pixels is only"),
        ]:
            with pytest.raises(openai.BadRequestError, match=words):
                served.chat(picture | wrong)
