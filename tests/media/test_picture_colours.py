"""Colour profiles, colour tags and HDR give the sRGB colours that a viewer shows."""

import io
import struct
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, TiffImagePlugin

from foveal.media.documents import document_in
from foveal.media.opening import open_medium
from tests.support.checkpoints import noise
from tests.support.picture_files import (
    SRGB_PROFILE,
    centres,
    fixed,
    gamma_curve,
    icc_profile,
    patches,
    quietly_shown,
    rgb_profile,
    saved,
    shown,
    with_chunk,
)

COLOURS = np.array([[255, 255, 255], [220, 60, 50], [60, 160, 70], [50, 70, 200], [128, 128, 128], [0, 0, 0]])
LIGHT = np.where(COLOURS <= 10, COLOURS / 255 / 12.92, ((COLOURS / 255 + 0.055) / 1.055) ** 2.4)
PROPHOTO_PRIMARIES = (0.7977, 0.2880, 0), (0.1352, 0.7119, 0), (0.0313, 0.0001, 0.8249)
PROPHOTO = rgb_profile(*PROPHOTO_PRIMARIES, gamma_curve(1.8))
LINEAR_GREY = icc_profile(b"GRAY", {b"kTRC": gamma_curve(1)})
# From linear sRGB: the first is in ITU-R BT.2087, and the second in SMPTE EG 432-1.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
BEST = {"quality": 100, "lossless": True}
# Rounding to 8 bits in a wide gamut, and again through YUV, moves a dark channel by a few levels.
ROUNDING = 6


def in_prophoto(image):
    return ImageCms.profileToProfile(image, io.BytesIO(SRGB_PROFILE), io.BytesIO(PROPHOTO))


def pq(light):
    power = (light * 203 / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(light):
    display = light * 203 / 1000
    scene = display / np.maximum(display @ [0.2627, 0.6780, 0.0593], 1e-9)[:, None] ** (1 / 6)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


def srgb(light):
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def tagged(signal, kind, primaries, transfer):
    image = patches(np.rint(signal * 255))
    if kind == "PNG":
        return with_chunk(saved(image), b"cICP", bytes([primaries, transfer, 0, 1]))
    if kind == "HEIF":
        return saved(image, kind, quality=100, color_primaries=primaries, transfer_characteristics=transfer)
    data = saved(image, kind, quality=100)
    assert data.count(b"nclx\0\1\0\x0d") == 1
    return data.replace(b"nclx\0\1\0\x0d", b"nclx" + struct.pack(">HH", primaries, transfer))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_a_profile_is_applied(kind):
    stored = in_prophoto(patches(COLOURS))
    assert np.abs(centres(np.asarray(stored)) - COLOURS).max() > 30
    data = saved(stored, kind, icc_profile=PROPHOTO, **({} if kind == "TIFF" else BEST))
    np.testing.assert_allclose(centres(quietly_shown(data)), COLOURS, atol=ROUNDING)

    image = Image.open(io.BytesIO(data))
    before = image.tobytes()
    np.testing.assert_array_equal(quietly_shown(image), quietly_shown(data))
    assert image.tobytes() == before
    np.testing.assert_array_equal(quietly_shown(open_medium(data).decode()), quietly_shown(data))


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_a_profile_with_transparency(mode):
    stored = in_prophoto(patches(COLOURS)).convert("RGBA")
    stored.paste((9, 9, 9, 0), (160, 0, 192, 32))
    data = saved(stored.quantize() if mode == "P" else stored, icc_profile=PROPHOTO)
    seen = centres(quietly_shown(data))
    np.testing.assert_allclose(seen[:-1], COLOURS[:-1], atol=ROUNDING)
    assert seen[-1].tolist() == [255] * 3


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "AVIF"])
def test_every_frame_of_an_animation_gets_the_profile(kind):
    frames = [in_prophoto(patches(each)) for each in (COLOURS, COLOURS[::-1])]
    data = saved(frames[0], kind, append_images=frames[1:], icc_profile=PROPHOTO, duration=100, **BEST)
    seen = [centres(np.asarray(each)) for each in list(open_medium(data, video=True).decode([0, 1, 1]))]
    np.testing.assert_allclose(seen, [COLOURS, COLOURS[::-1], COLOURS[::-1]], atol=ROUNDING)


