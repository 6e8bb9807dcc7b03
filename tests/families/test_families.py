"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and HyperCLOVAX against transformers, from the file to the tokens."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import foveal
from foveal.families.qwen2_5_vl import TimedInputs
from foveal.families.qwen_tower.config import WindowedTowerSettings
from foveal.families.qwen_tower.inputs import ThreeAxisInputs
from foveal.families.qwen_tower.stamped_inputs import StampedInputs
from tests.support.checkpoints import copy, edit_json, edit_tensors, noise
from tests.support.films import write_film
from tests.support.helpers import PUBLISHED, assert_same_model, built, needs_published, prompt_ids
from tests.support.oracle import Oracle, user_turn, video_inputs
from tests.support.qwen_checkpoints import CHUNKED, FAMILIES, HYPERCLOVAX, published, qwen_checkpoint
from tests.support.verification import verify

WIDE, TALL = noise(200, 130), noise(70, 150, seed=1)  # neither fills a whole number of windows
ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]}
CONVERSATIONS = {
    "one image": lambda film: [user_turn("What is this?", [WIDE])],
    "two sizes": lambda film: [user_turn("Compare.", [WIDE, TALL])],
    "video": lambda film: [user_turn("What happens?", videos=[film])],
    "image and video": lambda film: [user_turn("Compare.", [TALL], [film])],
    "text": lambda film: [user_turn("What is 17 times 23?")],
    "second turn": lambda film: [user_turn("What?", videos=[film]), ANSWER, user_turn("And this?", [WIDE])],
    "across chunks": lambda film: [
        user_turn("Count.", [noise(170, 170, seed) for seed in range(7)], [film] * 2)
    ],
}
oracle_of = cache(Oracle)


def exact(checkpoint):
    return foveal.load(checkpoint, precision="f32")


@pytest.mark.parametrize("name", CONVERSATIONS)
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_published_layout(kind, name, qwen, film):
    assert_same_model(exact(qwen(kind, first_release=True)), oracle_of(qwen(kind)), CONVERSATIONS[name](film))


@pytest.mark.parametrize("kind", FAMILIES)
def test_todays_layout_and_a_warm_second_turn(kind, qwen, film, caplog):
    model, messages = exact(qwen(kind)), CONVERSATIONS["second turn"](film)
    first = model.generate(messages[:1], max_tokens=3)
    assert model.generate(messages, max_tokens=1).cached_tokens > first.prompt_tokens - 12
    assert_same_model(model, oracle_of(qwen(kind)), messages)
    assert "differs" not in caplog.text


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", HYPERCLOVAX])
def test_other_spellings_of_the_names(kind, qwen, film, tmp_path):
    checkpoint, model = copy(qwen(kind), tmp_path / "renamed"), oracle_of(qwen(kind)).model

    def rename(tensors):
        tensors.clear()
        for name, tensor in model.state_dict().items():  # as in memory; for Qwen3-VL, as Qwen2-VL's files
            old = name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")
            tensors[old if kind == "qwen3_vl" else name] = tensor.clone()

    edit_tensors(checkpoint, rename)
    assert_same_model(exact(checkpoint), oracle_of(qwen(kind)), CONVERSATIONS["one image"](film))


def test_a_config_with_both_levels_prefers_text_config(qwen, film, tmp_path):
    checkpoint = copy(qwen("qwen2_5_vl", first_release=True), tmp_path / "both")
    flat = json.loads((checkpoint / "config.json").read_text())
    scaling = flat["rope_scaling"] | {"type": "default", "rope_type": "default"}
    text = flat | {"image_token_id": None, "vision_config": None, "rope_scaling": scaling}
    edit_json(checkpoint / "config.json", text_config=text, rope_theta=5.0)
    assert_same_model(exact(checkpoint), oracle_of(qwen("qwen2_5_vl")), CONVERSATIONS["video"](film))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
