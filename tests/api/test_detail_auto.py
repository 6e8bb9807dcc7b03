"""`detail="auto"` enlarges nothing, and runs the tower once on what repeats."""

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw

import foveal
from foveal.media.stillness import steadied
from foveal.media.video_files import open_video
from tests.support.checkpoints import noise
from tests.support.engine import count_work
from tests.support.films import scene
from tests.support.helpers import MEDIA, cli, needs_media
from tests.support.qwen_checkpoints import FAMILIES


def passes(model, medium, detail):
    work = count_work(model)
    return model.logits("What is this?", [medium], detail=detail), work["passes"]


@pytest.mark.parametrize(("size", "tiles"), [((20, 30), 1), ((32, 32), 1), ((40, 30), 3), ((64, 64), 5)])
def test_a_small_picture_gets_only_the_tiles_that_it_fills(size, tiles, model):
    assert passes(model, noise(*size), "auto")[1] == tiles < passes(model, noise(*size), "full")[1]


@pytest.mark.parametrize("kind", ["idefics3", *FAMILIES])
def test_a_large_picture_is_seen_as_in_full(kind, vlm, qwen):
    model = foveal.load(vlm if kind == "idefics3" else qwen(kind), precision="f32", cache_mb=0)
    assert np.array_equal(*(passes(model, noise(300, 200), detail)[0] for detail in ("auto", "full")))


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_tiny_picture_is_not_raised_to_the_least_area(kind, qwen):
    model = foveal.load(qwen(kind), precision="f32")
    auto, full = (model.generate("Hi", [noise(5, 4)], detail=each, max_tokens=1) for each in ("auto", "full"))
    assert auto.prompt_tokens < full.prompt_tokens


def test_nor_is_it_shrunk(qwen):
    model = foveal.load(qwen("qwen2_vl"), precision="f32")
    unit = model._prompts.vision.inputs.unit
    assert model.encode(noise(unit + 1, unit + 1), detail="auto").embeddings.shape[0] == 4


def test_equal_tiles_run_once_and_change_nothing(folder):
    page = Image.new("RGB", (96, 96), "white")
    page.paste(noise(20, 20), (6, 6))
    (auto, few), (full, many) = (passes(foveal.load(folder), page, detail) for detail in ("auto", "full"))
    assert (few, many) == (3, 10)
    assert np.array_equal(auto, full)


def write_slides(path, texts, repeats):
    """A lossy video with short groups of frames, in which only a small caption changes."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=2, width=320, height=240, options={"g": "3"})
        for text in texts:
            ImageDraw.Draw(slide := scene(0, (320, 240))).text((101, 102), text, "white")
            for _ in range(repeats):
                container.mux(stream.encode(av.VideoFrame.from_image(slide)))
        container.mux(stream.encode())
    return path


def distinct(video):
    return len({frame.tobytes() for frame in video.decode(range(video.count))})


def test_a_codecs_noise_is_still_and_a_changed_digit_is_not(tmp_path, qwen):
    path = write_slides(tmp_path / "slides.mp4", ["Total 13", "Total 18", "Total 16"], repeats=8)
    video = open_video(path, path.name)
    assert distinct(steadied(video)) == 3 < distinct(video)
    model = foveal.load(qwen("qwen2_5_vl"), precision="f32")
    assert [passes(model, path, detail)[1] for detail in ("auto", "full")] == [3, 12]


@needs_media
@pytest.mark.parametrize("name", ["stream.mp4", "phone_rotated_city.mov", "flower.webm"])
def test_no_frame_of_a_moving_scene_is_lost(name):
    video = open_video(MEDIA / "videos" / name, name)
    chosen = range(0, video.count, max(video.count // 8, 1))
    pairs = zip(steadied(video).decode(chosen), video.decode(chosen), strict=True)
    assert all(ours.tobytes() == theirs.tobytes() for ours, theirs in pairs)


def test_on_the_command_line(folder, tmp_path):
    noise(30, 30).save(path := tmp_path / "small.png")
    assert "visual_tokens=4," in cli("inspect", folder, path, "--detail", "auto").stdout
    assert cli("run", "Hi", path, "-m", folder, "--detail", "auto", "--max-tokens", 1).returncode == 0
