"""Files as users bring them, against their plain twins, from the file to the logits."""

import json
import os
import shutil
import struct
import zlib

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw

import foveal
from foveal.media.opening import open_medium
from foveal.media.videos import Video
from foveal.prompt.messages import Viewing, read_shown
from tests.support.checkpoints import noise
from tests.support.films import scene, write_film
from tests.support.helpers import MEDIA, assert_refused, built, cli, cli_process, needs_media
from tests.support.oracle import user_turn
from tests.support.oversized import png
from tests.support.picture_files import pixels, saved
from tests.support.remote_checkpoints import SEEING

PLAIN = noise(60, 40)
GREY = np.asarray(PLAIN)[..., 0]
WIDE = GREY.astype(np.uint16) * 257
# How a camera stores an upright picture under each orientation, from the EXIF standard's table.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a.swapaxes(0, 1)[::-1],
    7: lambda a: a.swapaxes(0, 1)[::-1, ::-1],
    8: lambda a: a.swapaxes(0, 1)[:, ::-1],
}


def turned(orientation, kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return saved(Image.fromarray(STORED[orientation](np.asarray(PLAIN))), kind, exif=exif, lossless=True)


def grey_tiff(bits, photometric, data):
    """Pillow writes neither 12 bits nor 16 with white as zero."""
    tags = {256: 60, 257: 40, 258: bits, 259: 1, 262: photometric, 273: 110, 278: 40, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data


def keyed_png(bits, colour_type, rows, clear):
    """Pillow writes neither 16-bit colour nor 4-bit grey."""
    return png(
        IHDR=struct.pack(">IIBBBBB", 60, 40, bits, colour_type, 0, 0, 0),
        tRNS=struct.pack(f">{len(clear)}H", *clear),
        IDAT=zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
    )


def twins():
    for kind in ("PNG", "TIFF", "WEBP"):
        yield from ((f"{kind} turned {each}", turned(each, kind), PLAIN) for each in STORED)

    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    sideways = Image.fromarray(STORED[6](np.asarray(PLAIN)))
    yield "TIFF turned by XMP", saved(sideways, "TIFF", tiffinfo={700: xmp}), PLAIN

    hidden, white = np.where(GREY < 128, 0, 255).astype(np.uint8), np.array(PLAIN)
    white[hidden == 0] = 255
    clear = Image.fromarray(np.dstack([PLAIN, hidden]))
    for kind in ("PNG", "TIFF", "WEBP", "JPEG2000"):
        yield f"clear {kind}", saved(clear, kind, lossless=True), white
    yield "clear grey", saved(Image.fromarray(np.dstack([GREY, hidden]))), white[..., 0]
    keyed = np.where(GREY[0, 0] == GREY, 255, GREY)
    for kind in ("PNG", "GIF"):
        palette = Image.fromarray(GREY).convert("P")
        yield f"clear palette {kind}", saved(palette, kind, transparency=int(GREY[0, 0])), keyed
    yield "clear 16 bits", saved(Image.fromarray(WIDE), transparency=int(WIDE[0, 0])), keyed
    dark = np.where(hidden, 0, 0xFF00).astype(">u2")[..., None].repeat(3, axis=2)
    yield "clear 16-bit colour", keyed_png(16, 2, dark.view(np.uint8), [0xFF00] * 3), ~hidden
    nibbles = GREY >> 4
    packed = nibbles[:, ::2] << 4 | nibbles[:, 1::2]
    yield "clear 4 bits", keyed_png(4, 0, packed, [5]), np.where(nibbles == 5, 255, nibbles * 17)

    for kind in ("PNG", "TIFF", "JPEG2000"):
        yield f"16 bits {kind}", saved(Image.fromarray(WIDE), kind), GREY
    yield "16 bits, big-endian", saved(Image.fromarray(WIDE.astype(">u2")), "TIFF"), GREY
    yield "16 bits, zero is white", grey_tiff(16, 0, (~WIDE).astype("<u2").tobytes()), GREY
    twelve = np.rint(GREY / 255 * 4095).astype(">u2").view(np.uint8).reshape(-1, 2)
    yield "12 bits", grey_tiff(12, 1, np.packbits(np.unpackbits(twelve, axis=1)[:, 4:]).tobytes()), GREY
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 60, 40, "rgb48be"
    deep = av.VideoFrame.from_ndarray(np.asarray(PLAIN, np.uint16) * 257, "rgb48be")
    yield "16-bit colour", bytes([*encoder.encode(deep), *encoder.encode()][0]), PLAIN

    yield "grey", saved(Image.fromarray(GREY)), np.dstack([GREY] * 3)
    yield "one bit", saved(Image.fromarray(hidden > 0), "TIFF", compression="group4"), hidden
    inks = Image.frombytes("CMYK", PLAIN.size, np.dstack([~np.asarray(PLAIN), 0 * GREY]).tobytes())
    yield "CMYK", saved(inks, "TIFF"), PLAIN


def test_a_turned_clear_or_deep_picture_has_its_twins_logits(model):
    logits = {name: [model.logits("What?", [each]) for each in pair] for name, *pair in twins()}
    assert [name for name, pair in logits.items() if not np.array_equal(*pair)] == []
    assert not np.allclose(
        logits["CMYK"][0], model.logits("What?", [STORED[2](np.asarray(PLAIN))]), atol=0.01
    )


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "AVIF", "HEIF", "CMYK"])
def test_a_lossy_picture_is_close_to_its_twin(kind):
    plain = scene(0, (120, 80))
    data = saved(plain.convert("CMYK"), "JPEG") if kind == "CMYK" else saved(plain, kind, quality=90)
    assert np.abs(pixels(data) - np.asarray(plain, int)).mean() < 4


