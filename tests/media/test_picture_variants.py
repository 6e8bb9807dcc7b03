"""Unusual pictures are read as their plain twins are, or refused with the real cause."""

import base64
import io
import struct
import threading
import urllib.parse
import warnings
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin

import foveal
from foveal.media.documents import is_document, open_document
from foveal.media.files import from_data_url
from foveal.media.opening import open_medium, open_pages
from foveal.media.picture_errors import decoding
from foveal.prompt.messages import Viewing, read_shown
from tests.support.checkpoints import noise
from tests.support.films import scene
from tests.support.picture_files import quietly_shown, saved, shown, tiff, with_chunk

PLAIN = noise(64, 48)
SIDEWAYS_XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
LARGE_TEXT = zlib.compress(bytes(2 << 20))
JPEG_KINDS = {
    "baseline": {},
    "optimised": {"optimize": True},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_blocks": 1},
    "progressive restarts": {"progressive": True, "restart_marker_rows": 1},
    "thumbnail": {"comment": saved(noise(8, 8), "JPEG")},  # an end marker inside a segment
}


def sideways_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif.tobytes()


@pytest.mark.parametrize("kind", ["TIFF", "JPEG", "PNG", "BMP"])
@pytest.mark.parametrize(
    ("dpi", "size"),
    [
        ((204, 98), (64, 100)),
        ((204, 196), (64, 50)),
        ((300, 600), (128, 48)),
        ((144, 72), (64, 96)),
        *((junk, (64, 48)) for junk in [(300, 299), (300, 1), (1, 2), (0, 72), (300, 72), (200, 60_000)]),
    ],
)
def test_pixels_that_are_not_square(kind, dpi, size):
    data = saved(PLAIN, kind, dpi=dpi)
    stored = Image.open(io.BytesIO(data))
    np.testing.assert_array_equal(quietly_shown(data), stored.resize(size))
    np.testing.assert_array_equal(quietly_shown(stored), stored.resize(size))
    assert open_medium(stored.resize((10, 10))).size == (10, 10)


@pytest.mark.parametrize("kind", ["TIFF", "JPEG", "PNG", "HEIF"])
def test_the_stretch_turns_with_the_picture(kind):
    data = saved(PLAIN, kind, dpi=(200, 100), pixel_aspect_ratio=(1, 2), exif=sideways_exif())
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(quietly_shown(data), upright.resize((96, 64)))
    assert open_medium(Image.open(io.BytesIO(data))).size == (96, 64)


def test_a_pixel_shape_without_a_unit():
    png = with_chunk(saved(PLAIN), b"pHYs", struct.pack(">IIB", 1, 2, 0))
    jpeg = saved(PLAIN, "JPEG").replace(b"\0\0\1\0\1", b"\0\0\1\0\2", 1)
    heif = saved(PLAIN, "HEIF", pixel_aspect_ratio=(2, 1))
    avif = saved(PLAIN, "AVIF").replace(b"pixi\0\0\0\0\3\x08\x08\x08", b"pasp" + struct.pack(">II", 2, 1))
    assert [quietly_shown(each).shape for each in (png, jpeg, heif, avif)] == [(48, 128, 3)] * 4


def test_a_doubtful_resolution_gives_a_warning():
    pixels, (warning,) = shown(saved(PLAIN, "TIFF", dpi=(96, 72)))
    np.testing.assert_array_equal(pixels, PLAIN)
    assert "96x72 dots per inch" in warning
    np.testing.assert_array_equal(quietly_shown(saved(PLAIN, "TIFF", x_resolution=3.0)), PLAIN)


RAW_FILES = {
    "dng": tiff({50706: 0x0401}),
    "nef": tiff({254: 1, 330: 512}, {259: 34713}),
    "arw": tiff({259: 6, 330: 512}, {262: 32803}),
    "pef": tiff({259: 65535}),
    "3fr": tiff({"next": 512}, {262: 32803}),
    "cr2": tiff({})[:8] + b"CR\2\0" + tiff({})[12:],
    "orf": b"IIRO\x08\0\0\0" + bytes(64),
    "rw2": tiff({}, start=b"IIU\0"),
    "cr3": b"\0\0\0\x18ftypcrx \0\0\0\1crx isom",
    "raf": b"FUJIFILMCCD-RAW 0201" + bytes(128) + saved(PLAIN, "JPEG"),
}


