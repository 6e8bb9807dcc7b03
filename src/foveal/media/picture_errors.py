"""Why a picture is refused: it is too large, its variant is not supported, or it is damaged."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from PIL import Image

from foveal.errors import MediaError
from foveal.media.outline import Size

MAX_PIXELS = 250_000_000  # a phone's 200-megapixel photo has up to 16384x12288

# Pillow and its codecs raise the same exception types for a damaged file as for a variant that they lack.
_UNSUPPORTED = re.compile(
    "unsupported|not (yet )?(supported|implemented)|cannot handle|unknown pixel mode|no decoding plugin"
    "|unable to determine J2K image mode|samples per pixel",
    re.IGNORECASE,
)

_is_decoding = ContextVar("is_decoding", default=False)


class UnsupportedPictureError(MediaError):
    """The file is a picture, and may be intact, but Foveal has no decoder for it."""

    @classmethod
    def of(cls, name: str, variant: object) -> "UnsupportedPictureError":
        return cls(
            f"{name} is a kind of image that is not supported ({variant}). "
            "Convert it to an 8-bit PNG or JPEG."
        )


def check_size(size: Size, name: str) -> None:
    width, height = size
    if not 0 < width * height <= MAX_PIXELS:
        raise MediaError(
            f"{name} is {width}x{height}, but an image must have 1 to {MAX_PIXELS:,} pixels. Resize it."
        )


def says_unsupported(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or bool(_UNSUPPORTED.search(str(error)))


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Turn a decoder's exception into a MediaError. NotImplementedError names an unsupported variant."""
    try:
        with _without_pillow_warnings():
            yield
    except MediaError:
        raise
    except Image.DecompressionBombError as error:  # Pillow's GIF and WebP readers apply its own limit
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise MediaError(
            f"{name} is over the limit of {limit:,} pixels for its format. Resize it."
        ) from error
    except MemoryError as error:
        raise MediaError(f"There is not enough memory to decode {name}. Resize it.") from error
    except Exception as error:  # decoders raise OSError, SyntaxError, EOFError, struct.error and more
        if says_unsupported(error):
            raise UnsupportedPictureError.of(name, str(error).strip()) from error
        raise MediaError(f"{name} is damaged: {error}. Save or copy it again.") from error


class _MatchesWhileDecoding(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_decoding.get()


class _AnyWarningWhileDecoding(Warning, metaclass=_MatchesWhileDecoding):
    """In a warning filter, this matches every category, but only on a thread that is inside `decoding`."""


@contextmanager
def _without_pillow_warnings() -> Iterator[None]:
    """Pillow warns of large pictures and of broken EXIF, which Foveal handles itself.

    `warnings.catch_warnings` would swap the filters of the whole process, which is not thread-safe.
    """
    if not warnings.filters or warnings.filters[0][2] is not _AnyWarningWhileDecoding:
        warnings.filterwarnings("ignore", category=_AnyWarningWhileDecoding, module=r"PIL\.")
    token = _is_decoding.set(True)
    try:
        yield
    finally:
        _is_decoding.reset(token)
