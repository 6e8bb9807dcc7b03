"""VideoChat-Flash with the UMT encoder against its reference, at 224 and 448 pixels, on every target."""

import json
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import foveal
from foveal.families.videochat_flash import merging, towers
from foveal.families.videochat_flash import model as encoder
from foveal.families.videochat_flash.inputs import ClipInputs
from foveal.media.pictures import Picture
from foveal.prompt.inputs import Framing
from foveal.runtime import devices, kernels
from tests.support import videochat_reference
from tests.support.checkpoints import edit_tensors, noise
from tests.support.films import every_frame, write_film
from tests.support.helpers import ROOT, assert_follows, cli
from tests.support.oracle import user_turn
from tests.support.remote_checkpoints import (
    TOWER,
    UMT,
    UMT_HD,
    changed,
    compressing,
    videochat_checkpoint,
    write_adapter,
)
from tests.support.stand_in_gpu import StandIn
from tests.support.videochat_reference import VideoChat, best_grid

proof = pytest.mark.proof
needs_kernels = pytest.mark.skipif(not kernels.runnable(), reason="this CPU runs no build of the kernels")
SIDES = [224, pytest.param(448, marks=proof)]
PICTURE = noise(500, 300)
# Rounding to 8 bits changes a token by about 0.02, and rounding to 16 by about 0.001.
LIMITS = {"f32": 1e-4, "f16": 0.005, "int8": 0.035}
BUCKETS = {"context_buckets": 768, "batch_sizes": 1, "prefill_chunk": 64}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    settings = {224: UMT, 448: UMT_HD | {"seed": 4}}  # with which no merge is a near tie
    return cache(lambda side: videochat_checkpoint(tmp_path_factory.mktemp("umt"), **settings[side]))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Lossless, so that its frames are the same on every machine."""
    path = tmp_path_factory.mktemp("clip") / "clip.mov"
    return write_film(
        path, count=8, rate=4, codec="png", prepare=lambda stream: setattr(stream, "pix_fmt", "rgb24")
    )


def exact(checkpoint):
    return foveal.load(checkpoint, precision="f32")


def error(model, checkpoint):
    """The relative error of those tokens of a view that rounding has not regrouped.

    Rounding can change a merge, and can move one of the 15 tokens that the last round sorts. So each token
    is compared with the closest within two places, and the best quarter counts, of those 15 and of the rest.
    """
    ours = model.encode(PICTURE, detail="low").embeddings
    theirs = VideoChat(checkpoint).picture(PICTURE, tiled=False).numpy()
    distances = [np.linalg.norm(np.roll(ours, shift, axis=0) - theirs, axis=1) for shift in range(-2, 3)]
    errors = np.min(distances, axis=0) / np.linalg.norm(theirs, axis=1)
    return max(np.quantile(part, 0.25) for part in np.split(errors, [15]))


@pytest.mark.parametrize(
    ("side", "case"), [(224, "picture"), (224, "video"), (448, "picture"), (448, "video")]
)
def test_logits_match(side, case, saved, clip):
    messages = [user_turn("What is this?", [PICTURE] * (case == "picture"), [clip] * (case == "video"))]
    assert_follows(exact(saved(side)), VideoChat(saved(side)), messages)


@pytest.mark.parametrize("side", SIDES)
def test_hico_matches(side, saved, clip, tmp_path):
    folder, messages = compressing(saved(side), tmp_path), [user_turn("What is this?", videos=[clip])]
    assert_follows(model := exact(folder), VideoChat(folder), messages)
    assert np.abs(model.logits(messages) - exact(saved(side)).logits(messages)).max() > 0.05


@given(st.integers(1, 3000), st.integers(1, 3000))
def test_grids_of_larger_tiles_are_the_authors(width, height):
    grids = [(columns, rows) for columns in range(1, 7) for rows in range(1, 7)]
    inputs = ClipInputs(grids=grids, stitched=True, side=448, patch=16)
    columns, rows = best_grid(width, height, 448)
    layout = inputs.lay_out_picture(Picture((width, height), b"", None), Framing())
    assert layout.outline.grid == (1, 8 * rows, 8 * columns)


def test_a_range_of_grids_counts_the_encoders_own_tiles(saved, tmp_path):
    spelled = exact(changed(saved(448), tmp_path, image_grid_pinpoints="(1x1),...,(6x6)"))
    assert spelled.encode(PICTURE).grid == exact(saved(448)).encode(PICTURE).grid == (1, 8, 16)
    with pytest.raises(foveal.RequestError, match="one tile has 200,704"):
        spelled.encode(PICTURE, max_pixels=224**2)


def zeroing(ending):
    def remove(checkpoint, _):
        edit_tensors(
            checkpoint,
            lambda tensors: [each.zero_() for name, each in tensors.items() if name.endswith(ending)],
        )

    return remove


def patching(module, name, change):
    return lambda _, monkeypatch: monkeypatch.setattr(module, name, change(getattr(module, name)))


def with_reversed_order(merge_closest):
    def merge(g, *arguments):
        tokens, order = merge_closest(g, *arguments), [*range(14, -1, -1), *range(15, 64)]
        return tokens._replace(means=g.op("Gather", tokens.means, g.constant(order, np.int64)))

    return merge


REMOVALS = {
    "the query's bias": (224, zeroing("q_bias")),
    "the value's bias": (224, zeroing("v_bias")),
    "the final norm": (
        224,
        patching(towers, "layer_norm", lambda norm: lambda g, x, *rest: (norm(g, x, *rest), x)[1]),
    ),
    "positions": (
        224,
        patching(towers, "_sinusoids", lambda make: lambda *sizes: make(*sizes).map(np.zeros_like)),
    ),
    "the order of unmerged tokens": (224, patching(merging, "_merge_closest", with_reversed_order)),
    "resized positions": (
        448,
        patching(towers, "_bicubic", lambda _: lambda old, new: np.eye(old).repeat(2, 0)),
    ),
}
PRECISIONS = [pytest.param("f32", marks=proof), pytest.param("int8", marks=needs_kernels)]


def compiled(checkpoint, side, precision, tmp_path, monkeypatch):
    """At 448 pixels, int8 regroups most tokens. So there, both sides take every 12th patch and merge none."""
    if (side, precision) == (448, "int8"):
        rows = np.arange(64) * 12
        monkeypatch.setattr(videochat_reference, "merged", lambda x: x[rows])
        monkeypatch.setattr(encoder, "merge", lambda g, x, *_: g.op("Gather", x, g.constant(rows, np.int64)))
    return foveal.load(foveal.export(checkpoint, tmp_path / "folder", precision=precision))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("side", [224, 448])
def test_the_comparison_passes_with_every_part(side, precision, saved, tmp_path, monkeypatch):
    model = compiled(saved(side), side, precision, tmp_path, monkeypatch)
    assert error(model, saved(side)) < LIMITS[precision]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", REMOVALS)
def test_the_comparison_fails_when_a_part_is_removed(name, precision, saved, tmp_path, monkeypatch):
    side, remove = REMOVALS[name]
    remove(checkpoint := changed(saved(side), tmp_path), monkeypatch)
    model = compiled(checkpoint, side, precision, tmp_path, monkeypatch)
    assert error(model, saved(side)) > 1.5 * LIMITS[precision]


@proof
@pytest.mark.parametrize("side", [224, 448])
def test_fixed_shapes(side, saved, clip, tmp_path):
    folder = foveal.export(saved(side), tmp_path, target="static", precision="f32", **BUCKETS)
    messages = [user_turn("What is this?", [PICTURE], [clip])]
    assert_follows(foveal.load(folder), VideoChat(saved(side)), messages, tokens=3)


@proof
@pytest.mark.parametrize("device", ["openvino", "qnn"])
def test_accelerators(device, saved, tmp_path):
    folder = foveal.export(saved(224), tmp_path, target="static", precision="f16", **BUCKETS)
    assert error(foveal.load(folder, device=device), saved(224)) < LIMITS["f16"]


@pytest.mark.parametrize("side", SIDES)
def test_the_graphs_for_cuda(side, saved, clip, tmp_path, monkeypatch):
    monkeypatch.setitem(devices.BACKENDS, "cuda", StandIn)
    model = foveal.load(foveal.export(saved(side), tmp_path, target="cuda", precision="f16"))
    assert error(model, saved(side)) < LIMITS["f16"]
    ours, theirs = (each.encode(clip).embeddings for each in (model, exact(saved(side))))
    assert (
        np.quantile(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1), 0.25)
        < LIMITS["f16"]
    )


@proof
@pytest.mark.parametrize("side", [224, 448])
def test_onnxruntime_genai(side, saved, clip, tmp_path):
    folder = foveal.export(saved(side), tmp_path / "genai", target="genai", precision="f32")
    paths = [tmp_path / f"{index}.png" for index in range(8)]
    for frame, path in zip(every_frame(clip), paths, strict=True):
        Image.fromarray(frame).save(path)
    text = "<|vision_start|><|image_pad|><|vision_end|>" * 8
    text += "\nThe video lasts for 2.00 seconds, and 8 frames are uniformly sampled from it. Why?"
    request = {"folder": folder, "messages": [{"role": "user", "content": text}], "images": paths}
    script = [sys.executable, "-P", ROOT / "tests" / "support" / "stock_genai.py"]
    (reply,) = json.loads(
        subprocess.check_output(script, input=json.dumps([request], default=str), text=True)
    )
    length, logits = VideoChat(saved(side)).logits([user_turn("Why?", videos=[clip])], reply["tokens"][0])
    assert (len(reply["ids"]), reply["tokens"][0]) == (length, logits.argmax(axis=1).tolist())
    np.testing.assert_allclose(reply["logits"][0], logits[0], rtol=0, atol=1e-3)


def test_an_adapter_of_the_encoder(saved, tmp_path):
    layer, merged = f"{TOWER}.encoder.blocks.1.attn.qkv", changed(saved(224), tmp_path)
    down, up = write_adapter(tmp_path / "adapter", saved(224), layer, 384, 128)
    name = f"{layer}.weight"
    edit_tensors(merged, lambda tensors: tensors.update({name: torch.addmm(tensors[name].float(), up, down)}))
    model = exact(tmp_path / "adapter")
    assert error(model, merged) < LIMITS["f32"] < 0.05 < error(model, saved(224))


def test_the_recommended_hico_settings_fit_the_2b(saved, tmp_path):
    checkpoint = changed(saved(448), tmp_path, num_hidden_layers=28)
    facts = json.loads(cli("inspect", checkpoint, "--hico", "--json").stdout)
    assert [each["layer"] for each in facts["decoder"]["drops"]] == [4, 18]


def test_an_earlier_release_is_kept_from_reading_larger_tiles(saved):
    assert [exact(saved(side))._manifest.format for side in (224, 448)] == [1, 5]
