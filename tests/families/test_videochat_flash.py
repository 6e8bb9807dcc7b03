"""VideoChat-Flash against its reference, from the file to the logits."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import foveal
from foveal.checkpoint.source import locate
from foveal.compiler.cache import compiled
from foveal.compiler.recipe import Recipe
from foveal.engine.hico import evenly
from foveal.families.videochat_flash.inputs import ClipInputs
from foveal.media.pictures import Picture
from foveal.media.videos import Video
from foveal.prompt.inputs import Framing
from tests.support.checkpoints import edit_json, edit_tensors, noise
from tests.support.engine import count_work, forced_together
from tests.support.films import write_film
from tests.support.helpers import assert_follows, assert_refused, built, cli
from tests.support.oracle import user_turn
from tests.support.remote_checkpoints import VIDEOCHAT, changed, compressing, write_adapter
from tests.support.videochat_reference import VideoChat, best_grid, sampled_frames

INPUTS = ClipInputs(grids=[(a, b) for a in range(1, 7) for b in range(1, 7)], stitched=True)


@pytest.fixture(scope="module")
def checkpoint(qwen):
    return qwen(VIDEOCHAT)


@pytest.fixture(scope="module")
def model(checkpoint):
    return foveal.load(checkpoint, precision="f32")


@pytest.fixture(scope="module")
def reference(checkpoint):
    return VideoChat(checkpoint)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Lossless, so that its frames are the same on every machine. Eight of the eleven are sampled."""
    path = tmp_path_factory.mktemp("clip") / "clip.mov"
    return write_film(
        path, count=11, rate=3, codec="png", prepare=lambda stream: setattr(stream, "pix_fmt", "rgb24")
    )


def test_features_match_internvl_blocks_and_plain_merging(model, reference, clip):
    picture = noise(430, 400)
    for ours, theirs in (
        (model.encode(clip), reference.video(clip)[0]),
        (model.encode(picture), reference.picture(picture)),
        (model.encode(picture, detail="low"), reference.picture(picture, tiled=False)),
    ):
        np.testing.assert_allclose(ours.embeddings, theirs, rtol=0, atol=1e-3)


@pytest.mark.parametrize("case", ["video", "picture", "picture and video", "text", "second turn"])
def test_logits_match(case, model, reference, clip):
    pictures, videos = (
        [noise(300, 100, seed=1)] * ("picture" in case),
        [clip] * ("video" in case or "turn" in case),
    )
    messages = [user_turn("What is this?", pictures, videos)]
    if case == "second turn":
        messages += [user_turn("A cat.") | {"role": "assistant"}, user_turn("And then?")]
    assert_follows(model, reference, messages)


@pytest.mark.parametrize("kind", ["uniform", "attention", "uniform0_attention", "uniform1_attention"])
def test_hico_matches(kind, checkpoint, model, clip, tmp_path):
    folder = compressing(checkpoint, tmp_path, kind)
    ours, messages = foveal.load(folder, precision="f32"), [user_turn("What is this? " * 25, videos=[clip])]
    assert_follows(ours, VideoChat(folder), messages)
    assert np.abs(ours.logits(messages) - model.logits(messages)).max() > 0.05
    np.testing.assert_allclose(ours.logits("Hello"), model.logits("Hello"), rtol=0, atol=1e-4)


def test_hico_reuses_no_prefix_and_shares_batches(checkpoint, clip, tmp_path):
    folder = compressing(checkpoint, tmp_path)
    requests = [
        {"prompt": text, "media": media, "max_tokens": 4 + len(text) % 5}
        for text, media in [
            ("Who?", [clip]),
            ("Hello there", []),
            ("Who is it?", [clip]),
            ("Hello to you", []),
        ]
    ]
    alone = [forced_together(foveal.load(folder, precision="f32"), [each])[0] for each in requests]
    model = foveal.load(folder, precision="f32", max_batch=3)
    work = count_work(model)
    for _ in ("cold", "warm"):
        for together, single in zip(forced_together(model, requests), alone, strict=True):
            np.testing.assert_allclose(together, single, rtol=0, atol=1e-4)
    assert work["passes"] == 2
    with pytest.raises(foveal.RequestError, match="one image or video"):
        model.generate("Hello", [clip, clip])