@pytest.mark.parametrize("suffix", RAW_FILES)
def test_camera_raw_is_refused_by_name(suffix, tmp_path):
    (path := tmp_path / f"photo.{suffix}").write_bytes(RAW_FILES[suffix])
    assert is_document(path)  # so that an index reports it
    for attempt in (open_medium, open_pages, lambda path: open_document(path, path.name)):
        with pytest.raises(foveal.MediaError, match="camera RAW"):
            attempt(path)


def test_camera_raw_that_pillow_opened():
    with pytest.raises(foveal.MediaError, match="camera RAW"):
        open_medium(Image.open(io.BytesIO(RAW_FILES["nef"])))
    pyramid = tiff({330: 512}, {254: 1})  # the picture comes first, and its thumbnail is beneath it
    assert quietly_shown(pyramid).shape == (4, 4, 3)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("kind", JPEG_KINDS)
def test_a_jpeg_without_its_end_marker(kind, mode):
    data = saved(PLAIN.convert(mode), "JPEG", **JPEG_KINDS[kind])
    for cut in (data[:-2], data[:-1], data[:-2] + bytes(100)):
        pixels, (warning,) = shown(cut)
        np.testing.assert_array_equal(pixels, quietly_shown(data))
        assert "end marker" in warning
    np.testing.assert_array_equal(quietly_shown(data + b"a phone's trailer"), quietly_shown(data))
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize("kind", JPEG_KINDS)
def test_a_jpeg_that_is_cut_anywhere_is_never_padded(kind):
    data = saved(scene(0, (40, 24)), "JPEG", quality=30, **JPEG_KINDS[kind])
    whole, read = quietly_shown(data), 0
    for end in range(len(data) - 300, len(data)):
        try:
            np.testing.assert_array_equal(shown(data[:end])[0], whole)
            read += 1
        except foveal.MediaError as error:
            assert "damaged" in str(error) or "cut short" in str(error)
    assert 2 <= read <= 4  # the last bytes of a scan can hold nothing that changes a pixel


def test_a_long_jpeg_with_arithmetic_coding():
    """Any bytes are a valid arithmetic code. Pillow alone fails once the decoder needs over 64 KB of them."""
    data = saved(noise(512, 512), "JPEG", quality=95).replace(b"\xff\xc0\0\x11", b"\xff\xc9\0\x11", 1)
    scan = data.index(b"\xff\xda") + 14
    filler = b"\xff\xfe" + struct.pack(">H", 65_534 - scan - 10) + bytes(65_532 - scan - 10)
    padded = data[:2] + filler + data[2:]  # the scan starts just before the end of Pillow's first read
    with pytest.raises(OSError, match="broken data stream"):
        Image.open(io.BytesIO(padded)).load()
    assert quietly_shown(padded).shape == (512, 512, 3)


@pytest.mark.parametrize("last", [False, True])
def test_a_png_with_megabytes_of_metadata(last):
    xmp = b" " * (3 << 20) + SIDEWAYS_XMP
    data = saved(PLAIN)
    for number in range(80):  # together they pass Pillow's other limit, of 64 MB
        data = with_chunk(data, b"zTXt", b"note %d\0\0" % number + LARGE_TEXT, last=last)
    np.testing.assert_array_equal(quietly_shown(data), PLAIN)
    data = with_chunk(data, b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(xmp), last=last)
    np.testing.assert_array_equal(quietly_shown(data), np.rot90(PLAIN, -1))
    assert PngImagePlugin.MAX_TEXT_CHUNK == 1 << 20


def test_png_metadata_is_read_only_so_far():
    xmp = zlib.compress(b" " * (17 << 20) + SIDEWAYS_XMP, 1)
    pixels, (warning,) = shown(with_chunk(saved(PLAIN), b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + xmp))
    np.testing.assert_array_equal(pixels, PLAIN)
    assert "over 16 MB of XMP" in warning


