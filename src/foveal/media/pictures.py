"""Images are hashed and measured when they are opened, and decoded only when their pixels are needed."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from foveal.errors import MediaError
from foveal.media import camera_raw, jpegs
from foveal.media.appearance import TO_UPRIGHT, Appearance, upright_rgb
from foveal.media.outline import Size
from foveal.media.picture_errors import MAX_PIXELS, check_size, decoding
from foveal.media.picture_formats import ANIMATIONS, FORMATS, animation_size, format_of, has_more, opened
from foveal.media.strips import pixel_digest
from foveal.notices import warn

__all__ = [
    "FORMATS",
    "MAX_PIXELS",
    "TO_UPRIGHT",
    "Picture",
    "animation_size",
    "check_size",
    "format_of",
    "from_array",
    "from_file",
    "from_image",
    "has_more",
    "of_page",
    "opened",
    "upright_rgb",
]

_IN_MEMORY = "The image given in memory"
# A reduced JPEG stays this many times the model's input size, so the model's own filter does the last resize.
_RESIZE_MARGIN = 1.5


@dataclass(frozen=True)
class Reducer:
    """Decodes a JPEG with each side divided by a factor, which saves time and memory."""

    decode: Callable[[int], Image.Image]
    one_scan: bool  # if not, the decoder still holds up to 8 bytes for each full-size pixel
    factor: int = 1  # the reduction that `Picture.decode` currently uses


@dataclass(frozen=True)
class Picture:
    size: Size  # as a viewer shows it, even if it is decoded at a reduced size
    digest: bytes
    decode: Callable[[], Image.Image]  # upright 8-bit sRGB, on white
    warnings: tuple[str, ...] = ()  # raised while the file was being opened
    reducer: Reducer | None = None

    def reduced_for(self, view: Size) -> "Picture":
        """The same picture, decoded no larger than is needed to resize it to `view`."""
        spare = min(side / wanted for side, wanted in zip(self.size, view, strict=True)) / _RESIZE_MARGIN
        return self._reduced(max((each for each in jpegs.REDUCTIONS if each <= spare), default=1))

    def within(self, pixels: int) -> "Picture | None":
        """The same picture, reduced so that decoding holds at most `pixels` pixels. None if it cannot be."""
        factors = jpegs.REDUCTIONS if self.reducer and self.reducer.one_scan else (1,)
        fitting = [each for each in factors if math.prod(self.size) <= pixels * each**2]
        return self._reduced(fitting[0]) if fitting else None

    def _reduced(self, factor: int) -> "Picture":
        if self.reducer is None or factor <= self.reducer.factor:
            return self
        return replace(
            self,
            digest=hashlib.sha256(b"1/%d of " % factor + self.digest).digest(),
            decode=partial(self.reducer.decode, factor),
            reducer=replace(self.reducer, factor=factor),
        )


def from_file(data: bytes, name: str) -> Picture:
    with opened(data, name) as image:
        picture = of_page(image, data, name, hashlib.sha256(data).hexdigest())
        if has_more(image):
            advice = " To show it as a video, give --fps." if image.format in ANIMATIONS else ""
            warn(
                f"{name} has several pages or frames. The model sees one of them: the first, or the one "
                f"that the file marks as its main image.{advice}"
            )
    return picture


def of_page(image: Image.Image, data: bytes, name: str, digest: str, page: int = 0) -> Picture:
    """One page of the file `data`. `image` is that file, already opened at the page."""
    appearance = Appearance.of(image, name)
    page_digest = hashlib.sha256(f"page {page} of {digest}".encode()).digest()

    def decode() -> Image.Image:
        with opened(data, name) as again:
            if page:
                again.seek(page)
            return appearance.render(again, consume=True)

    def decode_jpeg(factor: int = 1) -> Image.Image:
        with decoding(name):
            return appearance.render(jpegs.decode(data, name, factor), consume=True)

    if not isinstance(image, JpegImageFile):
        return Picture(appearance.size, page_digest, decode)
    jpegs.check_supported(data)
    reducible = jpegs.is_reducible(data) and not appearance.stretched
    reducer = Reducer(decode_jpeg, jpegs.has_one_scan(data)) if reducible else None
    return Picture(appearance.size, page_digest, decode_jpeg, reducer=reducer)


def from_image(image: Image.Image) -> Picture:
    check_size(image.size, _IN_MEMORY)
    with decoding(_IN_MEMORY):
        if isinstance(image, TiffImageFile):
            camera_raw.refuse_tags(image.tag_v2, _IN_MEMORY)
        rgb = upright_rgb(image, _IN_MEMORY)  # a copy: the caller may draw on theirs afterwards
    return Picture(rgb.size, pixel_digest(rgb), lambda: rgb)


def from_array(array: NDArray[Any]) -> Picture:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise MediaError(
            f"An array of {array.dtype} with shape {array.shape} is not an image. "
            "Give uint8 values, shaped (height, width) or (height, width, 1, 3 or 4 channels)."
        )
    check_size((array.shape[1], array.shape[0]), _IN_MEMORY)
    return from_image(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))