def test_a_name_plays_no_part(vlm, model, film, tmp_path, monkeypatch):
    home = tmp_path / "내 사진 & Документы" / "日本語 '1' [2] %20 #"
    home.mkdir(parents=True)
    moved = foveal.load(foveal.export(shutil.copytree(vlm, home / "점검"), home / "модель", precision="f32"))
    monkeypatch.chdir(home)
    for data in (saved(PLAIN), saved(PLAIN, "PDF"), film.read_bytes()):
        expected = model.logits("What?", [data])
        for name in (
            "A.JPG",
            "b.mp4",
            "c.Pdf",
            "none",
            " 한 글 .png",
            "صورة.x",
            "a:b",
            os.fsdecode(b"caf\xe9"),
        ):
            (home / name).write_bytes(data)
            np.testing.assert_array_equal(moved.logits("What?", [name]), expected)


@pytest.mark.parametrize("kind", SEEING)
def test_the_smallest_and_the_thinnest(kind, vlm, qwen, tmp_path):
    model = foveal.load(vlm if kind == "idefics3" else qwen(kind), precision="f32")
    media = [noise(*size) for size in ((1, 1), (27, 257), (2, 400))]
    if model._prompts.vision.inputs.takes_video:
        media += [write_film(tmp_path / name, 1) for name in ("one frame.mp4", "one frame.ts")]
    for medium in media:
        assert len(model.encode(medium).embeddings) > 0
        assert np.isfinite(model.logits("What?", [medium])).all()
    for size in ((4000, 10), (1, 60_000)):
        if hasattr(model._prompts.vision.inputs, "merge"):  # Qwen's processors refuse them too
            with pytest.raises(foveal.MediaError, match="200 to 1"):
                model.logits("What?", [noise(*size)])
        else:
            assert np.isfinite(model.logits("What?", [noise(*size)])).all()


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "AVIF"])
def test_an_animation_is_a_picture_until_frames_are_asked_for(kind, model, caplog):
    frames = [Image.new("RGBA", (40, 30), (0, 0, 0, 0)) for _ in range(3)]
    for index, frame in enumerate(frames):
        ImageDraw.Draw(frame).ellipse((10 * index, 0, 10 * index + 10, 30), "black")
    options = {"duration": [1000, 5000, 1000], "lossless": True, "quality": 100}
    data = saved(
        frames[0], kind, append_images=frames[1:], **options, **{"GIF": {"disposal": 2}}.get(kind, {})
    )
    np.testing.assert_allclose(pixels(data), pixels(frames[0]), atol=2)
    assert "give --fps" in caplog.text

    (video,) = read_shown(data, Viewing(fps=1))
    assert video.count / video.rate == pytest.approx(7)
    shown = video.decode([round(second * video.rate) for second in (0, 1, 5, 6)])
    np.testing.assert_allclose(list(shown), [pixels(frames[at]) for at in (0, 1, 1, 2)], atol=2)
    as_part = model.logits([user_turn("What?", videos=[data])], fps=1)
    np.testing.assert_array_equal(model.logits("What?", [data], fps=1), as_part)
    assert not isinstance(read_shown(saved(frames[0], kind), Viewing(fps=1))[0], Video)


