"""Video files against a plain decode of every frame, and videos in prompts."""

import json
import shutil

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import foveal
from foveal.media.opening import open_medium
from foveal.media.workers import video_reading
from tests.support.checkpoints import noise
from tests.support.engine import count_work
from tests.support.films import every_frame, scene, write_film
from tests.support.helpers import MEDIA, assert_refused, built, cli, needs_media
from tests.support.oracle import user_turn

SHORT_GROUPS = {"g": "12", "bf": "2"}
FORMS = {
    "h264.mp4": ("libx264", SHORT_GROUPS),
    "open groups.mov": ("libx264", {"x264-params": "open-gop=1:keyint=12:bframes=3:b-adapt=0:scenecut=0"}),
    "intra refresh.mp4": ("libx264", {"x264-params": "intra-refresh=1:keyint=10:bframes=0:scenecut=0"}),
    "hevc.mkv": ("libx265", {"x265-params": "keyint=12:log-level=none"}),
    "vp9.webm": ("libvpx-vp9", {"g": "12"}),
    "mpeg4.avi": ("mpeg4", SHORT_GROUPS),
    "h264.avi": ("libx264", SHORT_GROUPS),
    "h264.ts": ("libx264", SHORT_GROUPS),
    "mpeg2.mpg": ("mpeg2video", SHORT_GROUPS),
    "h264.flv": ("libx264", SHORT_GROUPS),
    "wmv2.wmv": ("wmv2", {"g": "12"}),
}


def frames(video, indices):
    return np.stack(list(video.decode(indices)))


