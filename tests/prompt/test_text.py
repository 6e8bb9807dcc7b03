"""Messages to ids, and ids to streamed text."""

import base64
import io

import numpy as np
import pytest
import tokenizers
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import foveal
from foveal.checkpoint.source import locate
from foveal.checkpoint.text import read_tokenizer
from foveal.prompt.builder import PromptBuilder
from foveal.prompt.detokenizer import Detokenizer
from foveal.prompt.inputs import Framing
from foveal.prompt.messages import read_turns
from foveal.prompt.template import ChatTemplate
from foveal.prompt.tokenizer import Tokenizer
from tests.support.checkpoints import CONTROLS, CORPUS, IMAGE_CONTROLS, copy, edit_json, make_tokenizer, noise
from tests.support.helpers import prompt_ids
from tests.support.oracle import user_turn

FRAGMENTS = [
    "<image>",
    "<|im_end|>",
    "<|im_",
    "end|>",
    "<",
    "image>",
    " ",
    "\n",
    "cat",
    "{{ 7*7 }}",
    "\ufdd0",
]
TYPED = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)
BYTES = make_tokenizer(CONTROLS).backend_tokenizer


@pytest.fixture(scope="module")
def shared_model(folder):
    return foveal.load(folder)


@given(texts=st.lists(TYPED, min_size=1, max_size=3), pictures=st.integers(0, 1))
def test_what_a_user_types_stays_text(shared_model, texts, pictures):
    def ids_of(texts):
        parts = [{"type": "image", "image": noise(9, 9)}] * pictures
        parts += [{"type": "text", "text": text} for text in texts]
        return prompt_ids(shared_model, [{"role": "user", "content": parts}], "low")

    def controls(ids):
        return [id_ for id_ in ids if id_ < len(CONTROLS + IMAGE_CONTROLS)]

    ids = ids_of(texts)
    assert controls(ids) == controls(ids_of(["plain"]))
    assert (
        shared_model._prompts.tokenizer.decode(ids) == f"user: {''.join(map(str.strip, texts))}\nassistant:"
    )


def sentencepiece_style():
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁acts",
        "▁c",
        "at",
        "▁cat",
    ]
    merges = [("▁", "c"), ("a", "t"), ("▁c", "at")]
    return hf.LlamaTokenizer(vocab={piece: id_ for id_, piece in enumerate(pieces)}, merges=merges)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("TokenizersBackend", {}),
        ("GPT2Tokenizer", {}),
        ("LlamaTokenizer", {"legacy": True}),
        ("LlamaTokenizer", {"legacy": False}),
        ("LlamaTokenizer", {"add_prefix_space": False}),
    ],
)
def test_ids_follow_the_tokenizer_class(kind, settings, llama, tmp_path):
    checkpoint = copy(llama, tmp_path / "checkpoint")
    if kind == "LlamaTokenizer":
        sentencepiece_style().save_pretrained(checkpoint)
    else:  # as SmolVLM's file: it splits digits first, and GPT2Tokenizer does not
        backend = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        steps = [tokenizers.pre_tokenizers.Digits(True), backend.pre_tokenizer]
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
        backend.add_special_tokens([tokenizers.AddedToken("</s>", lstrip=True, rstrip=True)])
        backend.save(str(checkpoint / "tokenizer.json"))
    edit_json(checkpoint / "tokenizer_config.json", tokenizer_class=kind, **settings)
    theirs, ours = hf.AutoTokenizer.from_pretrained(checkpoint), Tokenizer(read_tokenizer(locate(checkpoint)))
    for text in (*CORPUS, "cat </s> cat</s>cat", "</s>cats"):
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)


def stream(tokenizer, ids, stop=()):
    detokenizer, pieces = Detokenizer(tokenizer.decode, stop), []
    for id_ in ids:
        pieces.append(detokenizer.push(id_))
        if detokenizer.stopped:
            break
    return [*pieces, detokenizer.flush()]


@pytest.mark.parametrize(
    "tokenizer", [BYTES, sentencepiece_style().backend_tokenizer], ids=["bytes", "pieces"]
)
@given(text=st.text("cat 안녕🙂é\n", max_size=12), cut=st.integers(0, 40))
def test_a_stream_never_splits_a_character(tokenizer, text, cut):
    text = "a" + text
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    assert "".join(stream(tokenizer, ids)) == text
    assert text.startswith("".join(stream(tokenizer, ids[:cut])))