def test_opening_decodes_nothing(monkeypatch):
    exif = sideways_exif()
    hexadecimal = b"\nexif\n%d\n%s\n" % (len(exif), exif.hex().encode())
    files = [saved(PLAIN, kind, exif=exif) for kind in ("JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF")]
    for kind, body in (
        (b"eXIf", exif[6:]),
        (b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(hexadecimal)),
        (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + SIDEWAYS_XMP),
    ):
        files += [with_chunk(saved(PLAIN), kind, body, last=last) for last in (False, True)]
    files += [files[0][:-2]]
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load_prepare", lambda _: pytest.fail("It was decoded."))
        pictures = [read_shown(each, Viewing())[0] for each in files]
    assert {each.size for each in pictures} == {each.decode().size for each in pictures} == {(48, 64)}


def bmp(bits, compression, masks=b""):
    header = struct.pack("<IiiHHI20x", 40, 2, 2, 1, bits, compression) + masks
    return b"BM" + struct.pack("<I4xI", 14 + len(header) + 32, 14 + len(header)) + header + bytes(32)


def jpeg_frame(marker, bits=8):
    return saved(PLAIN, "JPEG").replace(b"\xff\xc0\0\x11\x08", bytes([0xFF, marker, 0, 0x11, bits]), 1)


UNSUPPORTED = {
    "BMP bitfields": bmp(16, 3, struct.pack("<3I", 0xF00, 0xF0, 0xF)),
    "BMP compression": bmp(24, 4),
    "BMP pixel depth": bmp(64, 0),
    "12-bit JPEG": jpeg_frame(0xC1, 12),
    "hierarchical JPEG": jpeg_frame(0xC5),
    "JPEG-LS": jpeg_frame(0xF7),
    "TIFF compression 34712": tiff({259: 34712}),
    "TIFF compression 34661": tiff({"next": 512}, {259: 34661}),
    "WebP compression": tiff({259: 50001}),
    "unknown pixel mode": tiff({258: 7}),
    "CgBI": saved(PLAIN)[:8] + b"\0\0\0\4CgBI" + bytes(8) + saved(PLAIN)[8:],
    "32-bit": saved(PLAIN.convert("F"), "TIFF"),
}


@pytest.mark.parametrize("variant", UNSUPPORTED)
def test_an_unsupported_variant_is_not_called_damaged(variant):
    with pytest.raises(foveal.MediaError, match=f"not supported .*{variant}") as refusal:
        [each.decode() for each in read_shown(UNSUPPORTED[variant], Viewing())]
    assert "damaged" not in str(refusal.value)


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
def test_a_broken_still_is_not_taken_for_a_video(kind):
    with pytest.raises(foveal.MediaError, match="damaged"):
        open_medium(saved(PLAIN, kind).replace(b"pitm", b"junk", 1))


def test_text_that_starts_like_a_bmp_is_not_a_picture(tmp_path):
    (path := tmp_path / "cars.txt").write_text("BMW, Audi and other makes of car\n")
    assert not is_document(path)


@settings(max_examples=50)
@given(st.binary(max_size=200), st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_every_form_of_base64(data, url_safe, padded, wrapped, quoted):
    text = (base64.urlsafe_b64encode if url_safe else base64.b64encode)(data).decode()
    text = text if padded else text.rstrip("=")
    text = " \r\n".join(text[at : at + 7] for at in range(0, len(text), 7)) if wrapped else text
    text = urllib.parse.quote(text, safe="") if quoted else text
    assert from_data_url(f"data:image/png;base64,{text}", "It") == data


@pytest.mark.parametrize("text", ["AAAA*AAAA", "AAAA\\nAAAA", "AA==AAAA", "AAAA%zz", "AAAAé", "AAAAA"])
def test_junk_in_base64_is_named(text):
    with pytest.raises(foveal.MediaError, match="not base64"):
        from_data_url(f"data:;base64,{text}", "It")


@pytest.mark.filterwarnings("error")
def test_pillows_warnings_are_hidden_only_on_the_thread_that_decodes():
    def warn_as_pillow():
        try:
            warnings.warn_explicit("Corrupt EXIF", UserWarning, "Image.py", 1, module="PIL.Image")
        except UserWarning:
            heard.append(threading.current_thread().name)

    heard = []
    with decoding("It"):
        warn_as_pillow()
        (other := threading.Thread(target=warn_as_pillow, name="other")).start()
        other.join()
    warn_as_pillow()
    assert heard == ["other", threading.current_thread().name]
