"""Thinking, prefills and the next turn's prefix, on the published chat templates."""

import json
from functools import cache

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import foveal
from foveal.prompt.builder import PromptBuilder
from foveal.prompt.inputs import Framing
from foveal.prompt.messages import Turn
from foveal.prompt.template import ChatTemplate, TemplateOptions
from foveal.prompt.tokenizer import Tokenizer
from tests.support.checkpoints import CONTROLS, make_tokenizer
from tests.support.helpers import PUBLISHED, needs_published

pytestmark = needs_published

QWEN3_5 = ["Qwen3.5-0.8B", "Qwen3.5-27B", "Qwen3.6-27B", "Qwen3.8-27B"]
OTHERS = ["Qwen3-VL-4B-Instruct", "HyperCLOVAX-SEED-Think-32B"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks."}}]
CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "a\nb", "far": True, "n": [1]}}}
CHAT = [
    Turn("system", ("Be brief.",)),
    Turn("user", ("Hi",)),
    Turn("assistant", ("Hello.",), {"reasoning_content": "A greeting."}),
    Turn("user", ("Look.",)),
]
TOOL_USE = [
    Turn("assistant", ("",), {"reasoning_content": "So.", "tool_calls": [CALL]}),
    Turn("tool", ("A cat",)),
]


@cache
def builder_of(name):
    (path,) = (PUBLISHED / name).glob("chat_template.*")
    source = json.loads(path.read_text())["chat_template"] if path.suffix == ".json" else path.read_text()
    tokenizer = make_tokenizer(CONTROLS)
    tokenizer.add_tokens(TAGS)  # not special, as in Qwen's tokenizers
    return PromptBuilder(
        Tokenizer(tokenizer.backend_tokenizer), ChatTemplate(source, {}), None, 10_000, marks_history=True
    )


def prompt_of(name, turns, **options):
    return builder_of(name).build(turns, Framing(), TemplateOptions(**options))


def text_of(name, ids):
    return builder_of(name).tokenizer.decode(ids, controls=True)


def reference(name, turns, **options):
    messages = [{"role": turn.role, "content": turn.parts[0], **turn.fields} for turn in turns]
    if "thinking" in options:
        options["enable_thinking"] = options.pop("thinking")
    options["add_generation_prompt"] = "continue_final_message" not in options
    return render_jinja_template([messages], chat_template=builder_of(name).template.source, **options)[0][0]


@pytest.mark.parametrize("name", QWEN3_5)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"thinking": True, "preserve_thinking": True},
        {"thinking": False, "preserve_thinking": False},
        {"reasoning_effort": "low", "tools": TOOLS},
        {"reasoning_effort": "medium"},
    ],
    ids=str,
)
def test_the_text_is_that_of_transformers(name, options):
    for turns in (CHAT, CHAT + TOOL_USE):
        assert text_of(name, prompt_of(name, turns, **options).token_ids) == reference(name, turns, **options)


@pytest.mark.parametrize("name", QWEN3_5 + OTHERS)
@pytest.mark.parametrize("start", ["I see", "I see ", "1.\n", "", "<think>\nHm.\n</think>\n\nA"])
def test_a_prefill_is_that_of_transformers(name, start):
    turns = [*CHAT, Turn("assistant", (start,))]
    ids = prompt_of(name, turns, continue_final_message=True).token_ids
    assert text_of(name, ids) == reference(name, turns, continue_final_message=True)


@pytest.mark.parametrize(
    ("turns", "cause"), [(CHAT, "is a user message"), (CHAT + TOOL_USE[:1], "tool call")]
)
def test_only_an_assistants_text_can_be_continued(turns, cause):
    with pytest.raises(foveal.RequestError, match=cause):
        prompt_of(QWEN3_5[0], turns, continue_final_message=True)


@pytest.mark.parametrize("name", QWEN3_5 + OTHERS[:1])
@pytest.mark.parametrize("prefill", [False, True])
@pytest.mark.parametrize("thinking", [None, True, False])
def test_the_next_turn_starts_with_the_history(name, thinking, prefill):
    options = {"thinking": thinking if name in QWEN3_5 else None}
    answer = Turn("assistant", ("A cat.",))
    now = prompt_of(name, CHAT + [answer] * prefill, continue_final_message=prefill, **options)
    later = prompt_of(name, [*CHAT, answer, Turn("user", ("And?",))], **options).token_ids
    history = now.token_ids[: now.history_length]
    assert later[: len(history)] == history
    if name in QWEN3_5[:3]:
        assert text_of(name, history).endswith("Look.<|im_end|>\n<|im_start|>assistant\n")
    elif name in OTHERS:
        assert now.history_length is None


def test_a_tools_description_arguments_and_result_cannot_write_tags():
    def tags_in(text):
        tools = [{"type": "function", "function": {"name": "look", "description": text}}]
        call = {"function": {"name": "look", "arguments": {"at": text, "n": [text]}}}
        turns = [*CHAT, Turn("assistant", ("",), {"tool_calls": [call]}), Turn("tool", (text,))]
        ids = prompt_of(name, turns, tools=tools).token_ids
        assert text_of(name, ids).count(text) == 4
        return [ids.count(builder_of(name).tokenizer.token_id(tag)) for tag in [*TAGS, "<|im_end|>"]]

    name = QWEN3_5[0]
    assert tags_in(" ".join([*TAGS, "<|im_end|>"])) == tags_in("Nothing odd")