@pytest.mark.parametrize("name", FORMS)
def test_any_frames_are_those_of_a_plain_decode(name, tmp_path, caplog):
    codec, options = FORMS[name]
    path = write_film(tmp_path / name, 70, 25, (64, 48), codec, options=options)
    video, expected = open_medium(path), every_frame(path)
    assert (video.size, video.count, video.rate) == ((64, 48), 70, 25)

    @settings(max_examples=15)
    @given(st.lists(st.integers(0, 69), min_size=1, max_size=9).map(sorted))
    def check(indices):
        np.testing.assert_array_equal(frames(video, indices), expected[indices])

    check()
    np.testing.assert_array_equal(frames(open_medium(path.read_bytes()), range(70)), expected)
    assert "damaged" not in caplog.text


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_only_the_surroundings_of_sampled_frames_are_decoded(suffix, tmp_path, monkeypatch):
    path = write_film(tmp_path / f"long.{suffix}", 1500, size=(32, 32), options={"g": "10"})
    decoded, decode = [], video_reading._decoded  # a worker's code, which runs in this process here
    monkeypatch.setattr(
        video_reading, "_decoded", lambda *given: (decoded.append(1) or each for each in decode(*given))
    )
    _, info = video_reading.describe(path, "long")
    wanted = [info.stamps[index] for index in (0, 500, 1005, 1499)]
    assert len(list(video_reading.frames(path, "long", info, wanted))) == 4
    assert 4 <= len(decoded) <= 1 + 4 * 10


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_turned_upright(degrees, mirrored, tmp_path):
    """FFmpeg's rotation is anticlockwise, and its mirror comes after."""
    path = write_film(
        tmp_path / "phone.mp4", 2, prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)
    )
    video, expected = open_medium(path), np.rot90(every_frame(path), degrees // 90, axes=(1, 2))
    np.testing.assert_array_equal(frames(video, [0, 1]), expected[:, :, ::-1] if mirrored else expected)
    assert video.size == expected.shape[2:0:-1]


@pytest.mark.parametrize(
    "times",
    [[0, *range(3000, 3900, 100)], [0, 1000, 2000, 3000, 60_000], [*range(0, 1000, 40), 60_000]],
    ids=["a hold first", "slides", "a burst first"],
)
def test_a_variable_rate_is_sampled_by_time(times, tmp_path):
    path = write_film(tmp_path / "screen.mkv", times=times)
    video, stored = open_medium(path), every_frame(path)
    assert video.count / video.rate == pytest.approx(times[-1] / 1000 + 0.1, abs=0.01)
    seconds = [0, 0.2, 0.6, 1.2, 2.7, 3.5]
    on_screen = [sum(time <= 1000 * second for time in times) - 1 for second in seconds]
    indices = [round(second * video.rate) for second in seconds]
    np.testing.assert_array_equal(frames(video, indices), stored[on_screen])


def test_a_gif_that_holds_its_last_frame(tmp_path):
    first, *rest = (scene(index, (40, 30)) for index in range(4))
    first.save(path := tmp_path / "hold.gif", append_images=rest, duration=[500, 500, 500, 5000])
    video = open_medium(path, video=True)
    assert video.count / video.rate == pytest.approx(6.5)
    indices = [round(second * video.rate) for second in (0, 0.5, 1, 1.5, 6)]
    np.testing.assert_array_equal(frames(video, indices), every_frame(path)[[0, 1, 2, 3, 3]])


def test_recordings_that_were_joined_keep_every_frame(tmp_path):
    parts = [write_film(tmp_path / f"{count}.ts", count).read_bytes() for count in (20, 40)]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    video = open_medium(path)
    assert (video.count, video.rate) == (60, pytest.approx(10))
    np.testing.assert_array_equal(frames(video, [0, 19, 20, 59]), every_frame(path)[[0, 19, 20, 59]])


def test_frames_that_an_edit_list_hides_are_left_out(tmp_path):
    whole = write_film(tmp_path / "whole.mp4", 30, options={"g": "30", "sc_threshold": "0"})
    with av.open(whole) as source, av.open(tmp_path / "trimmed.mp4", "w") as trimmed:
        stream = trimmed.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                shift = int(1.2 / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                trimmed.mux(packet)
    video = open_medium(tmp_path / "trimmed.mp4")
    assert (video.count, video.rate) == (18, pytest.approx(10))
    np.testing.assert_array_equal(frames(video, [0, 17]), every_frame(whole)[[12, 29]])


def test_a_damaged_packet_costs_its_frame_alone(tmp_path, caplog):
    path = write_film(tmp_path / "hurt.mp4", 20, options={"g": "1"})
    expected, data = every_frame(path), bytearray(path.read_bytes())
    with av.open(path) as container:
        packet = list(container.demux())[7]
    data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    np.testing.assert_array_equal(frames(open_medium(bytes(data)), [3, 7, 15]), expected[[3, 8, 15]])
    assert "damaged" in caplog.text


@pytest.mark.parametrize(("name", "muxing"), [("cut.mkv", {}), ("cut.mp4", {"movflags": "faststart"})])
def test_a_cut_tail_leaves_the_frames_before_it(name, muxing, tmp_path, caplog):
    path = write_film(tmp_path / name, 40, options={"g": "1"}, muxing=muxing)
    video = open_medium(path.read_bytes()[: path.stat().st_size // 2])
    assert 10 < video.count < 25
    np.testing.assert_array_equal(frames(video, range(video.count))[:10], every_frame(path)[:10])
    assert "cut short" in caplog.text


def test_what_is_not_a_video(film, tmp_path):
    with av.open(tmp_path / "sound.m4a", "w") as container:
        stream, frame = (
            container.add_stream("aac", rate=8000),
            av.AudioFrame.from_ndarray(np.zeros((2, 1024), np.float32), "fltp"),
        )
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    shutil.copy(film, tmp_path / "other.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    for medium, message in [
        (tmp_path / "sound.m4a", "no video track"),
        (tmp_path / "list.mp4", "not an image or a video"),
        (film.read_bytes()[:3000], "cut short"),
        (f"concat:{film}|{film}", "does not exist"),
    ]:
        with pytest.raises(foveal.MediaError, match=message):
            open_medium(medium)


def test_a_file_that_changes_after_it_was_opened(film, tmp_path):
    video = open_medium(shutil.copy(film, tmp_path / "clip.mp4"))
    write_film(tmp_path / "clip.mp4", 3)
    with pytest.raises(foveal.MediaError, match="changed"):
        frames(video, [0])


@needs_media
def test_real_files(caplog):
    videos = {path.name: open_medium(path) for path in (MEDIA / "videos").iterdir()}
    for name, video in videos.items():
        wanted = [0, video.count // 2, video.count - 1]
        if name.startswith(("bunny", "stream", "flower")):
            np.testing.assert_array_equal(frames(video, wanted), every_frame(MEDIA / "videos" / name)[wanted])
        assert frames(video, wanted).shape[2:0:-1] == video.size
    assert (videos["phone_rotated_city.mov"].size, videos["phone_rotated_city.mov"].count) == ((720, 1280), 4)
    assert "damaged" not in caplog.text


def layout(model, video, **framing):
    return built(model, [user_turn("Why?", videos=[video])], **framing).spans[0].layout


def test_fps_and_max_frames(model, film):
    assert layout(model, film).outline.times == (0, 1.2, 2.4, 3.6)
    assert len(layout(model, film, fps=5).outline.times) == 18
    assert layout(model, film, fps=5, max_frames=2).outline.times == (0, 3.6)
    for wrong in ({"fps": 0}, {"fps": float("nan")}, {"max_frames": 0}):
        with pytest.raises(foveal.RequestError, match=next(iter(wrong))):
            model.logits("Why?", [film], **wrong)
    part = {"type": "video_url", "video_url": {"url": str(film), "fps": 5}}
    with pytest.raises(foveal.RequestError, match="cannot have 'fps'"):
        model.logits([{"role": "user", "content": [part]}])


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_frames_in_memory_are_taken_as_sampled(kind, qwen, tmp_path):
    model, path = foveal.load(qwen(kind), precision="f32"), write_film(tmp_path / "slow.mp4", 6, rate=3)
    expected, array = model.logits("Why?", [path], fps=3), every_frame(path)
    np.testing.assert_allclose(model.logits("Why?", [array], fps=3), expected, atol=1e-5)
    listed = [user_turn("Why?", videos=[[Image.fromarray(frame) for frame in array]])]
    np.testing.assert_allclose(model.logits(listed, fps=3), expected, atol=1e-5)
    np.testing.assert_allclose(model.logits("Why?", [model.encode(list(array), fps=3)]), expected, atol=1e-5)
    assert np.abs(model.logits("Why?", [array], fps=1) - expected).max() > 1e-2
    assert layout(model, write_film(tmp_path / "one.mp4", 1)).outline.grid[0] == 1


def test_a_gif_in_a_video_part_is_a_video(model, tmp_path):
    first, *rest = (scene(index, (40, 30)) for index in range(6))
    first.save(tmp_path / "moving.gif", append_images=rest, duration=500)
    assert layout(model, tmp_path / "moving.gif").outline.times == (0, 1, 2.5)


def test_a_video_that_was_seen_is_not_decoded_again(model, film):
    model.logits("One", [film])
    work = count_work(model)
    model.logits([{"role": "system", "content": "Be brief."}, user_turn("Two", videos=[film.read_bytes()])])
    assert work["passes"] == 0
    model.logits("One", [film], fps=2)
    assert work["passes"] == 7


def test_the_commands_take_videos(folder, model, film, tmp_path):
    noise(40, 30).save(tmp_path / "still.png")
    shutil.copy(film, tmp_path / "a clip.mp4")
    media, flags = (
        [tmp_path / "a clip.mp4", tmp_path / "still.png"],
        ["-m", folder, "--max-tokens", 4, "--fps", 2],
    )
    expected = model.generate("Why?", media, fps=2, max_tokens=4)
    assert json.loads(cli("run", "Why?", *media, *flags, "--json").stdout)["token_ids"] == expected.token_ids
    typed = f"/video {media[0]}\n/image {media[1]}\nWhy?\n"
    assert cli("chat", *flags, input=typed).stdout == expected.text + "\n"

    parts = [
        {"type": "video_url", "video_url": {"url": "a clip.mp4"}},
        {"type": "image", "image": "still.png"},
    ]
    line = {"id": 1, "messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "Why?"}]}]}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    assert (
        json.loads(cli("run", "--batch", tmp_path / "in.jsonl", *flags).stdout)["token_ids"]
        == expected.token_ids
    )
    assert_refused(cli("run", "Why?", *media, *flags, "--max-frames", 0), "max_frames")


def test_a_title_that_is_not_utf8(tmp_path):
    def titled(stream):
        stream.container.metadata["title"] = "cafe au lait"

    data = write_film(tmp_path / "film.avi", codec="mpeg4", prepare=titled).read_bytes()
    assert b"cafe au lait" in data
    assert open_medium(data.replace(b"cafe au lait", "café au lait".encode("latin-1"))).count == 25