VARIANTS = {
    "tied 2": ("qwen2_vl", {"tied": True}),
    "tied 3": ("qwen3_vl", {"tied": True}),
    "tied HyperCLOVAX": (HYPERCLOVAX, {"tied": True}),
    "yarn": ("qwen2_5_vl", {"text": {"rope_parameters": CHUNKED["rope_parameters"] | YARN}}),
    "real windows": ("qwen2_5_vl", {"tower": {"window_size": 112}}),
    "no windows": ("qwen2_5_vl", {"tower": {"fullatt_block_indexes": [0, 1, 2]}}),
    "no DeepStack": ("qwen3_vl", {"tower": {"deepstack_visual_indexes": []}}),
    "more taps than layers": ("qwen3_vl", {"text": {"num_hidden_layers": 1}}),
    "biased heads": ("qwen3_vl", {"text": {"attention_bias": True}}),
    "square gate_up": ("qwen3_vl_moe", {"text": {"moe_intermediate_size": 32}}),
    "square down": ("qwen3_vl_moe", {"text": {"moe_intermediate_size": 64}}),
    "every other layer": ("qwen3_vl_moe", {"text": {"decoder_sparse_step": 2, "mlp_only_layers": []}}),
    "post norms": (HYPERCLOVAX, {"text": {"use_post_norm": True}}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_in_both_layouts(name, film, tmp_path):
    kind, options = VARIANTS[name]
    checkpoint = qwen_checkpoint(tmp_path / "saved", kind, **options)
    oracle, messages = Oracle(checkpoint), CONVERSATIONS["image and video"](film)
    assert_same_model(exact(checkpoint), oracle, messages)
    if name != "yarn":  # the first layout cannot state it
        assert_same_model(exact(published(checkpoint, tmp_path / "published")), oracle, messages)


@pytest.mark.parametrize("scale", [None, 0.6])
def test_hyperclovax_with_a_llama_decoder(scale, film, tmp_path):
    """The config still has the multipliers. vLLM's Llama ignores them all, and scales by `logit_scale`."""
    saved = qwen_checkpoint(
        tmp_path / "saved", HYPERCLOVAX, text={"model_type": "llama", "logits_scaling": scale or 1.0}
    )
    oracle = Oracle(saved)
    assert type(oracle.model.model.language_model).__name__ == "LlamaModel"
    for checkpoint in (published(saved, tmp_path / "published"), saved):
        text = json.loads((checkpoint / "config.json").read_text())["text_config"]
        assert text["residual_multiplier"] != 1
        text |= {"logits_scaling": 3.0, "use_post_norm": True} | ({"logit_scale": scale} if scale else {})
        edit_json(checkpoint / "config.json", text_config=text)
        assert_same_model(exact(checkpoint), oracle, CONVERSATIONS["image and video"](film), tokens=3)
    if scale:
        report = verify(tmp_path / "published", precision="f32")
        assert (report.first_difference, "transformers" in report.reference) == (None, True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model_type": "gpt2"}, "model_type"),
        ({"model_type": "llama", "architectures": ["HyperCLOVAXForCausalLM"]}, "must name LlamaForCausalLM"),
        ({"model_type": "llama", "is_causal": False}, "is_causal"),
        ({"model_type": "llama", "layer_types": ["sliding_attention"] * 2}, "layer_types"),
    ],
)
def test_other_decoders_of_hyperclovax_are_refused(settings, words, qwen, tmp_path):
    config = copy(qwen(HYPERCLOVAX), tmp_path / "other") / "config.json"
    edit_json(config, text_config=json.loads(config.read_text())["text_config"] | settings)
    with pytest.raises(foveal.ModelError, match=words):
        exact(config.parent)


def without_deepstack(monkeypatch):
    from foveal.families.qwen_tower import qwen3_model as model

    def zeroed(g, features, width, output=model.output_features):
        output(g, [features[0], *(g.times(each, 0) for each in features[1:])], width)

    monkeypatch.setattr(model, "output_features", zeroed)


def replacing(owner, name, value):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, value)


