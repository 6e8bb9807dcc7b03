"""--start and --end, against frames that PyAV decodes from the beginning."""

import json
import os
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import foveal
from foveal.media import files
from foveal.media.excerpts import excerpt, seconds_of
from foveal.media.opening import open_medium
from foveal.media.videos import Video
from foveal.media.workers import pool, video_reading
from tests.support.films import every_frame, scene, write_film
from tests.support.gemma_checkpoints import SMALL, gemma_checkpoint
from tests.support.helpers import assert_refused, cli
from tests.support.json_lines import read, write
from tests.support.qwen_checkpoints import HYPERCLOVAX
from tests.support.remote_checkpoints import VIDEOCHAT


@pytest.fixture(scope="module")
def long_film(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "long.mp4"
    return write_film(path, count=350, rate=5, size=(64, 48), options={"g": "10", "sc_threshold": "0"})


@pytest.mark.parametrize(
    ("given_", "seconds"),
    [
        ("90", 90),
        (" 1:30", 90),
        ("0:01:30.5", 90.5),
        ("75:00", 4500),
        (".5", 0.5),
        (timedelta(hours=1), 3600),
    ],
)
def test_a_time_has_three_forms(given_, seconds):
    assert seconds_of(given_) == seconds


@pytest.mark.parametrize(
    "time", ["", "1:60", "1:75:00", "1:2:3:4", "-1", "1m", "1:", float("nan"), True, [1]]
)
def test_other_times_are_refused(time):
    with pytest.raises(ValueError, match="mm:ss"):
        seconds_of(time)


@given(st.sampled_from([1, 10, 24000 / 1001, 30, 60]), st.integers(1, 300), st.integers(10, 50))
def test_neighbouring_parts_share_no_frame_and_skip_none(rate, count, tenths):
    video, seen, step = Video((1, 1), b"", count, rate, iter), [], tenths / 10
    for index in range(int((count - 1) / rate / step) + 1):
        part, offset = excerpt(video, index * step, (index + 1) * step, None)
        assert round(offset * rate) == len(seen)
        seen += part.decode(range(part.count))
    assert seen == list(range(count))


def test_a_part_between_two_frames_is_the_frame_on_screen():
    part, offset = excerpt(Video((1, 1), b"", 5, 0.1, iter), 22, 24, None)
    assert (list(part.decode([0])), part.count, offset) == ([2], 1, 20)


def test_a_late_part_is_reached_by_seeking(long_film, monkeypatch):
    decoded, decode = [], video_reading._decoded
    video = open_medium(long_film)

    def in_this_process(function, *arguments, **_):
        yield from video_reading.frames(*arguments)

    monkeypatch.setattr(pool, "stream", in_this_process)
    monkeypatch.setattr(
        video_reading, "_decoded", lambda *given: (decoded.append(each) or each for each in decode(*given))
    )
    part, _ = excerpt(video, 61, 63, None)
    assert np.array_equal(list(map(np.asarray, part.decode(range(10)))), every_frame(long_film)[305:315])
    assert len(decoded) == 15  # from the key frame at 60 s


@pytest.mark.parametrize(
    "kind",
    [
        "idefics3",
        *(
            pytest.param(each, marks=pytest.mark.proof)
            for each in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", HYPERCLOVAX, VIDEOCHAT, SMALL)
        ),
    ],
)
def test_a_family_sees_a_part_as_it_sees_a_film_of_those_frames(kind, folder, qwen, tmp_path):
    def lossless(name, **more):
        return write_film(tmp_path / name, rate=5, size=(64, 48), options={"qp": "0", "g": "10"}, **more)

    whole, opening = lossless("whole.mp4", count=330), lossless("opening.mp4", count=20)
    cut = lossless("cut.mp4", count=20, first=305)
    if kind != "idefics3":
        folder = gemma_checkpoint(tmp_path / "gemma", kind) if kind == SMALL else qwen(kind)
    with foveal.load(folder, precision="f32") as model:
        options = {"max_frames": 4, "max_tokens": 4}
        part = model.encode(whole, start="1:01", end=65, max_frames=4)
        alone = model.encode(cut, max_frames=4)
        assert np.array_equal(part.embeddings, alone.embeddings)
        assert part.times == pytest.approx([61 + time for time in alone.times])
        assert part.duration == alone.duration == 4
        # These two have the same indices within their parts, so only the key tells them apart in the caches.
        first = model.logits("Hi", [whole], end=4, max_frames=4)
        assert np.allclose(first, model.logits("Hi", [opening], max_frames=4), atol=1e-5)
        later = model.logits("Hi", [whole], start=61, end=65, max_frames=4)
        assert np.allclose(later, model.logits("Hi", [part]), atol=1e-5)
        assert not np.allclose(first, later, atol=1e-5)
        (times,) = model.generate("Hi", [whole], start=61, end=65, **options).times
        assert times == pytest.approx(part.times)


def test_the_command_and_a_batch_say_which_times_were_seen(folder, long_film, tmp_path):
    flags = ("-m", folder, "--max-tokens", 2, "--max-frames", 2)
    once = cli("run", "Hi", long_film, "--start", "1:00", "--end", "62", "--json", *flags, check=True)
    assert json.loads(once.stdout)["times"] == [[60, 61.8]]
    parts = [{"start": "0:01:00", "end": 62}, {"start": 68}, {"start": 70}, {"start": 69.5, "end": 1e4}]
    lines = [{"id": at, "prompt": "Hi", "media": [str(long_film)], **part} for at, part in enumerate(parts)]
    cli(
        "run",
        "--batch",
        write(tmp_path / "in.jsonl", lines),
        "-o",
        tmp_path / "out.jsonl",
        *flags,
        check=True,
    )
    same, ending, past, clipped = read(tmp_path / "out.jsonl")
    assert same["token_ids"] == json.loads(once.stdout)["token_ids"]
    assert (ending["times"], clipped["times"][0][0]) == ([[68, 69.8]], 69.6)
    assert "ends at 70 seconds" in past["error"]
    assert_refused(cli("run", "Hi", long_film, "--start", 5, "--end", 5, *flags), "later than start")
    assert_refused(cli("run", "Hi", long_film, "--start", "5s", *flags), "mm:ss")


def test_animations_frames_in_memory_and_encoded_videos(model, long_film, tmp_path):
    frames = [scene(index, (32, 32)) for index in range(6)]
    frames[0].save(gif := tmp_path / "a.gif", append_images=frames[1:], duration=500)
    assert model.generate("Hi", [gif], start=1, end=1.5, max_tokens=1).times == ((1,),)
    assert model.encode(frames, start=1, end=2, fps=2).times == (1, 1.5)
    with pytest.raises(foveal.MediaError, match="fps"):
        model.encode(frames, start=1)
    with pytest.raises(foveal.MediaError, match="cannot be cut"):
        model.generate("Hi", [model.encode(long_film, max_frames=2)], start=1)


def test_the_windows_of_a_film_share_one_listing_and_one_hash(model, tmp_path, monkeypatch):
    film, reads = write_film(tmp_path / "a.mp4", count=40, size=(64, 48)), []
    stream, digest_of = pool.stream, files.digest_of
    monkeypatch.setattr(pool, "stream", lambda name, *a, **k: reads.append(name) or stream(name, *a, **k))
    monkeypatch.setattr(files, "digest_of", lambda path: reads.append("hash") or digest_of(path))
    foveal.run_each("Hi", film, tmp_path / "out.jsonl", model, each=1, max_tokens=1)
    assert sorted(reads) == ["hash", "video_reading.describe", *["video_reading.frames"] * 4]

    before, stat = open_medium(film), film.stat()
    os.utime(write_film(film, count=20, size=(64, 48)), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (open_medium(film).count, open_medium(film).digest == before.digest) == (20, False)
