"""Resizes a picture on several threads, to the same bytes as Pillow's `resize`.

Pillow resizes each row to the new width, rounds to bytes, and then resizes each column to the new height.
Within one of those passes no row or column affects another, so strips of them can be done side by side.
"""

import math
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise

from PIL import Image

from foveal.media.outline import Size

_LEAST_PIXELS = 1 << 17  # in a strip. A smaller one is not worth handing to a thread.
_MOST_PIXELS = 1 << 20  # each strip is copied, so this bounds the memory that a thread takes

_helpers: ContextVar[tuple[Executor, int] | None] = ContextVar("helpers", default=None)


@contextmanager
def resizing_on(pool: Executor, threads: int) -> Iterator[None]:
    """Inside the block, `resized` spreads this thread's work over a pool that has so many threads."""
    token = _helpers.set((pool, threads) if threads > 1 else None)
    try:
        yield
    finally:
        _helpers.reset(token)


def resized(image: Image.Image, size: Size, resample: Image.Resampling) -> Image.Image:
    """The result can be `image` itself, if that has the size."""
    if image.size == size:
        return image
    helpers = _helpers.get()
    if helpers is None or image.mode != "RGB" or not _starts_with_rows(image.size, size):
        return image.resize(size, resample)
    image.load()  # or each thread would try to read the file
    for target in ((size[0], image.height), size):
        if target != image.size:
            image = _one_pass(image, target, resample, *helpers)
    return image


def _starts_with_rows(old: Size, new: Size) -> bool:
    """Some releases of Pillow start with the columns, if a picture is very tall or mainly loses height."""
    narrowed, shortened = old[0] - new[0], old[1] - new[1]
    return shortened <= 0 or (shortened <= 2 * narrowed and old[1] <= 100 * old[0])


def _one_pass(
    image: Image.Image, size: Size, resample: Image.Resampling, pool: Executor, threads: int
) -> Image.Image:
    """`size` differs from the image's on one side only, and the other side is cut into strips."""
    of_rows = size[1] == image.height
    length = image.height if of_rows else image.width
    pixels = max(math.prod(image.size), math.prod(size))
    count = min(threads * math.ceil(pixels / (threads * _MOST_PIXELS)), pixels // _LEAST_PIXELS, length)
    if count < 2:
        return image.resize(size, resample)
    result = Image.new(image.mode, size, None)

    def resize_strip(ends: tuple[int, int]) -> None:
        start, stop = ends
        box = (0, start, image.width, stop) if of_rows else (start, 0, stop, image.height)
        strip_size = (size[0], stop - start) if of_rows else (stop - start, size[1])
        result.paste(image.crop(box).resize(strip_size, resample), box[:2])

    list(pool.map(resize_strip, pairwise(length * index // count for index in range(count + 1))))
    return result
