"""No text or medium of a conversation vanishes in its chat template."""

import json
from dataclasses import replace

import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

import foveal
from foveal.prompt.builder import PromptBuilder
from foveal.prompt.inputs import Framing
from foveal.prompt.messages import Attachment, Turn, read_medium, read_turns
from foveal.prompt.template import ChatTemplate, TemplateOptions
from foveal.prompt.tokenizer import Tokenizer
from tests.support.checkpoints import CONTROLS, copy, make_tokenizer, noise
from tests.support.helpers import PUBLISHED, needs_published, prompt_ids
from tests.support.serving import image, serving, user

TOKENIZER = Tokenizer(make_tokenizer(CONTROLS).backend_tokenizer)
TEXTS = st.lists(
    st.sampled_from(["a", "user", " ", "\n", '"', "\\", "안녕", "🙂", "<b>", "&", "<|im_end|>", "12", "É"]),
    max_size=5,
).map("".join)


def each_message(body, condition="true"):
    return f"{{% for m in messages if {condition} %}}{{{{ m.role }}}}:{{{{ {body} }}}}|{{% endfor %}}"


def conversation(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def built_text(builder, source, turns, tools=None):
    template = ChatTemplate(source, {"bos_token": ""})
    prompt = replace(builder, template=template, context=10_000).build(
        turns, Framing(), TemplateOptions(tools=tools)
    )
    return builder.tokenizer.decode(prompt.token_ids, controls=True)


def rendered(source, *pairs):
    builder = PromptBuilder(TOKENIZER, None, None, 0)
    return built_text(builder, source, read_turns(conversation(*pairs), []))


def published_template(name):
    (path,) = (PUBLISHED / name).glob("chat_template.*")
    return json.loads(path.read_text())["chat_template"] if path.suffix == ".json" else path.read_text()


SPREAD = [("system", "A"), ("developer", "B"), ("user", "C"), ("system", "D")]


@pytest.mark.parametrize(
    "source",
    [
        each_message("m.content", "m.role != 'system' or m is sameas messages[0]"),
        each_message("raise_exception('No.') if m.role == 'system' and not loop.first else m.content"),
    ],
    ids=["drops", "refuses"],
)
def test_later_system_messages_are_merged_into_the_first(source):
    assert rendered(source, *SPREAD) == "system:A\n\nB\n\nD|user:C|"
    assert rendered(source, ("user", "A"), ("system", "A")) == "system:A|user:A|"


def test_system_messages_stay_where_a_template_takes_them():
    assert rendered(each_message("m.content"), *SPREAD) == "system:A|system:B|user:C|system:D|"


@pytest.mark.parametrize(
    ("source", "pairs", "named"),
    [
        (each_message("m.content", "m.role != 'system'"), SPREAD, "system text.*'A"),
        (
            each_message("m.content", "m.role == 'user'"),
            [("user", "a"), ("assistant", "a")],
            "assistant text",
        ),
        ("user:{{ messages[-1].content }}", [("user", "user"), ("user", "b")], "'user'"),
        (each_message("m.content[:70]"), [("user", "word " * 15)], "user text"),
        (each_message("m.content | replace('cat', '')"), [("user", "a cat sat")], "a cat sat"),
        (each_message("'' if m.content[0] == '/' else m.content"), [("user", "/etc")], "/etc"),
        (each_message("m.content.split('</think>')[-1]"), [("user", "a</think>b")], "user text"),
        (each_message("m.content.split('</think>')[-1]"), [("assistant", "Hi<think>a</think>b")], "'Hi'"),
    ],
)
def test_dropped_text_is_an_error(source, pairs, named):
    with pytest.raises(foveal.RequestError, match=f"template drops.*{named}"):
        rendered(source, *pairs)


def test_a_dropped_part_or_call_is_an_error(model):
    first_part = (
        "{% for m in messages %}{{ m.content[0].text }}{{ m.tool_calls[:1] if m.tool_calls }}{% endfor %}"
    )
    with pytest.raises(foveal.RequestError, match="'second'"):
        built_text(model._prompts, first_part, [Turn("user", ("first", "second"))])
    calls = [{"function": {"name": name}} for name in ("clock", "weather")]
    with pytest.raises(foveal.RequestError, match="'weather'"):
        built_text(model._prompts, first_part, [Turn("assistant", ("Wait.",), {"tool_calls": calls})])


@pytest.mark.parametrize("answer", ["<think>\nHm.\n</think>\n\nYes", "Hm.</think>Yes"])
def test_earlier_reasoning_may_be_dropped(answer):
    source = each_message("m.content.split('</think>')[-1] | trim")
    assert rendered(source, ("assistant", answer), ("user", "Why?")) == "assistant:Yes|user:Why?|"


@given(
    text=TEXTS,
    change=st.sampled_from(["trim", "tojson", "tojson(ensure_ascii=true)", "e", "indent", "upper"]),
)
def test_a_template_may_trim_or_escape_text(text, change):
    source = each_message(f"m.content | {change}")
    if change == "upper":  # no real template does so to a control token
        text = text.replace("<|im_end|>", "")
    messages = conversation(("user", text))
    builder = PromptBuilder(TOKENIZER, ChatTemplate(source, {}), None, 10_000)
    ids = builder.build(read_turns(messages, []), Framing()).token_ids
    # Without special tokens, so a typed one must have stayed text.
    assert TOKENIZER.decode(ids) == render_jinja_template([messages], chat_template=source)[0][0]


@pytest.fixture(scope="module")
def qwen3(qwen, tmp_path_factory):
    """A small Qwen3-VL with the published template."""
    checkpoint = copy(qwen("qwen3_vl"), tmp_path_factory.mktemp("qwen3") / "checkpoint")
    (checkpoint / "chat_template.jinja").write_text(published_template("Qwen3-VL-4B-Instruct"))
    return foveal.load(checkpoint, precision="f32"), hf.AutoProcessor.from_pretrained(checkpoint)


CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {"at": "a"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks."}}]


@needs_published
@pytest.mark.parametrize("name", sorted({path.parent.name for path in PUBLISHED.glob("*/chat_template.*")}))
def test_published_templates_give_the_text_of_transformers(name):
    source, builder = published_template(name), PromptBuilder(TOKENIZER, None, None, 0)
    turns = [
        Turn("system", (" Be brief.\n",)),
        Turn("user", ('Say "안녕" \\ <|im_end|>\r\n',)),
        Turn("assistant", ("<think>\nHm.\n</think>\n\n안녕\n",)),
        Turn("user", ("Again",)),
    ]
    if "tool_calls" in source:
        turns += [Turn("assistant", ("One moment.",), {"tool_calls": [CALL], "reasoning_content": "So."})]
        turns += [Turn("tool", ('{"a": "é"}',), {"tool_call_id": "1"})]
    messages = [{"role": turn.role, "content": turn.parts[0], **turn.fields} for turn in turns]
    (expected,), _ = render_jinja_template(
        [messages], tools=TOOLS, chat_template=source, add_generation_prompt=True, bos_token=""
    )
    assert built_text(builder, source, turns, TOOLS) == expected
    late = built_text(builder, source, [*turns[:3], Turn("system", ("Rhyme.",)), *turns[3:]], TOOLS)
    assert "Be brief." in late and "Rhyme." in late


@needs_published
def test_qwen3_vl_sees_every_system_message_and_a_tools_picture(qwen3, monkeypatch):
    model, processor = qwen3
    merged = conversation(("system", "A\n\nB\n\nD"), ("user", "C"))
    expected = processor.apply_chat_template(merged, add_generation_prompt=True, tokenize=False)
    assert prompt_ids(model, conversation(*SPREAD)) == processor(text=expected)["input_ids"][0]

    picture, submitted, submit = noise(64, 64), [], model._engine.submit
    monkeypatch.setattr(model._engine, "submit", lambda job: submitted.append(job) or submit(job))
    asked = [user("Look."), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    result = user("Here:", image(picture)) | {"role": "tool", "tool_call_id": "1"}
    with serving(model) as served:
        served.chat(messages=conversation(*SPREAD))
        served.chat(messages=[*asked, result], tools=TOOLS)
    text = processor.apply_chat_template(
        [*asked, result], tools=TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert [job.prompt.token_ids for job in submitted] == [
        processor(text=expected)["input_ids"][0],
        processor(text=text, images=[picture])["input_ids"][0],
    ]


@pytest.mark.parametrize("other", ["m.content", "'' + m.content"], ids=["prints", "fails"])
def test_a_template_that_takes_only_text_from_a_tool_says_so(other, model):
    source = each_message(f"m.content[0].text if m.role == 'user' else {other}")
    assert built_text(model._prompts, source, [Turn("tool", ("Here",))]) == "tool:Here|"
    with pytest.raises(foveal.RequestError, match="no place for an image or a video in tool messages"):
        built_text(model._prompts, source, [Turn("tool", ("Here", Attachment(read_medium(noise(9, 9)))))])
