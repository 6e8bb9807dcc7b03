"""Frames look as they do in a player: in square pixels and in sRGB."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from foveal.media.colour_spaces import PRIMARIES, TRANSFERS, ColourSpace
from foveal.media.frame_colours import frame_in_srgb
from foveal.media.opening import open_medium
from tests.support.films import every_frame, scene, write_film

# ITU-R BT.2087's matrix from linear BT.709 to BT.2020.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
BARS = np.array([[255, 255, 255], [200, 40, 40], [40, 160, 60], [50, 60, 190], [110, 110, 110]])


@pytest.mark.parametrize("name", ["film.mp4", "film.mkv", "film.ts"])
@pytest.mark.parametrize(
    ("aspect", "degrees", "size"),
    [(Fraction(2), 0, (128, 48)), (Fraction(8, 9), 0, (64, 54)), (Fraction(4, 3), 90, (48, 85))],
)
def test_pixels_that_are_not_square_are_stretched(name, aspect, degrees, size, tmp_path):
    if degrees and name == "film.ts":  # it cannot hold a rotation
        degrees, size = 0, size[::-1]

    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = aspect
        stream.set_display_rotation(degrees)

    path = write_film(tmp_path / name, 2, size=(64, 48), prepare=prepare)
    video = open_medium(path)
    (frame,) = video.decode([0])
    assert video.size == frame.size == size
    stretched = Image.fromarray(every_frame(path)[0]).resize(size[::-1] if degrees else size)
    np.testing.assert_array_equal(frame, stretched.rotate(degrees, expand=True))


def test_a_huge_frame_cannot_hide_behind_a_small_first_one(tmp_path):
    sizes, quick = [(64, 48), (4800, 2400)], {"preset": "ultrafast"}
    parts = [write_film(tmp_path / "part.ts", 2, size=size, options=quick).read_bytes() for size in sizes]
    video = open_medium(b"".join(parts))
    assert [each.size for each in video.decode([0, 3])] == [(64, 48), (4073, 2037)]


def pq(light):
    power = (light * 203 / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(light):
    shown = light * 203 / 1000
    scene = shown / (shown @ [0.2627, 0.6780, 0.0593])[:, None] ** (0.2 / 1.2)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-6)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def standard(light):
    return 1.055 * light ** (1 / 2.4) - 0.055


@pytest.mark.parametrize(("transfer", "encode"), [(16, pq), (18, hlg), (14, standard)])
def test_hdr_and_wide_gamut_give_the_colours_that_were_filmed(transfer, encode, tmp_path):
    signal = encode(((BARS / 255 + 0.055) / 1.055) ** 2.4 @ TO_BT2020.T)
    pixels = np.rint(signal * 65535).astype(np.uint16).repeat(32, axis=0)[None].repeat(32, axis=0)
    with av.open(path := tmp_path / "hdr.mkv", "w") as container:
        stream = container.add_stream("ffv1", rate=1, width=160, height=32, pix_fmt="yuv444p10le")
        context = stream.codec_context
        context.color_primaries, context.color_trc = 9, transfer
        frame = av.VideoFrame.from_ndarray(pixels, format="rgb48le")
        container.mux([*stream.encode(frame), *stream.encode()])
    (shown,) = open_medium(path).decode([0])
    assert np.abs(every_frame(path)[0, 16, 16::32] - BARS).max() > 25
    # Eight bits of PQ are up to four sRGB levels apart, and more in a colour's weak channels.
    np.testing.assert_allclose(np.asarray(shown)[16, 16::32], BARS, atol=10)


@pytest.mark.parametrize("transfer", [16, 18])
def test_the_lookup_table_follows_the_conversion_of_still_pictures(transfer):
    frame = scene(0, (96, 64)).point(lambda level: 60 + level // 2)
    frame.paste("white", (0, 0, 8, 8))
    exact = ColourSpace(PRIMARIES[9], TRANSFERS[transfer])(frame.copy())
    assert np.abs(np.asarray(frame_in_srgb(frame, 9, transfer), int) - exact).mean() < 1