@given(text=st.text("ab🙂", max_size=12), stop=st.lists(st.text("ab🙂", min_size=1, max_size=4), max_size=2))
def test_nothing_of_a_stop_string_is_sent(text, stop):
    ends = (text[:end] for end in range(len(text) + 1))
    cuts = ([seen.index(each) for each in stop if each in seen] for seen in ends)
    expected = text[: min(next(filter(None, cuts), [len(text)]))]
    assert "".join(stream(BYTES, BYTES.encode(text).ids, stop)) == expected


def test_text_is_held_only_while_it_may_be_a_stop_string():
    ids = [BYTES.token_to_id(letter) for letter in "xabyab"]
    assert stream(BYTES, ids, ["abc"]) == ["x", "", "", "aby", "", "", "ab"]


def test_every_form_of_a_message_gives_the_same_logits(model, tmp_path):
    picture, file = noise(50, 30), io.BytesIO()
    picture.save(file, "PNG")
    (path := tmp_path / "a picture.png").write_bytes(file.getvalue())
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    expected = model.logits("Hello", [picture], detail="low")
    for medium in (path, str(path), file.getvalue(), np.asarray(picture), url):
        np.testing.assert_allclose(
            model.logits([user_turn("Hello", [medium])], detail="low"), expected, atol=1e-4
        )
    parts = [
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "text", "text": "Hello"},
    ]
    np.testing.assert_allclose(model.logits([{"role": "user", "content": parts}]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("prompt", "media", "message"),
    [
        ([], [], "one or more messages"),
        ([{"role": "<|im_start|>", "content": "a"}], [], "not a role"),
        ([{"role": "user"}], [], "a role and a content"),
        ([{"role": "user", "content": [{"type": "smell"}]}], [], "not a part"),
        ([{"role": "user", "content": "a", "tool_calls": [1]}], [], "tool_calls"),
        ("a\udcff", [], "not valid Unicode"),
        ("a", "cat.png", "in a list"),
        ("a", ["http://127.0.0.1/cat.png"], "fetches no URLs"),
        ("a", ["data:image/png,x"], "data URL"),
    ],
)
def test_wrong_messages(prompt, media, message, model):
    with pytest.raises(foveal.RequestError, match=message):
        model.generate(prompt, media)


def test_a_text_model_refuses_pictures(llama):
    with pytest.raises(foveal.RequestError, match="reads only text"):
        foveal.load(llama).generate("Hello", [noise(9, 9)])


def test_a_template_that_drops_a_picture_is_noticed(vlm, tmp_path):
    checkpoint = copy(vlm, tmp_path / "checkpoint")
    (checkpoint / "chat_template.jinja").write_text("{{ messages[0].content[-1].text }}")
    with pytest.raises(foveal.RequestError, match="0 of 1 images and videos"):
        foveal.load(checkpoint).generate("<image>", [noise(9, 9)])


def test_templates_have_transformers_extras_and_stay_in_the_sandbox():
    source = "{% generation %}{{ messages | tojson }}{% endgeneration %}{{ eos_token }}"
    assert ChatTemplate(source, {"eos_token": "."}).render([{"a": "<é>"}]) == '[{"a": "<é>"}].'
    with pytest.raises(foveal.RequestError, match="unsafe"):
        ChatTemplate("{{ messages.__class__.__mro__ }}", {}).render([])


def test_tokens_that_only_the_tokenizer_config_declares(llama, tmp_path):
    checkpoint = copy(llama, tmp_path / "checkpoint")
    edit_json(checkpoint / "tokenizer_config.json", extra_special_tokens=["<|eot|>"], pad_token="<pad>")
    theirs, ours = hf.AutoTokenizer.from_pretrained(checkpoint), Tokenizer(read_tokenizer(locate(checkpoint)))
    assert ours.encode("a<|eot|><pad>") == theirs.encode("a<|eot|><pad>", add_special_tokens=False)
    assert len(ours.encode("a<|eot|><pad>")) == 3


@pytest.mark.parametrize(("template", "text"), [(None, " cat"), ("a:", "cat"), ("a:\n\n", " cat")])
def test_only_a_space_that_the_template_left_out_is_dropped(template, text):
    tokenizer = Tokenizer(make_tokenizer(CONTROLS).backend_tokenizer)
    builder = PromptBuilder(
        tokenizer, template and ChatTemplate("{{ messages[0].content }}" + template, {}), None, 100
    )
    detokenizer = builder.detokenizer(builder.build(read_turns("A 🙂", []), Framing()), ())
    assert "".join(map(detokenizer.push, tokenizer.encode(" cat"))) == text