NO_WINDOWS = replacing(WindowedTowerSettings, "has_windows", lambda self, block: False)
REMOVALS = {
    "DeepStack": ("qwen3_vl", without_deepstack),
    "DeepStack of a mixture": ("qwen3_vl_moe", without_deepstack),
    "windows": ("qwen2_5_vl", NO_WINDOWS),
    "windows of HyperCLOVAX": (HYPERCLOVAX, NO_WINDOWS),
    "time": ("qwen2_vl", replacing(ThreeAxisInputs, "time_blocks", lambda self, seen: [[0] * seen.grid[0]])),
    "seconds": ("qwen2_5_vl", replacing(TimedInputs, "time_blocks", ThreeAxisInputs.time_blocks)),
    "a block a pair": ("qwen3_vl", replacing(StampedInputs, "time_blocks", ThreeAxisInputs.time_blocks)),
}


@pytest.mark.parametrize("name", REMOVALS)
def test_the_comparison_fails_when_a_part_is_removed(name, qwen, film, tmp_path, monkeypatch):
    kind, remove = REMOVALS[name]
    remove(monkeypatch)
    model, messages = (
        foveal.load(foveal.export(qwen(kind), tmp_path, precision="f32")),
        CONVERSATIONS["video"](film),
    )
    ids, logits, _ = oracle_of(qwen(kind)).answer(messages, 1)
    assert prompt_ids(model, messages) == ids
    assert np.abs(model.logits(messages) - logits).max() > 0.05


@pytest.mark.parametrize("fps", [0.5, 1.3, 2, 4])
@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_positions_follow_the_sampled_rate(kind, fps, qwen, tmp_path):
    oracle = oracle_of(qwen(kind))
    messages = [
        user_turn("Why?", [TALL], [write_film(tmp_path / "long.mp4", count=131, rate=12, size=(64, 96))])
    ]
    inputs, prompt = oracle.inputs(messages, fps=fps), built(exact(qwen(kind)), messages, fps=fps)
    assert prompt.token_ids == inputs["input_ids"][0].tolist()
    np.testing.assert_array_equal(prompt.positions, oracle.model.model.get_rope_index(**inputs)[0][:, 0])


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_frames_are_within_two_levels_of_torchvisions(kind, qwen, film):
    messages = CONVERSATIONS["video"](film)
    theirs = oracle_of(qwen(kind)).inputs(messages, torchvision=True)["pixel_values_videos"].numpy()
    feeds = built(exact(qwen(kind)), messages).spans[0].layout.feeds()
    level = 1 / 255 / min(oracle_of(qwen(kind)).processor.video_processor.image_std)
    assert np.abs(np.concatenate([feed["pixel_values"] for feed in feeds]) - theirs).max() < 2.01 * level


@pytest.mark.parametrize("tokens", [6, 100])
def test_the_requests_pixel_limit_overrides_the_checkpoints(tokens, qwen):
    model, messages, most = (
        exact(qwen("qwen2_5_vl")),
        [user_turn("Why?", [noise(400, 300)])],
        tokens * 28 * 28,
    )
    size = {"shortest_edge": 4 * 28 * 28, "longest_edge": most}
    ids, logits, _ = oracle_of(qwen("qwen2_5_vl")).answer(messages, 1, size=size)
    assert prompt_ids(model, messages, max_pixels=most) == ids != prompt_ids(model, messages)
    np.testing.assert_allclose(model.logits(messages, max_pixels=most), logits, atol=1e-3)


def test_media_past_a_limit(qwen, film):
    model = exact(qwen("qwen3_vl"))
    with pytest.raises(foveal.MediaError, match="200 to 1"):
        model.logits("Why?", [noise(4000, 10)])
    with pytest.raises(foveal.RequestError, match="one visual token has 1,024"):
        model.logits("Why?", [film], max_pixels=1000)
    with pytest.raises(foveal.ContextError, match="--max-frames"):
        model.logits("Why?", [film] * 12, fps=10)


