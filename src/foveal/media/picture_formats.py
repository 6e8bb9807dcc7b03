"""Recognises an image file and reads its header. Nothing here decodes pixels."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import BinaryIO

from PIL import Image, UnidentifiedImageError

from foveal.media import avifs, camera_raw, jpegs, pngs, tiffs
from foveal.media.picture_errors import decoding, says_unsupported

# Pillow knows more formats, but some of them start other programs (EPS runs Ghostscript).
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
ANIMATIONS = ("GIF", "WEBP", "PNG", "AVIF")

_BMP_HEADER_SIZES = (12, 16, 40, 52, 56, 64, 108, 124)
# FFmpeg would open a broken one of these as a video, and might show a single tile of it.
_STILL_BRANDS = (b"ftypavif", b"ftypheic", b"ftypheix", b"ftypmif1")


@cache
def register_formats() -> None:
    """Make Pillow know all of `FORMATS`. That takes time, and a JPEG or a PNG does not need it."""
    import pillow_heif

    Image.init()
    pillow_heif.register_heif_opener()


def format_of(file: BinaryIO, name: str) -> str | None:
    """The picture format that a file's header names, if any. Camera RAW is refused here."""
    with decoding(name):
        camera_raw.refuse_file(file, name)
        file.seek(0)
        if file.read(len(pngs.SIGNATURE)) == pngs.SIGNATURE:
            return "PNG"
        image = _read_header(file)
        return None if image is None else image.format


def open_bytes(data: bytes) -> Image.Image:
    if data.startswith(pngs.SIGNATURE):
        return pngs.open_png(data)
    if (image := _read_header(io.BytesIO(data))) is None:
        raise UnidentifiedImageError("it does not start with an image header")
    if image.format == "AVIF":
        image.info.update(avifs.display_info(data).items())
    return image


@contextmanager
def opened(data: bytes, name: str) -> Iterator[Image.Image]:
    with decoding(name):
        camera_raw.refuse_file(io.BytesIO(data), name)
        with open_bytes(data) as image:
            yield image


def has_more(image: Image.Image) -> bool:
    """Whether it has several pages or frames. The extra images in a phone's JPEG (MPO) do not count."""
    try:
        return image.format != "MPO" and getattr(image, "is_animated", False)
    except (IndexError, struct.error):  # a GIF that is cut where its second frame starts
        return True


def animation_size(data: bytes, name: str) -> tuple[int, int] | None:
    """The size that an animation's header states, or None for a picture that is not animated."""
    with opened(data, name) as image:
        size = image.size
        return size if image.format in ANIMATIONS and has_more(image) else None


def _read_header(file: BinaryIO) -> Image.Image | None:
    """Try each format's reader.

    `Image.open` would do the same, but it refuses a 200-megapixel photo unless a global limit is changed,
    and it hides why a reader gave up.
    """
    file.seek(0)
    start = file.read(18)
    if start.startswith(b"BM") and int.from_bytes(start[14:], "little") not in _BMP_HEADER_SIZES:
        return None  # any text can start with those two letters
    for kind in FORMATS:
        if kind not in Image.OPEN:
            register_formats()
        reader, accepts = Image.OPEN[kind]
        if accepts is None or accepts(start) is not True:
            continue
        file.seek(0)
        try:
            return tiffs.TiffFile(file) if kind == "TIFF" else reader(file, "")
        except (SyntaxError, IndexError, TypeError, struct.error) as error:
            if kind == "JPEG":
                file.seek(0)
                jpegs.check_supported(file.read(jpegs.HEADER_BYTES))
            if says_unsupported(error):
                raise
    if start[4:12] in _STILL_BRANDS:
        raise ValueError("its HEIF or AVIF header cannot be read")
    return None
