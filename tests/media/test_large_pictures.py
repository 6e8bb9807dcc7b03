"""A JPEG is decoded no larger than the model needs, and a 200-megapixel photo is taken."""

import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

import foveal
from foveal.media.opening import open_medium
from foveal.prompt.inputs import Framing
from tests.support.checkpoints import noise
from tests.support.picture_files import quietly_shown, saved

PHOTO = noise(20, 15).resize((2001, 1503), Image.Resampling.BICUBIC)


@pytest.fixture
def decoded_sizes(monkeypatch):
    sizes, prepare = [], ImageFile.ImageFile.load_prepare
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda it: sizes.append(it.size) or prepare(it))
    return sizes


def grey_jpeg(width, height):
    """With optimised tables, every block of a flat picture is two zero bits."""
    small = saved(Image.new("L", (16, 16), 128), "JPEG", optimize=True)
    header = small[: small.index(b"\xff\xda") + 10]
    header = header.replace(b"\x08\0\x10\0\x10", struct.pack(">BHH", 8, height, width), 1)
    return header + bytes(width * height // 256) + b"\xff\xd9"


@pytest.mark.parametrize("kind", ["idefics3", "qwen_vl", "videochat_flash", "qwen2_vl"])
def test_a_jpeg_is_reduced_outside_full_detail(kind, folder, qwen, decoded_sizes):
    with foveal.load(folder if kind == "idefics3" else qwen(kind), precision="f32") as model:
        vision = model._prompts.vision
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = saved(PHOTO, "JPEG", exif=exif, quality=95)
    picture, twin = open_medium(data), open_medium(Image.open(io.BytesIO(data)))

    def seen(medium, detail):
        decoded_sizes.clear()
        layout = vision.lay_out(medium, Framing(detail=detail, max_pixels=500**2))
        assert layout.size == (1503, 2001)  # which boxes are scaled to
        return np.concatenate([each["pixel_values"].ravel() for each in layout.feeds()])

    np.testing.assert_array_equal(seen(twin, "full"), seen(picture, "full"))
    assert decoded_sizes == [PHOTO.size]
    for detail in ("low", "auto"):
        exact, reduced = seen(twin, detail), seen(picture, detail)
        assert decoded_sizes[0][0] <= 1001
        assert 0 < np.abs(exact - reduced).mean() < 0.01 * np.ptp(exact)


def test_reduced_features_are_not_cached_for_full_detail(folder, model):
    data, tile = saved(PHOTO, "JPEG"), model._prompts.vision.inputs.tile
    reduced = model.logits("What?", [data], detail="auto", max_pixels=4 * tile**2)
    with foveal.load(folder) as fresh:
        expected = fresh.logits("What?", [data], max_pixels=4 * tile**2)
    assert not np.array_equal(reduced, expected)
    np.testing.assert_array_equal(model.logits("What?", [data], max_pixels=4 * tile**2), expected)


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo(model, decoded_sizes):
    limit = Image.MAX_IMAGE_PIXELS
    assert model.generate("What?", [grey_jpeg(16320, 12240)], detail="low", max_tokens=1).token_ids
    assert decoded_sizes == [(2040, 1530)]
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP", "HEIF"])
def test_pillows_own_limit_does_not_apply(kind, monkeypatch):
    data = saved(Image.new("RGB", (1000, 600), "white"), kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200_000)
    assert quietly_shown(data).shape == (600, 1000, 3)


def test_a_picture_within_a_budget_of_pixels():
    picture = open_medium(saved(PHOTO, "JPEG"))
    assert picture.within(2001 * 1503) is picture
    half = picture.within(1_000_000)
    assert (half.size, half.decode().size) == (PHOTO.size, (1001, 752))
    assert half.reduced_for(PHOTO.size) is half
    assert half.reduced_for((100, 100)).decode().size == (251, 188)
    assert picture.within(10_000) is None
    for whole in (saved(PHOTO, "JPEG", progressive=True), saved(PHOTO, "BMP")):
        assert open_medium(whole).within(1_000_000) is None


def test_transparency_across_strips():
    rgba = Image.fromarray(np.random.default_rng(0).integers(0, 256, (700, 500, 4), np.uint8))
    expected = Image.alpha_composite(Image.new("RGBA", rgba.size, "white"), rgba).convert("RGB")
    np.testing.assert_array_equal(quietly_shown(rgba), expected)