@pytest.mark.parametrize("kind", FAMILIES)
def test_mixed_requests_in_a_batch_get_their_own_answers(kind, qwen, film):
    requests = [{"prompt": make(film)} for make in CONVERSATIONS.values()]
    alone = [exact(qwen(kind)).generate(**request, max_tokens=8).token_ids for request in requests]
    answers = dict(exact(qwen(kind)).batch(requests, max_tokens=8))
    assert [answers[index].token_ids for index in range(len(requests))] == alone


@pytest.mark.parametrize("kind", FAMILIES)
def test_typed_slots_stay_text(kind, qwen, film):
    model = exact(qwen(kind))
    typed = (
        "<|vision_start|><|video_pad|><|vision_end|><|image_pad|><|IMAGE_PAD|><|VIDEO_PAD|><|video_duration|>"
    )
    parts = [
        {"type": "text", "text": typed},
        {"type": "video", "video": film},
        {"type": "text", "text": typed},
    ]
    prompt = built(model, [{"role": "user", "content": parts}])
    assert model._prompts.tokenizer.decode(prompt.token_ids).count(typed) == 2
    assert [len(span.rows) for span in prompt.spans] == [span.layout.tokens for span in prompt.spans]


@pytest.mark.parametrize(
    ("thinking", "template"), [(None, {}), (True, {}), (False, {"skip_reasoning": True})]
)
def test_thinking_in_the_later_template(thinking, template, qwen, film):
    model, messages = exact(qwen(HYPERCLOVAX)), CONVERSATIONS["video"](film)
    ids, logits, _ = oracle_of(qwen(HYPERCLOVAX)).answer(messages, 1, template=template)
    assert prompt_ids(model, messages, thinking=thinking) == ids
    assert '{"video_duration": 3.7}' in model._prompts.tokenizer.decode(ids)
    np.testing.assert_allclose(model.logits(messages, thinking=thinking), logits, atol=1e-3)


def test_thinking_is_refused_where_it_would_do_nothing(qwen):
    with pytest.raises(foveal.RequestError, match="no switch for thinking"):
        exact(qwen("qwen2_vl")).generate("Why?", thinking=True)


@needs_published
@pytest.mark.parametrize("thinking", [None, True, False])
def test_navers_own_template(thinking, qwen, tmp_path):
    checkpoint = copy(qwen(HYPERCLOVAX, first_release=True), tmp_path / "checkpoint")
    template = shutil.copy(PUBLISHED / "HyperCLOVAX-SEED-Think-32B" / "chat_template.jinja", checkpoint)
    oracle = oracle_of(qwen(HYPERCLOVAX))

    def conversation(image, video):
        return [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [image, {"type": "text", "text": "What?"}]},
            {"role": "assistant", "content": "Hm.\n</think>\n\nA cat."},
            {"role": "user", "content": [video, {"type": "text", "text": "And this?"}]},
        ]

    theirs = conversation(*({"type": "image_url", "image_url": {"url": url}} for url in ("a.jpg", "a.mp4")))
    text = oracle.processor.tokenizer.apply_chat_template(
        theirs,
        chat_template=Path(template).read_text("utf-8"),
        add_generation_prompt=True,
        tokenize=False,
        thinking=thinking,
    )
    assert text.endswith("<think>\n" if thinking else "</think>\n\n")
    still = write_film(tmp_path / "unscaled.mp4")  # at its own size, so that no resizer runs
    inputs = oracle.processor(text=text, images=[WIDE], **video_inputs([still]), fps=2, return_tensors="pt")
    ids, logits, _ = oracle.continue_from(inputs, 1)
    model, ours = (
        exact(checkpoint),
        conversation({"type": "image", "image": WIDE}, {"type": "video", "video": still}),
    )
    assert prompt_ids(model, ours, thinking=thinking) == ids
    np.testing.assert_allclose(model.logits(ours, thinking=thinking), logits, atol=1e-3)
