"""The real Qwen vocabulary, against tiktoken."""

import unicodedata
from importlib.metadata import distribution

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import foveal
from tests.support.checkpoints import noise
from tests.support.helpers import ROOT, prompt_ids
from tests.support.oracle import user_turn
from tests.support.qwen_vl_reference import TAGS, tiktoken_encoding
from tests.support.remote_checkpoints import QWEN_VL_CONFIG, qwen_vl_checkpoint

VOCABULARY = distribution("dashscope").locate_file("dashscope/resources/qwen.tiktoken")
TEXTS = [
    "It's 2026; they'LL pay $1,234.50 — or won't they?",
    "图片里有两只猫。它们在做什么",
    "この写真には何が写っていますか。カタカナも。",
    "이 사진에 무엇이 있나요? 한국어 문장입니다.",
    "Что изображено на этой картинке?",
    "ماذا يوجد في هذه الصورة؟ מה יש בתמונה",
    "इस तस्वीर में क्या है? รูปนี้คืออะไร Đây là cái gì?",
    "Cafe\u0301 \u1112\u1161\u11ab \u212b 👩\u200d👩\u200d👧 🇰🇷 \ufb01",
    "\tif (x  != y) {\r\n\t\treturn    0x1F;  \r\n}\n\n\n   ",
    "框出<ref>猫</ref><box>(10,20),(300,400)</box><quad>(1,2)</quad> <ref>\u0338",
    "a" * 999 + " " * 300 + "=" * 257 + "\x00\x1c\x85\xa0\u2028\u3000 x",
]


@pytest.fixture(scope="module")
def encoding():
    return tiktoken_encoding(VOCABULARY)


@pytest.fixture(scope="module")
def model(encoding, tmp_path_factory):
    visual = QWEN_VL_CONFIG["visual"] | {"image_start_id": 151_857, "output_dim": 128}
    sizes = {"vocab_size": 151_936, "hidden_size": 128, "num_attention_heads": 2, "visual": visual}
    checkpoint = qwen_vl_checkpoint(tmp_path_factory.mktemp("real"), ranks=encoding._mergeable_ranks, **sizes)
    assert (checkpoint / "qwen.tiktoken").read_bytes() == VOCABULARY.read_bytes()
    return foveal.load(checkpoint)


def assert_same_ids(model, encoding, text):
    tokenizer, composed = model._prompts.tokenizer, unicodedata.normalize("NFC", text)
    ids = tokenizer.encode(tokenizer.protect(text))
    assert ids == encoding.encode(composed, allowed_special=set(TAGS[:6]), disallowed_special=())
    assert tokenizer.decode(ids) == composed


@pytest.mark.parametrize(
    "text", [*TEXTS, "<img>cat.png</img><imgpad><|im_end|><|extra_3|>"], ids=lambda text: ascii(text[:8])
)
def test_many_languages(text, model, encoding):
    assert_same_ids(model, encoding, text)


def test_code(model, encoding):
    for path in (ROOT / "src").rglob("*.py"):
        assert_same_ids(model, encoding, path.read_text("utf-8"))


def test_every_token_among_random_neighbours(model, encoding):
    order = np.random.default_rng(0).permutation(151_643)
    assert_same_ids(model, encoding, encoding.decode(order.tolist(), errors="ignore"))


@settings(max_examples=300)
@given(st.text(st.characters(max_codepoint=0x52F) | st.sampled_from(" \n's1猫")))
def test_any_text(model, encoding, text):
    assert_same_ids(model, encoding, text)


def test_the_ids_of_the_authors_chat_format(model):
    start = [151644, 8948, 198, 2610, 525, 264, 10950, 17847, 13, 151645, 198, 151644, 872, 198]
    picture = [24669, 220, 16, 25, 220, 151857, *[151859] * 256, 151858, 198]
    end = [3838, 374, 419, 30, 151645, 198, 151644, 77091, 198]
    assert prompt_ids(model, [user_turn("What is this?", [noise(9, 9)])]) == start + picture + end
