import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import foveal
from foveal.media.opening import open_medium
from tests.support.checkpoints import noise
from tests.support.helpers import MEDIA, needs_media
from tests.support.picture_files import pixels, saved


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = saved(noise(64, 32), kind, exif=exif.tobytes())
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert expected.size == ((32, 64) if orientation > 4 else (64, 32))
    np.testing.assert_array_equal(pixels(data), expected)
    np.testing.assert_array_equal(pixels(Image.open(io.BytesIO(data))), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"rubbish!", b"II*\0", b"II*\0\x08\0\0\0\x01\0\x12"])
def test_broken_exif_does_not_spoil_good_pixels(kind, exif):
    data = saved(noise(8, 8), kind, exif=b"Exif\0\0" + exif, lossless=True)
    np.testing.assert_array_equal(pixels(data), noise(8, 8))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_clear_ground_is_white(mode):
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((1, 0), (0, 0, 0, 255))
    assert pixels(saved(image.convert(mode))).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled(kind):
    ramp = np.arange(256, dtype=np.uint16)[None]
    np.testing.assert_array_equal(pixels(saved(Image.fromarray(ramp * 257), kind))[..., 0], ramp)


def test_a_picture_in_memory_is_copied():
    image = Image.new("RGB", (4, 4), "red")
    picture = open_medium(image)
    image.paste("blue", (0, 0, 4, 4))
    assert picture.decode().getpixel((0, 0)) == (255, 0, 0)
    assert open_medium(image).digest != picture.digest


def test_pages_that_are_left_out_are_reported(caplog):
    np.testing.assert_array_equal(
        pixels(saved(noise(8, 8), "TIFF", append_images=[noise(9, 9)])), noise(8, 8)
    )
    assert "several pages" in caplog.text


@pytest.mark.parametrize(
    ("medium", "message"),
    [
        ("no such file.png", "no such file.png does not exist"),
        (".", "is a directory"),
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (saved(noise(64, 64))[:-3000], "damaged"),
        (saved(noise(64, 64), "JPEG")[:-1000], "damaged"),
        (b"P5 16000 16000 255 ", "250,000,000"),
        (b"P5 90000 90000 255 ", "250,000,000"),
        (np.zeros((4, 4, 3)), "uint8"),
        (np.zeros((0, 4, 3), np.uint8), "4x0"),
        (Image.new("I", (4, 4)), "32-bit"),
        (7, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_media(medium, message):
    with pytest.raises(foveal.MediaError, match=message):
        pixels(medium)


@needs_media
def test_real_files_have_the_size_that_their_header_gave():
    sizes = {path.name: pixels(path).shape[:2] for path in (MEDIA / "images").iterdir()}
    assert (sizes["exif_landscape_6.jpg"], sizes["exif_portrait_5.jpg"]) == ((1200, 1800), (1800, 1200))
