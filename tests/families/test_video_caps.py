"""Qwen2-VL and Qwen2.5-VL cap a video as their authors' library does, unless a limit is set."""

import json

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import foveal
from foveal.checkpoint.source import locate
from foveal.families.registry import family_of
from foveal.media.videos import Video
from foveal.prompt.inputs import Framing
from tests.support.checkpoints import copy, edit_json
from tests.support.helpers import PUBLISHED, needs_published

PICTURE_LIMITS = {"min_pixels": 3136, "max_pixels": 12845056}  # as published
FULL_HD = (1920, 1080)
CAPPED, UNCAPPED = 30 * 36 * 20, 30 * 69 * 39  # 30 pairs of frames, of 1008x560 or of 1932x1092


def inputs_of(checkpoint):
    source = locate(checkpoint)
    return family_of(source).read(source).vision.inputs


def tokens(inputs, seconds=30, **framing):
    return inputs.lay_out_video(Video(FULL_HD, b"", 30 * seconds, 30.0, None), Framing(**framing)).tokens


def with_published_limits(checkpoint, folder):
    edit_json(copy(checkpoint, folder) / "preprocessor_config.json", **PICTURE_LIMITS)
    return folder


@pytest.fixture(params=["qwen2_vl", "qwen2_5_vl"])
def checkpoint(request, qwen, tmp_path):
    return with_published_limits(qwen(request.param, first_release=True), tmp_path / "checkpoint")


def test_frames_have_the_size_that_qwen_vl_utils_gives_them(qwen, tmp_path, monkeypatch):
    utils = pytest.importorskip("qwen_vl_utils.vision_process")
    inputs = inputs_of(with_published_limits(qwen("qwen2_vl", first_release=True), tmp_path / "own"))
    monkeypatch.setattr(utils, "get_video_reader_backend", lambda: "blank")
    monkeypatch.setattr(utils.transforms.functional, "resize", lambda _, size, **how: torch.tensor(size))

    @given(st.integers(1, 400) | st.integers(1, 2000), st.integers(340, 4000), st.integers(340, 4000))
    def compare(pairs, width, height):
        assume(width * height > 130 * 28 * 28)  # it also enlarges small frames, which is no cap
        frames = torch.empty(2 * pairs, 3, height, width, device="meta")
        monkeypatch.setitem(utils.VIDEO_READER_BACKENDS, "blank", lambda part: (frames, {}, 2.0))
        down, across = utils.fetch_video({"video": "blank"}).tolist()
        assert inputs.frame_size((width, height), 2 * pairs, Framing()) == (across, down)

    compare()


@needs_published
def test_the_published_settings():
    assert tokens(inputs_of(PUBLISHED / "Qwen2.5-VL-7B-Instruct")) == CAPPED


def test_the_caps_hold_unless_the_request_sets_a_limit(checkpoint):
    inputs = inputs_of(checkpoint)
    assert tokens(inputs) == CAPPED
    assert 100_000 < tokens(inputs, seconds=3600) <= 115_200
    assert tokens(inputs, max_pixels=4_000_000) == UNCAPPED
    assert tokens(inputs, detail="low") == 30 * 24 * 13


@pytest.mark.parametrize(
    ("file", "settings", "expected"),
    [
        ("video_preprocessor_config.json", PICTURE_LIMITS, UNCAPPED),
        ("processor_config.json", {"video_processor": PICTURE_LIMITS}, UNCAPPED),
        ("video_preprocessor_config.json", {"fps": 2}, CAPPED),
        ("preprocessor_config.json", {"min_pixels": 3136, "max_pixels": 150 * 28 * 28}, 30 * 16 * 9),
    ],
)
def test_a_checkpoints_own_limit_holds(file, settings, expected, checkpoint):
    (checkpoint / file).write_text(json.dumps(settings))
    assert tokens(inputs_of(checkpoint)) == expected


def test_a_folder_that_does_not_say_whether_a_limit_was_stated(checkpoint, tmp_path):
    manifest = foveal.export(checkpoint, tmp_path / "out", precision="f32") / "foveal.json"
    stored = json.loads(manifest.read_text())["inputs"]
    del stored["video"]["limit_is_stated"]
    for changed, expected in (({}, CAPPED), ({"max_pixels": 4_000_000}, UNCAPPED)):
        edit_json(manifest, inputs=stored | {"video": stored["video"] | changed}, edition=6)
        assert tokens(foveal.load(manifest.parent)._prompts.vision.inputs) == expected
