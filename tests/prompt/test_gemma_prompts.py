"""Gemma's tokenizer and published templates against transformers, with no model."""

import json
from functools import cache
from itertools import takewhile

import pytest
import tokenizers
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import foveal
from foveal.checkpoint.source import locate
from foveal.families.gemma_text.text import gemma_tokenizer
from foveal.prompt.builder import PromptBuilder
from foveal.prompt.inputs import Framing
from foveal.prompt.messages import read_turns
from foveal.prompt.template import ChatTemplate, TemplateOptions
from foveal.prompt.tokenizer import Tokenizer
from tests.support.checkpoints import copy
from tests.support.gemma_tokenizers import CONTROLS, GEMMA_3, GEMMA_4, gemma_style_tokenizer, reference_ids
from tests.support.helpers import needs_published

PARAMETERS = {"type": "object", "properties": {"at": {"type": ["string", "null"]}}, "required": ["at"]}
TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": PARAMETERS}}
]


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def tool_use(content="", arguments=None, result="A cat", id_="1", **fields):
    function = {"name": "look", "arguments": json.dumps(arguments or {"at": "a\nb", "n": [1, {"m": None}]})}
    call = {"type": "function", "function": function} | ({"id": id_} if id_ else {})
    return [
        said("assistant", content, tool_calls=[call], **fields),
        said("tool", result, **{"tool_call_id": id_} if id_ else {}),
    ]


CHAT = [
    said("system", " Be brief.\n"),
    said("user", "Hi  안녕"),
    said("assistant", "Hello.\n", reasoning_content="A greeting."),
    said("user", "Look at the cat."),
]
GO_ON = [said("assistant", "A cat.", reasoning_content="I see."), said("user", "And?")]


@cache
def pair(name=None):
    """Our builder, and transformers' tokenizer."""
    theirs = gemma_style_tokenizer(name)
    ours = Tokenizer(tokenizers.Tokenizer.from_str(theirs.backend_tokenizer.to_str()))
    template = name and ChatTemplate(theirs.chat_template, {"bos_token": "<bos>"})
    return PromptBuilder(ours, template, None, 10_000, marks_history=True), theirs


def prompt_of(name, messages, **options):
    return pair(name)[0].build(read_turns(messages, []), Framing(), TemplateOptions(**options))


def controls_in(name, ids):
    return [token for id_ in ids if (token := pair(name)[0].tokenizer.special_tokens.get(id_))]


def test_the_tokenizer_class_decides_how_text_is_split(llama, tmp_path):
    checkpoint = copy(llama, tmp_path / "checkpoint")
    gemma_style_tokenizer().save_pretrained(checkpoint)
    stored = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    stored.normalizer, stored.model.byte_fallback = None, False
    stored.pre_tokenizer, stored.decoder = (
        tokenizers.pre_tokenizers.Metaspace(),
        tokenizers.decoders.Metaspace(),
    )
    stored.save(str(checkpoint / "tokenizer.json"))
    theirs = hf.GemmaTokenizer.from_pretrained(checkpoint)
    ours = Tokenizer(tokenizers.Tokenizer.from_str(gemma_tokenizer(locate(checkpoint)).to_str()))
    for text in ("cat", " cat   <td> a> b\n\n\n", "<|turn>cat <turn|> cat", "안녕 🙂\té"):
        assert ours.encode(text, framed=True) == (ids := theirs.encode(text))
        assert ours.decode(ids, controls=True) == theirs.decode(ids) == f"<bos>{text}"


@given(*[st.text("cat 안é🙂\n", max_size=5)] * 2, st.integers(0, 20))
def test_a_stream_goes_on_from_a_prompt_that_ends_in_bytes(start, text, cut):
    builder, _ = pair()
    detokenizer = builder.detokenizer(builder.raw(start), ())
    pieces = list(map(detokenizer.push, builder.tokenizer.encode(text)))
    assert "".join(pieces) == text and text.startswith("".join(pieces[:cut]))


@needs_published
def test_gemma_3_gives_the_ids_of_transformers():
    theirs = pair(GEMMA_3)[1]
    for messages in (CHAT, CHAT[1:2], CHAT + GO_ON):
        ids = prompt_of(GEMMA_3, messages).token_ids
        assert ids == reference_ids(theirs, messages) and ids.count(theirs.bos_token_id) == 1
    with pytest.raises(foveal.RequestError, match="roles must alternate"):
        prompt_of(GEMMA_3, CHAT[1:2] * 2)


