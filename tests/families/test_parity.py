"""Small random checkpoints against transformers, from the picture to the tokens."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import foveal
from foveal.media.opening import open_medium
from foveal.prompt.inputs import Framing
from tests.support.checkpoints import copy, edit_json, edit_tensors, noise, text_checkpoint, vision_checkpoint
from tests.support.helpers import assert_same_model
from tests.support.oracle import Oracle, user_turn

LONG = [{"role": "user", "content": "What is 17 times 23, in words? " * 20}]  # several prefill chunks


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


TRAINED = {"factor": 8.0, "original_max_position_embeddings": 256}
TEXT_MODELS = {
    "llama": {},
    "qwen2": {"kind": "qwen2"},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "wide heads": {"head_dim": 32, "num_key_value_heads": 4},
    "bf16 shards": {"dtype": torch.bfloat16, "shard": "60KB"},
    "f16": {"dtype": torch.float16},
    "relu": {"hidden_act": "relu"},
    "gelu": {"hidden_act": "gelu"},
    "quick gelu": {"hidden_act": "quick_gelu"},
    "theta": rope("default"),
    "linear rope": rope("linear", factor=4.0),
    "llama3 rope": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED),
    "yarn": {"kind": "qwen2", **rope("yarn", **TRAINED)},
}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_model(name, tmp_path):
    checkpoint = text_checkpoint(tmp_path, **TEXT_MODELS[name])
    assert_same_model(foveal.load(checkpoint, precision="f32"), Oracle(checkpoint), LONG)


@pytest.mark.parametrize("change", [rope("default"), {"rms_norm_eps": 1e-6}, {"hidden_act": "gelu"}])
def test_a_wrong_setting_would_be_noticed(change, llama, tmp_path):
    changed = copy(llama, tmp_path / "changed")
    edit_json(changed / "config.json", **change)
    logits = foveal.load(changed, precision="f32").logits(LONG)
    assert np.abs(logits - Oracle(llama).answer(LONG, 1)[1]).max() > 1e-2


@pytest.mark.parametrize(
    "layout",
    [
        {"rope_parameters": ..., "rope_theta": 500.0, "rope_scaling": None},
        {"rope_parameters": ..., "rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": ..., "rms_norm_eps": ..., "hidden_act": ..., "tie_word_embeddings": ...},
    ],
)
def test_older_config_layouts(layout, llama, tmp_path):
    checkpoint = copy(llama, tmp_path / "old")
    edit_json(checkpoint / "config.json", **layout)
    assert_same_model(foveal.load(checkpoint, precision="f32"), Oracle(checkpoint), LONG)


def test_a_stored_head_that_contradicts_the_tie_is_used_and_reported(llama, tmp_path, caplog):
    checkpoint = copy(llama, tmp_path / "conflict")
    edit_json(checkpoint / "config.json", tie_word_embeddings=True)
    assert_same_model(foveal.load(checkpoint, precision="f32"), Oracle(checkpoint), LONG)
    assert "lm_head.weight differs from the embeddings" in caplog.text


def test_a_tie_stated_only_in_text_config(vlm, tmp_path):
    stored, tied = copy(vlm, tmp_path / "stored"), copy(vlm, tmp_path / "tied")
    table = "model.text_model.embed_tokens.weight"
    edit_tensors(stored, lambda tensors: tensors.update({"lm_head.weight": tensors[table].clone()}))
    edit_tensors(tied, lambda tensors: tensors.pop("lm_head.weight"))
    text = Oracle(vlm).model.config.text_config.to_dict() | {"tie_word_embeddings": True}
    edit_json(tied / "config.json", text_config=text, tie_word_embeddings=...)
    assert_same_model(foveal.load(tied, precision="f32"), Oracle(stored), [user_turn("Hello")])


def test_the_checkpoints_repetition_penalty_applies(llama, tmp_path):
    checkpoint = copy(llama, tmp_path / "penalised")
    edit_json(checkpoint / "generation_config.json", repetition_penalty=1.7)
    assert_same_model(foveal.load(checkpoint, precision="f32"), Oracle(checkpoint), LONG, tokens=40)
    assert Oracle(checkpoint).answer(LONG, 40)[2] != Oracle(llama).answer(LONG, 40)[2]


def test_a_model_without_a_template_continues_plain_text(llama, tmp_path):
    checkpoint = copy(llama, tmp_path / "base")
    (checkpoint / "chat_template.jinja").unlink()
    oracle, model = Oracle(checkpoint), foveal.load(checkpoint, precision="f32")
    expected = oracle.model(**oracle.processor("A cat on", return_tensors="pt")).logits[0, -1].detach()
    np.testing.assert_allclose(model.logits("A cat on"), expected, atol=1e-3)
    with pytest.raises(foveal.RequestError, match="no chat template"):
        model.generate([{"role": "system", "content": "a"}, {"role": "user", "content": "b"}])


@pytest.fixture(scope="module")
def oracle(vlm):
    return Oracle(vlm)


CONVERSATIONS = {
    "text": [user_turn("What is this?")],
    "wide": [user_turn("What is this?", [noise(200, 120)])],
    "two sizes": [user_turn("Compare.", [noise(40, 90), noise(64, 64, seed=1)])],
    "the same twice": [user_turn("Compare.", [noise(50, 50), noise(50, 50)])],
    "across chunks": [user_turn("Count.", [noise(60, 60, seed) for seed in range(9)])],
    "second turn": [
        user_turn("What is this?", [noise(30, 10)]),
        {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]},
        user_turn("And this?", [noise(1, 1)]),
    ],
}


@pytest.mark.parametrize("detail", ["full", "low"])
@pytest.mark.parametrize("name", CONVERSATIONS)
def test_vision_model(name, detail, model, oracle):
    assert_same_model(model, oracle, CONVERSATIONS[name], detail=detail)


def test_a_tile_that_patches_do_not_fill(tmp_path):
    checkpoint = vision_checkpoint(tmp_path, tile=36, hidden_act="gelu")
    assert_same_model(foveal.load(checkpoint, precision="f32"), Oracle(checkpoint), CONVERSATIONS["wide"])


@pytest.fixture(scope="module")
def tiling(folder):
    return foveal.load(folder)._prompts.vision.inputs


@given(width=st.integers(1, 300), height=st.integers(1, 300), edge=st.sampled_from([20, 70, 96, 128]))
@example(width=4000, height=10, edge=96)
@example(width=27, height=257, edge=128)
def test_tiles_have_the_references_pixels(tiling, oracle, width, height, edge):
    picture = noise(width, height)
    expected = oracle.processor.image_processor([picture], size={"longest_edge": edge})["pixel_values"][0]
    layout = tiling.model_copy(update={"longest_edge": edge}).lay_out_picture(open_medium(picture), Framing())
    tiles = np.concatenate([feed["pixel_values"] for feed in layout.feeds()])
    np.testing.assert_array_equal(tiles, expected)
    assert (layout.passes, layout.tokens) == (
        len(tiles),
        tiling.fill("<image>", layout.outline).count("<image>"),
    )


def test_max_pixels_is_the_reference_at_a_smaller_size(model, oracle):
    messages = CONVERSATIONS["wide"]
    ids, logits, _ = oracle.answer(messages, 1, size={"longest_edge": 64})
    assert model.generate(messages, max_pixels=4 * 32 * 32, max_tokens=1).prompt_tokens == len(ids)
    np.testing.assert_allclose(model.logits(messages, max_pixels=4 * 32 * 32), logits, atol=1e-3)
    with pytest.raises(foveal.RequestError, match="one tile has 1,024"):
        model.logits(messages, max_pixels=1000)
