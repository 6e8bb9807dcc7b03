"""First-generation Qwen-VL against its reference, from the file to the logits."""

import numpy as np
import pytest

import foveal
from tests.support.checkpoints import copy, edit_json, noise
from tests.support.engine import forced_together
from tests.support.helpers import assert_follows, prompt_ids
from tests.support.oracle import user_turn
from tests.support.qwen_vl_reference import QwenVl
from tests.support.remote_checkpoints import QWEN_VL, QWEN_VL_CONFIG, RANKS, qwen_vl_checkpoint

TRAINED = QWEN_VL_CONFIG["seq_length"]
PICTURES = [noise(150, 90), noise(500, 700, seed=1), noise(30, 30, seed=2)]
PROMPTS = {
    "one picture": [user_turn("What is this?", PICTURES[:1])],
    "three pictures": [user_turn("Which is <ref>the cat</ref>?", PICTURES)],
    "text": [user_turn("\nA line break starts this, and e\u0301 is composed.")],
    "second turn": [
        user_turn("Be brief.") | {"role": "system"},
        user_turn("What is this?", PICTURES[:1]),
        user_turn("<ref>A cat</ref><box>(1,2),(3,4)</box>") | {"role": "assistant"},
        user_turn("And this?", PICTURES[1:2]),
    ],
}


@pytest.fixture(scope="module")
def checkpoint(qwen):
    return qwen(QWEN_VL)


@pytest.fixture(scope="module")
def model(checkpoint):
    return foveal.load(checkpoint, precision="f32")


@pytest.fixture(scope="module")
def reference(checkpoint):
    return QwenVl(checkpoint)


def of_length(model, tokens):
    return "x" * (tokens - len(prompt_ids(model, "x")) + 1)


def test_features_match_clip_blocks_and_torchs_attention(model, reference):
    np.testing.assert_allclose(
        model.encode(PICTURES[1]).embeddings, reference.picture(PICTURES[1]), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("case", PROMPTS)
def test_ids_and_logits_match(case, model, reference):
    assert prompt_ids(model, PROMPTS[case]) == reference.ids(PROMPTS[case])
    assert_follows(model, reference, PROMPTS[case])


@pytest.mark.parametrize(
    "tokens", [TRAINED - 3, TRAINED, TRAINED + 1, 2 * TRAINED, 2 * TRAINED + 1, 4 * TRAINED + 1]
)
def test_the_rotary_base_follows_the_prompt_and_stays_for_the_answer(tokens, model, reference):
    """Each prompt starts as the last did, so a prefix that was cached with another base would show."""
    assert_follows(model, reference, [user_turn(of_length(model, tokens))])


@pytest.mark.parametrize("setting", ["use_dynamic_ntk", "use_logn_attn"])
def test_each_scaling_can_be_off_and_matters(setting, checkpoint, model, tmp_path):
    edit_json(copy(checkpoint, tmp_path / "off") / "config.json", **{setting: False})
    off, messages = foveal.load(tmp_path / "off", precision="f32"), PROMPTS["three pictures"]
    assert_follows(off, QwenVl(tmp_path / "off"), messages)
    assert np.abs(off.logits(messages) - model.logits(messages)).max() > 0.01


def test_one_batch_holds_requests_with_different_bases(checkpoint, model):
    requests = [
        {"prompt": of_length(model, each), "media": [], "max_tokens": 12} for each in (900, 100, 500, 510)
    ]
    alone = [forced_together(foveal.load(checkpoint, precision="f32"), [each])[0] for each in requests]
    for together, single in zip(forced_together(model, requests), alone, strict=True):
        np.testing.assert_allclose(together, single, rtol=0, atol=1e-4)


def test_the_base_model_continues_plain_text(tmp_path):
    checkpoint = qwen_vl_checkpoint(tmp_path / "base", "raw")
    model, reference = foveal.load(checkpoint, precision="f32"), QwenVl(checkpoint)
    assert prompt_ids(model, PROMPTS["three pictures"]) == reference.ids(PROMPTS["three pictures"])
    assert_follows(model, reference, PROMPTS["one picture"])
    script = iter([RANKS[b" is"], len(RANKS)])
    job = model._job("That", [], {}, lambda _: next(script))
    assert foveal.Stream(model._engine, job, 0).answer.text == " is"
    with pytest.raises(foveal.RequestError, match="Qwen-VL-Chat"):
        model.generate(PROMPTS["second turn"])


@pytest.mark.parametrize("stop", range(3))
def test_a_chat_stops_at_each_of_its_three_tokens(stop, model):
    assert len(model._forced("Hello", [], {}, [50, len(RANKS) + stop, 51])) == 2


def test_what_it_cannot_take_is_refused(checkpoint, model, film, tmp_path):
    with pytest.raises(foveal.RequestError, match="no video"):
        model.generate("Hello", [film])
    folder = copy(checkpoint, tmp_path / "changed")
    vocabulary = (folder / "qwen.tiktoken").read_text().splitlines()
    for lines, reason in (
        (vocabulary[:-1], "image_start_id"),
        (vocabulary[1:], "lacks"),
        (["a b c"], "not a tiktoken"),
    ):
        (folder / "qwen.tiktoken").write_text("\r\n".join(lines))
        with pytest.raises(foveal.ModelError, match=reason):
            foveal.load(folder)
    for settings, reason in (({"rotary_pct": 0.5}, "rotary_pct"), ({"visual": ...}, "no vision encoder")):
        edit_json(folder / "config.json", **settings)
        with pytest.raises(foveal.ModelError, match=reason):
            foveal.load(folder)