def test_each_page_of_a_tiff_has_its_own_profile_and_resolution():
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        in_prophoto(patches(COLOURS)).save(writer, "TIFF", dpi=(200, 100))
        writer.newFrame()
        patches(COLOURS).save(writer, "TIFF")
        writer.newFrame()
    first, second = document_in(file.getvalue(), "pages")
    assert (first.size, second.size) == ((192, 64), (192, 32))
    np.testing.assert_allclose(centres(quietly_shown(first)), COLOURS, atol=ROUNDING)
    np.testing.assert_array_equal(centres(quietly_shown(second)), COLOURS)


def test_a_grey_profile_is_applied():
    ramp = Image.frombytes("L", (256, 1), bytes(range(256)))
    deep = Image.fromarray(np.asarray(ramp, np.uint16) * 257)
    files = [saved(each, icc_profile=LINEAR_GREY) for each in (ramp, ramp.convert("LA"), deep)]
    for medium in (*files, Image.open(io.BytesIO(files[0])).convert("RGB")):
        np.testing.assert_allclose(quietly_shown(medium)[0].T, [srgb(np.arange(256) / 255) * 255] * 3, atol=1)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_a_cmyk_profile_is_applied(kind):
    # A press whose every ink is black: the table gives a lightness for each corner of the ink space.
    corners = b"".join(bytes([0 if any(inks) else 255, 128, 128]) for inks in np.ndindex(2, 2, 2, 2))
    straight = bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + fixed(*np.eye(3).ravel()) + straight * 4 + corners + straight * 3
    profile = icc_profile(b"CMYK", {b"A2B0": table}, device=b"prtr")
    inks = Image.new("CMYK", (64, 32))
    inks.paste((255, 0, 0, 0), (32, 0, 64, 32))
    seen = centres(quietly_shown(saved(inks, kind, icc_profile=profile)))
    np.testing.assert_allclose(seen, [[255] * 3, [0] * 3], atol=2)


def test_an_srgb_profile_changes_no_pixel():
    light = np.linspace(0, 1, 64)
    light = np.where(light <= 0.04045, light / 12.92, ((light + 0.055) / 1.055) ** 2.4)
    curve = b"curv" + struct.pack(">4xI", 64) + np.rint(light * 65535).astype(">u2").tobytes()
    rounded = rgb_profile((0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141), curve)
    plain = noise(200, 200)
    assert ImageCms.profileToProfile(plain, io.BytesIO(rounded), io.BytesIO(SRGB_PROFILE)) != plain
    for profile in (SRGB_PROFILE, rounded):
        np.testing.assert_array_equal(quietly_shown(saved(plain, icc_profile=profile)), plain)
    grey = plain.convert("L")
    np.testing.assert_array_equal(quietly_shown(saved(grey, icc_profile=SRGB_PROFILE))[..., 0], grey)


@pytest.mark.parametrize("profile", [b"rubbish", PROPHOTO[:200], PROPHOTO[:128] + bytes(400), LINEAR_GREY])
@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_a_profile_that_cannot_be_used_gives_a_warning(kind, profile):
    pixels, (warning,) = shown(saved(noise(8, 8), kind, icc_profile=profile))
    np.testing.assert_array_equal(pixels, noise(8, 8))
    assert "colour profile" in warning


def test_a_broken_colour_chunk_gives_a_warning():
    for kind, body, words in (
        (b"iCCP", b"name\0\0not zlib", "damaged colour profile"),
        (b"cICP", bytes([1, 9, 0, 1]), "transfer 9"),
        (b"cHRM", bytes(32), "cHRM"),
    ):
        pixels, (warning,) = shown(with_chunk(saved(noise(8, 8)), kind, body))
        np.testing.assert_array_equal(pixels, noise(8, 8))
        assert words in warning