def test_a_request_that_is_cancelled_between_stages_harms_no_other(checkpoint, clip, tmp_path):
    model = foveal.load(compressing(checkpoint, tmp_path), precision="f32", max_batch=1)
    expected, engine = model.logits("Who?", [clip]), model._engine
    with model.stream("What is this?", [clip]) as stream:
        engine.run_until(lambda: stream._job.computed == len(stream._job.keys))
        engine._step()
        assert not stream._job.token_ids
        assert stream._job.progress < 1
    np.testing.assert_array_equal(model.logits("Who?", [clip]), expected)


def test_the_hico_flag(checkpoint, model, clip, vlm, tmp_path):
    off = foveal.load(compressing(checkpoint, tmp_path), precision="f32", hico=False)
    np.testing.assert_array_equal(off.logits("Who?", [clip]), model.logits("Who?", [clip]))
    source = locate(checkpoint)
    assert compiled(source, Recipe("f32", hico=False)) == compiled(source, Recipe("f32"))
    assert_refused(cli("run", "Hi", "-m", checkpoint, "--hico"), "layer 18", "llm_compress_layer_list")
    with pytest.raises(foveal.ModelError, match="VideoChat-Flash alone"):
        foveal.load(vlm, hico=True)
    with pytest.raises(foveal.ModelError, match="compiled for hico False"):
        foveal.load(foveal.export(checkpoint, tmp_path / "plain"), hico=True)

    edit_json(tmp_path / "changed" / "config.json", mm_llm_compress=False, num_hidden_layers=28)
    facts = json.loads(cli("inspect", tmp_path / "changed", "--hico", "--json").stdout)
    assert [tuple(each.values()) for each in facts["decoder"]["drops"]] == [
        (4, 0.75, False),
        (18, 0.25, True),
    ]


@given(st.integers(1, 9000), st.floats(0, 1))
def test_even_drops_round_as_torch_does(total, share):
    for whole, count in ((total, int(total * share)), (295, 73), (386, 96)):  # NumPy's differs on these two
        assert evenly(whole, count).tolist() == torch.linspace(0, whole - 1, count, dtype=torch.long).tolist()


def frames_of(count, rate, **framing):
    times = INPUTS.lay_out_video(Video((8, 8), b"", count, rate, None), Framing(**framing)).outline.times
    return [round(time * (rate or 1)) for time in times]


@given(
    st.one_of(st.integers(1, 130), st.integers(1, 200_000)), st.sampled_from([0.2, 1, 12.5, 30000 / 1001, 60])
)
def test_frames_are_the_authors(count, rate):
    assert frames_of(count, rate) == sampled_frames(count, rate)


def test_frames_by_the_authors_examples_and_by_request():
    assert [len(frames_of(*each)) for each in [(5, 30), (50, 25), (3000, 30), (108_000, 30)]] == [
        8,
        48,
        96,
        512,
    ]
    assert frames_of(300, 30)[:5] == [1, 6, 11, 15, 20]
    assert [len(frames_of(108_000, 30, max_frames=most)) for most in (1, 16, 18, 640)] == [4, 16, 16, 640]
    assert len(set(frames_of(300, 30, max_frames=3))) == 3
    assert [len(frames_of(300, 30, fps=fps)) for fps in (0.01, 2, 1000)] == [4, 20, 300]
    assert frames_of(6, None) == [0, 1, 2, 3, 4, 5, 5, 5]