def test_an_animation_that_is_cut_short_keeps_its_first_frames(caplog):
    data = saved(
        noise(40, 30), "GIF", append_images=[noise(40, 30, seed) for seed in range(1, 10)], duration=0
    )
    video = open_medium(data[: len(data) * 55 // 100], video=True)
    assert (video.count, video.rate, len(list(video.decode(range(5))))) == (5, 10, 5)
    assert "first 5 frames" in caplog.text

    small = saved(noise(4, 3), "GIF", append_images=[noise(4, 3, seed) for seed in (1, 2, 3)], duration=100)
    for end in range(len(saved(noise(4, 3), "GIF", duration=100)), len(small)):
        cut = open_medium(small[:end], video=True)
        first = next(cut.decode([0])) if isinstance(cut, Video) else cut.decode()
        np.testing.assert_array_equal(first, noise(4, 3))


def test_a_video_whose_title_quotes_a_pdf(tmp_path):
    with av.open(path := tmp_path / "talk.mkv", "w") as file:
        file.metadata["title"] = "What %PDF-1.7 means"
        stream = file.add_stream("ffv1", 10, width=60, height=40)
        file.mux([*stream.encode(av.VideoFrame.from_image(PLAIN)), *stream.encode()])
    assert b"%PDF-" in path.read_bytes()[:1024]
    assert isinstance(read_shown(path, Viewing())[0], Video)


def test_a_clear_video_is_on_white(tmp_path):
    with av.open(path := tmp_path / "logo.mov", "w") as container:
        stream = container.add_stream("png", rate=1, width=16, height=16, pix_fmt="rgba")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 4), np.uint8), "rgba")))
        container.mux(stream.encode())
    assert np.min(list(open_medium(path).decode([0]))) == 255


def test_a_stream_with_no_count_and_no_duration(model, tmp_path):
    path = write_film(tmp_path / "recorded.webm", 23, codec="libvpx", muxing={"live": "1"})
    with av.open(path) as container:
        assert (container.streams.video[0].frames, container.duration) == (0, None)
    assert (open_medium(path).count, open_medium(path).rate) == (23, 10)
    assert built(model, [user_turn("What?", videos=[path])]).spans[0].layout.outline.times == (0, 2.2)


@pytest.mark.parametrize("name", ["mp3", "wav", "flac", "m4a", "aac", "aiff", "mka"])
def test_sound_alone_is_named(name, tmp_path):
    codec = {"mp3": "mp3", "wav": "pcm_s16le", "flac": "flac", "aiff": "pcm_s16be"}.get(name, "aac")
    with av.open(path := tmp_path / f"voice.{name}", "w") as container:
        stream = container.add_stream(codec, rate=16000)
        frame = av.AudioFrame.from_ndarray(np.zeros((2, 16000), np.float32), "fltp")
        frame.sample_rate = 16000
        container.mux([*stream.encode(frame), *stream.encode()])
    with pytest.raises(foveal.MediaError, match="not sound alone"):
        open_medium(path)


@needs_media
def test_every_real_file_is_answered_or_needs_its_password(folder, tmp_path):
    paths = sorted(MEDIA.glob("*/*"))
    lines = [{"id": path.name, "prompt": "What?", "media": [str(path)]} for path in paths]
    lines += [lines[paths.index(MEDIA / "documents/password.pdf")] | {"id": 0, "password": "openpassword"}]
    (batch := tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, lines)))
    result = cli_process("run", "--batch", batch, "-m", folder, "--max-tokens", 1, "--detail", "low")
    answers = {each["id"]: each for each in map(json.loads, result.stdout.splitlines())}
    assert len(answers) == len(paths) + 1 > 30
    assert [name for name, each in answers.items() if "error" in each] == ["password.pdf"]
    assert not {"Traceback", "damaged."} & set(result.stderr.split())
    one, two, three = (
        answers[name]["prompt_tokens"] for name in (0, "cat_then_rocket.tif", "three_scans.pdf")
    )
    assert three - two == two - one > 0
    assert_refused(cli("run", "What?", MEDIA / "documents/password.pdf", "-m", folder), "needs a password")


@needs_media
def test_real_pictures_agree_with_their_twins():
    def small(name):
        return np.asarray(open_medium(MEDIA / "images" / name).decode().resize((32, 32)), float)

    for name in ("exif_landscape_3.jpg", "exif_landscape_6.jpg"):  # only the digit differs
        assert np.abs(small(name) - small("exif_landscape_1.jpg")).mean() < 2
    assert np.abs(small("map_cmyk.jpg") - small("map_palette.png")).mean() < 10
    assert small("blossom_alpha.png")[0, 0].tolist() == [255] * 3
    assert 120 < small("gradient_16bit_grey.png").mean() < 135