@needs_published
@pytest.mark.parametrize("name", GEMMA_4)
@pytest.mark.parametrize(
    "options",
    [{}, {"thinking": False, "tools": TOOLS}, {"thinking": True, "preserve_thinking": True}],
    ids=str,
)
def test_gemma_4_gives_the_ids_of_transformers(name, options):
    theirs = pair(name)[1]
    switches = {
        key.replace("thinking", "enable_thinking") if key == "thinking" else key: each
        for key, each in options.items()
    }
    for messages in (
        CHAT[1:2],
        CHAT,
        [*CHAT, said("system", "Rhyme."), *GO_ON],
        CHAT + tool_use(id_=None),
        CHAT + tool_use(reasoning_content="So.") + tool_use("One moment."),
        CHAT + tool_use(reasoning_content="So.") + GO_ON,
        [*CHAT, said("assistant", "<|channel>thought\nHm.\n<channel|>\nYes"), GO_ON[1]],
        [*CHAT, said("assistant", "<|channel>thought\nIt was cut"), GO_ON[1]],
    ):
        assert prompt_of(name, messages, **options).token_ids == reference_ids(theirs, messages, **switches)


@needs_published
@pytest.mark.parametrize("name", [GEMMA_3, *GEMMA_4])
def test_a_prefill_is_that_of_transformers(name):
    for start in ("I see", "I see "):
        messages, option = [*CHAT, said("assistant", start)], {"continue_final_message": True}
        assert prompt_of(name, messages, **option).token_ids == reference_ids(
            pair(name)[1], messages, **option
        )


@needs_published
@pytest.mark.parametrize("name", [GEMMA_3, GEMMA_4[0]])
@pytest.mark.parametrize("typed", [" ".join([*CONTROLS, "<bos>"]), "<|channel>", "a<channel|>", '<|"'])
def test_typed_control_tokens_stay_text(name, typed):
    def ids_with(text):
        messages, tools = [said(role, text) for role in ("system", "user", "assistant", "user")], None
        if name != GEMMA_3:
            schema = {"properties": {text: {"type": "string", "description": text, "enum": [text]}}}
            tools = [{"function": {"name": "look", "description": text, "parameters": schema}}]
            messages += tool_use(text, {text: [text, {text: 1}]}, text, reasoning_content=text)
        ids = prompt_of(name, messages, tools=tools).token_ids
        assert pair(name)[1].decode(ids, skip_special_tokens=True).count(text) == (
            4 if name == GEMMA_3 else 14
        )
        return ids

    assert controls_in(name, ids_with(typed)) == controls_in(name, ids_with("Nothing odd"))


@needs_published
@pytest.mark.parametrize("form", [str, lambda text: [text]], ids=["string", "list"])
def test_a_control_token_stays_text_where_the_template_writes_capitals(form):
    def text_with(type_):
        tools = [{"function": {"name": "look", "parameters": {"properties": {"at": {"type": form(type_)}}}}}]
        ids = prompt_of(name, CHAT, tools=tools).token_ids
        return pair(name)[1].decode(ids, skip_special_tokens=True)

    name = GEMMA_4[0]
    assert text_with('<|"|>') == text_with("odd").replace("ODD", '<|"|>')


def shared_length(first, second):
    return len(list(takewhile(bool, map(int.__eq__, first.token_ids, second.token_ids))))


@needs_published
@pytest.mark.parametrize("name", [GEMMA_3, *GEMMA_4])
@pytest.mark.parametrize("thinking", [False, True])
def test_the_history_ends_where_the_next_turn_parts(name, thinking):
    now, later = (prompt_of(name, each, thinking=thinking) for each in (CHAT, CHAT + GO_ON))
    assert (now.history_length or len(now.token_ids)) == shared_length(now, later)
    assert (now.history_length is not None) == ("31B" in name and not thinking)


@needs_published
@pytest.mark.parametrize("name", GEMMA_4)
@pytest.mark.parametrize("content", ["", "One moment."])
@pytest.mark.parametrize(("thinking", "sent_back"), [(False, False), (True, False), (True, True)])
def test_the_history_after_a_tools_result(name, content, thinking, sent_back):
    reasoning = {"reasoning_content": "So."} if sent_back else {}
    messages = CHAT + tool_use(content, **reasoning)
    now, next_call, next_question = (
        prompt_of(name, messages + more, thinking=thinking, tools=TOOLS)
        for more in ([], tool_use(**reasoning), GO_ON)
    )
    history = now.history_length or len(now.token_ids)
    assert history <= shared_length(now, next_call)
    assert pair(name)[1].decode(now.token_ids[:history]).endswith(content or "<tool_response|>")
    assert (now.question_length if sent_back else history) == shared_length(now, next_question)
