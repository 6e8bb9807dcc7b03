"""Pictures: named by their content and measured at once, decoded only when the pixels are needed."""

import hashlib
import io
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile

from foveal.errors import MediaError
from foveal.media.outline import Size
from foveal.progress import log

MAX_PIXELS = 150_000_000

# Pillow knows more formats, but some of them start other programs (EPS runs Ghostscript).
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
_ANIMATIONS = ("GIF", "WEBP", "PNG", "AVIF")
_ZERO_IS_WHITE = 0
_IN_MEMORY = "The picture given in memory"
_PNG_METADATA = (b"eXIf", b"exif", b"XML:com.adobe.xmp")
TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener()


@dataclass(frozen=True)
class Picture:
    size: Size  # when upright
    digest: bytes
    decode: Callable[[], Image.Image]  # upright 8-bit RGB, on white
    warnings: tuple[str, ...] = ()  # those that were given while it was opened


def format_of(file: BinaryIO, name: str) -> str | None:
    """The picture format that a file's header names, if any."""
    with decoding(name):
        try:
            return Image.open(file, formats=FORMATS).format
        except UnidentifiedImageError:
            return None


def open_bytes(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=FORMATS)


@contextmanager
def opened(data: bytes, name: str) -> Iterator[Image.Image]:
    with decoding(name), open_bytes(data) as image:
        yield image


def has_more(image: Image.Image) -> bool:
    """Pages or frames. An MPO is a phone's JPEG."""
    try:
        return image.format != "MPO" and getattr(image, "is_animated", False)
    except (IndexError, struct.error):  # a GIF that is cut where its second frame starts
        return True


def is_animation(data: bytes, name: str) -> bool:
    with opened(data, name) as image:
        return image.format in _ANIMATIONS and has_more(image)


def from_file(data: bytes, name: str) -> Picture:
    with opened(data, name) as image:
        picture = of_page(image, data, name, hashlib.sha256(data).hexdigest())
        if has_more(image):
            log.warning(
                "%s has several pages or frames. The model sees one: the first, or the main one.%s",
                name,
                " To show it as a video, give --fps." if image.format in _ANIMATIONS else "",
            )
    return picture


def of_page(image: Image.Image, data: bytes, name: str, digest: str, page: int = 0) -> Picture:
    """`image` is `data`, opened at that page."""

    def decode() -> Image.Image:
        with opened(data, name) as again:
            if page:
                again.seek(page)
            _scale_clear_colour(again)
            return upright_rgb(again)

    check_size(image.size, name)
    width, height = image.size
    # Pillow heeds a TIFF's own tag in its size, and it decodes a whole PNG to look for EXIF.
    upright = isinstance(image, TiffImageFile) and ExifTags.Base.Orientation in image.tag_v2
    untagged = image.format == "PNG" and not any(key in data for key in _PNG_METADATA)
    if not upright and not untagged and _orientation(image) in (5, 6, 7, 8):
        width, height = height, width
    return Picture((width, height), hashlib.sha256(f"page {page} of {digest}".encode()).digest(), decode)


def from_image(image: Image.Image) -> Picture:
    check_size(image.size, _IN_MEMORY)
    with decoding(_IN_MEMORY):
        rgb = upright_rgb(image)  # a copy: the caller may draw on theirs afterwards
    digest = hashlib.sha256(f"pixels{rgb.size}".encode())
    digest.update(rgb.tobytes())
    return Picture(rgb.size, digest.digest(), lambda: rgb)


def from_array(array: NDArray[Any]) -> Picture:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise MediaError(
            f"An array of {array.dtype} with shape {array.shape} is not a picture. "
            "Give uint8 values, shaped (height, width) or (height, width, 1, 3 or 4 channels)."
        )
    check_size((array.shape[1], array.shape[0]), _IN_MEMORY)
    return from_image(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


def check_size(size: Size, name: str) -> None:
    width, height = size
    if not 0 < width * height <= MAX_PIXELS:
        raise MediaError(
            f"{name} is {width}x{height}, and a picture has from 1 to {MAX_PIXELS:,} pixels. Resize it."
        )


@contextmanager
def decoding(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            warnings.filterwarnings("ignore", ".*corrupt EXIF")
            yield
    except MediaError:
        raise
    except Image.DecompressionBombError as error:
        raise MediaError(f"{name} is over the limit of {MAX_PIXELS:,} pixels. Resize it.") from error
    except Exception as error:  # decoders raise OSError, SyntaxError, EOFError, struct.error and more
        raise MediaError(f"{name} is damaged: {error}. Save or copy it again.") from error


def _orientation(image: Image.Image) -> int | None:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # a broken EXIF block does not spoil good pixels
        return None


def upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    turn = TO_UPRIGHT.get(_orientation(image) or 1)
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise MediaError(
            "A picture of signed or 32-bit values has no fixed range. Convert it to unsigned 8 or 16 bits."
        )
    if image.mode.startswith("I"):
        image = _eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _scale_clear_colour(image: Image.Image) -> None:
    """Pillow brings a PNG's samples to 8 bits, and leaves the one that means clear as it was stored."""
    if isinstance(image, PngImageFile) and (clear := image.info.get("transparency")) is not None:
        stored = image.tile[0].args
        if stored == "RGB;16B":
            image.info["transparency"] = tuple(each >> 8 for each in clear)
        elif stored in ("L;2", "L;4"):
            image.info["transparency"] = clear * 255 // (2 ** int(stored[-1]) - 1)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deeper grey, and heed neither a TIFF's tags nor a level that is clear."""
    tags = image.tag_v2 if isinstance(image, TiffImageFile) else dict[int, Any]()
    (bits, *_), values = tags.get(ExifTags.Base.BitsPerSample, (16,)), np.asarray(image)
    grey = np.rint(values / np.float32((2**bits - 1) / 255)).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _ZERO_IS_WHITE:
        grey = ~grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