@given(st.integers(1, 3000), st.integers(1, 3000))
def test_grids_are_the_authors(width, height):
    columns, rows = best_grid(width, height)
    layout = INPUTS.lay_out_picture(Picture((width, height), b"", None), Framing())
    assert (layout.outline.grid, layout.tokens) == ((1, 8 * rows, 8 * columns), 64 * (1 + rows * columns))
    assert INPUTS.tokens(layout.outline) == layout.tokens
    assert (
        INPUTS.lay_out_picture(Picture((width, height), b"", None), Framing(max_pixels=110_000)).passes <= 3
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"architectures": "VideoChatFlashQwenForCausalLM"},
        {"architectures": ...},
        {"image_grid_pinpoints": [[224 * a, 224 * b] for a in range(1, 7) for b in range(1, 7)]},
        {"image_grid_pinpoints": "[(224, 224), (448, 224)]"},
    ],
)
def test_other_spellings_of_the_config(settings, checkpoint, model, tmp_path):
    other, request = (
        foveal.load(changed(checkpoint, tmp_path, **settings), precision="f32"),
        ("Hi", [noise(300, 100)]),
    )
    np.testing.assert_array_equal(other.logits(*request), model.logits(*request))


def test_gamma_for_layer_scales_and_a_bare_vocabulary(checkpoint, model, clip, tmp_path):
    folder = changed(checkpoint, tmp_path)
    tensors = load_file(checkpoint / "model.safetensors")
    renamed = {
        name.replace("weight", "gamma") if ".ls" in name else name: each for name, each in tensors.items()
    }
    save_file(renamed, folder / "model.safetensors")
    stored = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(stored["model"]["vocab"]))
    (folder / "merges.txt").write_text(
        "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in stored["model"]["merges"])
    )
    edit_json(
        folder / "tokenizer_config.json",
        added_tokens_decoder={each.pop("id"): each for each in stored["added_tokens"]},
    )
    request = ("What is in this picture?  12 안녕 <image>", [clip])
    np.testing.assert_array_equal(
        foveal.load(folder, precision="f32").logits(*request), model.logits(*request)
    )


def test_an_adapter_as_the_authors_trainer_saves_it(checkpoint, tmp_path):
    adapter, merged, layer = (
        tmp_path / "adapter",
        changed(checkpoint, tmp_path),
        "model.layers.1.self_attn.q_proj",
    )
    down, up = write_adapter(adapter, checkpoint, layer, 64, 64)
    projector = {"model.mm_projector.mlp.2.bias": torch.randn(64)}
    torch.save(
        {f"base_model.model.{name}": each for name, each in projector.items()},
        adapter / "non_lora_trainables.bin",
    )
    edit_tensors(
        merged,
        lambda tensors: tensors.update(
            projector | {f"{layer}.weight": tensors[f"{layer}.weight"] + up @ down}
        ),
    )
    ours, theirs = (
        foveal.load(each, precision="f32").logits("Hi", [noise(50, 50)]) for each in (adapter, merged)
    )
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"mm_vision_tower": "siglip-so400m"},
        {"mm_vision_select_layer": -25, "mm_vision_tower": "umt-large"},
        {"image_grid_pinpoints": [[448, 224]], "mm_vision_tower": "umt-hd-large"},
        {"mm_newline_position": "frame"},
        {"image_aspect_ratio": "pad"},
        {"image_grid_pinpoints": "all"},
        {"llm_compress_layer_list": [2, 1], "mm_llm_compress": True},
        {"llm_image_token_ratio_list": [1, 0.5], "mm_llm_compress": True},
    ],
)
def test_settings_that_would_change_the_numbers_are_refused(settings, checkpoint, tmp_path):
    with pytest.raises(foveal.ModelError, match=next(iter(settings))):
        foveal.load(changed(checkpoint, tmp_path, **settings))


def test_an_answer_stops_at_im_end_and_the_penalty_skips_the_prompt(model):
    assert len(model._forced("Hello", [], {}, [50, 2, 51, 52])) == 2
    first = int(model.logits("Hello").argmax())
    prompt = built(model, "Hello")
    assert not model._prompts.penalised(prompt)
    assert model.generate("Hello", max_tokens=1, repetition_penalty=100).token_ids == [first]
