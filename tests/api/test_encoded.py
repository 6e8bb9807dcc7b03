"""Encoded media: made by a model or by a user, saved, and given back."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch

import foveal
from tests.support.checkpoints import copy, edit_json, noise
from tests.support.engine import count_work
from tests.support.helpers import cli
from tests.support.oracle import Oracle, user_turn
from tests.support.qwen_checkpoints import FAMILIES, qwen_checkpoint

PICTURE = noise(200, 130)


@pytest.mark.parametrize("kind", ["idefics3", *FAMILIES])
def test_saved_media_give_the_same_logits_with_no_tower(kind, qwen, vlm, film, tmp_path):
    checkpoint = vlm if kind == "idefics3" else qwen(kind)
    maker, user = (foveal.load(checkpoint, precision="f32") for _ in range(2))
    still, moving = maker.encode(PICTURE), maker.encode(film, fps=3)
    assert (still.kind, moving.kind, moving.duration) == ("image", "video", 3.7)
    still.save(tmp_path / "still.safetensors")
    moving.save(tmp_path / "moving")
    expected, work = maker.logits("Why?", [film, PICTURE], fps=3), count_work(user)
    for media in (
        [moving, still],
        [tmp_path / "moving", (tmp_path / "still.safetensors").read_bytes()],
        [foveal.EncodedMedium.load(tmp_path / "moving"), still],
    ):
        np.testing.assert_allclose(user.logits("Why?", media), expected, atol=1e-5)
    assert work["passes"] == 0
    stored = safetensors.numpy.load_file(tmp_path / "moving")
    np.testing.assert_array_equal(stored["embeddings"], moving.embeddings)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_embeddings_from_transformers(kind, qwen, film):
    oracle, messages = Oracle(qwen(kind)), [user_turn("Why?", [PICTURE], [film])]
    inputs = oracle.inputs(messages)

    def own(pixels, grid, **timing):
        seen = oracle.model.model.visual(inputs[pixels], inputs[grid])
        embeddings = torch.cat([seen.pooler_output, *seen.get("deepstack_features", [])], dim=1)
        return foveal.EncodedMedium(embeddings, inputs[grid], **timing)

    model = foveal.load(qwen(kind), precision="f32")
    video = own("pixel_values_videos", "video_grid_thw", times=model.encode(film).times, duration=3.7)
    logits = model.logits("Why?", [own("pixel_values", "image_grid_thw"), video])
    np.testing.assert_allclose(logits, oracle.answer(messages, 1)[1], atol=1e-3)


def test_only_the_model_that_made_one_takes_it(qwen, tmp_path):
    foveal.load(qwen("qwen2_5_vl"), precision="f32").encode(PICTURE).save(saved := tmp_path / "seen")
    moved_and_quantised = foveal.load(qwen("qwen2_5_vl", first_release=True), precision="int8")
    assert moved_and_quantised.generate("Why?", [saved], max_tokens=1).prompt_tokens > 30
    twin = qwen_checkpoint(tmp_path / "qwen2_5_vl", "qwen2_5_vl", seed=1)  # of the same name and shape
    with pytest.raises(foveal.MediaError, match="encoded by another model"):
        foveal.load(twin).logits("Why?", [saved])


def test_equal_grids_do_not_share_a_cache_entry(qwen):
    model = foveal.load(qwen("qwen2_5_vl"), precision="f32")
    first, second = np.random.default_rng(0).standard_normal((2, 12, 64))
    media = [
        foveal.EncodedMedium(first, (1, 6, 8)),
        foveal.EncodedMedium(second, (1, 6, 8)),
        foveal.EncodedMedium(second, (1, 8, 6)),
        foveal.EncodedMedium(second, (2, 4, 6), times=[0, 1, 2, 3]),
        foveal.EncodedMedium(second, (2, 4, 6), times=[0, 3, 6, 9]),
    ]
    assert len({tuple(model.logits("Why?", [each]).round(3)) for each in media}) == len(media)


@pytest.mark.parametrize(
    ("shape", "grid", "timing", "message"),
    [
        ((6, 64), (1, 4, 6), {}, r"takes embeddings shaped \(6, 192\), not \(6, 64\)"),
        ((5, 192), (1, 4, 6), {}, r"\(6, 192\)"),
        ((6, 192), (1, 3, 8), {}, "has no grid"),
        ((6, 192), (4, 6), {}, "grid"),
        ((12, 192), (2, 4, 6), {}, "Give the times"),
        ((12, 192), (2, 4, 6), {"times": [0, 1]}, "over 2 frames"),
        ((12, 192), (2, 4, 6), {"times": [0, 1, 2, np.nan]}, "times"),
        ((1, 6, 192), (1, 4, 6), {}, r"shaped \(tokens, width\)"),
    ],
)
def test_embeddings_that_do_not_fit(shape, grid, timing, message, qwen):
    with pytest.raises(foveal.MediaError, match=message):
        foveal.load(qwen("qwen3_vl")).logits("Why?", [foveal.EncodedMedium(np.ones(shape), grid, **timing)])


def test_wrong_files(model, tmp_path):
    model.encode(PICTURE).save(tmp_path / "seen")
    data = (tmp_path / "seen").read_bytes()
    for wrong, message in [
        (data[:-9], "not a whole safetensors file"),
        (data.replace(b'format\\":1', b'format\\":2'), "Upgrade Foveal"),
        (safetensors.numpy.save({"weight": np.ones(3)}), "not a saved EncodedMedium"),
    ]:
        with pytest.raises(foveal.MediaError, match=message):
            model.logits("Why?", [wrong])


def test_run_takes_a_saved_medium(folder, model, tmp_path):
    model.encode(PICTURE, detail="low").save(tmp_path / "seen.safetensors")
    result = cli("run", "Why?", tmp_path / "seen.safetensors", "-m", folder, "--max-tokens", 4, "--json")
    assert (
        json.loads(result.stdout)["token_ids"]
        == model.generate("Why?", [PICTURE], detail="low", max_tokens=4).token_ids
    )


def test_a_folder_of_the_first_release_runs_encodes_and_takes_video(folder, model, film, tmp_path):
    path = copy(folder, tmp_path / "first") / "foveal.json"
    manifest = json.loads(path.read_text())
    del manifest["decoder"]["mlp_width"], manifest["decoder"]["additions"]
    del manifest["inputs"]["tile_patches"], manifest["inputs"]["video"]
    edit_json(path, **manifest | {"tower": ..., "fingerprint": ..., "checksums": ...})
    old = foveal.load(path.parent)
    np.testing.assert_array_equal(
        old.logits("Why?", [old.encode(PICTURE), film]), model.logits("Why?", [PICTURE, film])
    )