def test_a_profile_of_over_a_megabyte():
    large = rgb_profile(*PROPHOTO_PRIMARIES, gamma_curve(1.8), junk=bytes(2 << 20))
    data = with_chunk(
        saved(in_prophoto(patches(COLOURS)), icc_profile=None), b"iCCP", b"name\0\0" + zlib.compress(large)
    )
    np.testing.assert_allclose(centres(quietly_shown(data)), COLOURS, atol=ROUNDING)


@pytest.mark.parametrize("kind", ["PNG", "AVIF", "HEIF"])
@pytest.mark.parametrize(
    ("signal", "primaries", "transfer"),
    [(srgb(LIGHT @ TO_P3.T), 12, 13), (pq(LIGHT @ TO_BT2020.T), 9, 16), (hlg(LIGHT @ TO_BT2020.T), 9, 18)],
    ids=["Display P3", "PQ", "HLG"],
)
def test_colour_tags_and_hdr(kind, signal, primaries, transfer):
    assert np.abs(signal * 255 - COLOURS).max() > 15
    seen = centres(quietly_shown(tagged(signal, kind, primaries, transfer)))
    # One of PQ's 256 levels is three of sRGB's, and more in a channel that is the difference of two others.
    np.testing.assert_allclose(seen, COLOURS, atol=2 * ROUNDING if transfer == 16 else ROUNDING)


def test_hdr_that_a_profile_states():
    profile = rgb_profile(*PROPHOTO_PRIMARIES, gamma_curve(1.8), cicp=b"cicp\0\0\0\0" + bytes([9, 18, 0, 1]))
    data = saved(patches(np.rint(hlg(LIGHT @ TO_BT2020.T) * 255)), icc_profile=profile)
    np.testing.assert_allclose(centres(quietly_shown(data)), COLOURS, atol=ROUNDING)


def test_highlights_are_compressed_and_not_clipped():
    light = np.array([0.2159, 1, 2, 4.9])[:, None].repeat(3, axis=1)
    grey, white, bright, peak = centres(quietly_shown(tagged(pq(light), "PNG", 9, 16)))[:, 0]
    assert abs(grey - 128) <= 2
    assert 235 < white < bright < peak == 255


def test_a_pngs_gamma():
    linear = with_chunk(saved(patches(np.rint(LIGHT * 255))), b"gAMA", struct.pack(">I", 100_000))
    np.testing.assert_allclose(centres(quietly_shown(linear)), COLOURS, atol=2)
    usual = with_chunk(saved(noise(8, 8)), b"gAMA", struct.pack(">I", 45_455))
    usual = with_chunk(
        usual, b"cHRM", struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
    )
    np.testing.assert_array_equal(quietly_shown(usual), noise(8, 8))


@pytest.mark.proof  # FFmpeg takes seconds to build each table
@pytest.mark.parametrize(("primaries", "transfer"), [(12, 13), (9, 16), (9, 18)])
def test_colour_tags_against_ffmpeg(primaries, transfer):
    light = np.random.default_rng(0).uniform(0.1, 0.55, (64, 3))  # in gamut, and below any highlight
    curve, matrix = {13: (srgb, TO_P3), 16: (pq, TO_BT2020), 18: (hlg, TO_BT2020)}[transfer]
    data = tagged(curve(light @ matrix.T), "PNG", primaries, transfer)
    frame, graph = av.VideoFrame.from_image(Image.open(io.BytesIO(data))), av.filter.Graph()
    options = f"in_primaries={primaries}:in_transfer={transfer}:out_primaries=1:out_transfer=13"
    graph.link_nodes(
        graph.add_buffer(width=frame.width, height=frame.height, format="rgb24", time_base=Fraction(1)),
        graph.add("scale", f"{options}:intent=relative_colorimetric"),
        graph.add("buffersink"),
    ).configure()
    graph.push(frame)
    # FFmpeg interpolates in a table of 65 steps a side.
    np.testing.assert_allclose(quietly_shown(data), graph.pull().to_ndarray(format="rgb24"), atol=4)
