"""A PDF or a video that worker processes read, and the pixels that they send back."""

import hashlib
from collections.abc import Generator
from contextlib import closing
from functools import cached_property
from typing import Any

from PIL import Image

from foveal.errors import MediaError
from foveal.media.files import Source, open_file, remembered_digest, stamp_of
from foveal.media.frame_colours import frame_in_srgb
from foveal.media.pictures import TO_UPRIGHT, upright_rgb
from foveal.media.workers.messages import Pixels
from foveal.paths import user_path


class WorkerFile:
    """A file that workers read. Each read checks that the file has not changed since it was opened."""

    def __init__(self, source: Source, name: str) -> None:
        self._source = source if isinstance(source, bytes) else user_path(source).absolute()
        self._name, self._stamp = name, self._current_stamp()

    @cached_property
    def digest(self) -> str:
        source = self._source
        return hashlib.sha256(source).hexdigest() if isinstance(source, bytes) else remembered_digest(source)

    def stream(
        self, function: str, *arguments: Any, subject: str | None = None, memory_factor: int = 1
    ) -> Generator[Any]:
        """The items that `function(source, name, *arguments)` yields in a worker."""
        from foveal.media.workers import pool  # pictures need no worker

        self._check_unchanged()
        subject = subject or self._name
        items = pool.stream(
            function, self._source, self._name, *arguments, subject=subject, memory_factor=memory_factor
        )
        with closing(items):
            yield from map(self._if_unchanged, items)

    def call(self, function: str, *arguments: Any, subject: str | None = None) -> Any:
        """Like `stream`, for a function that yields one item."""
        with closing(self.stream(function, *arguments, subject=subject)) as items:
            return next(items)

    def _if_unchanged(self, item: Any) -> Any:
        self._check_unchanged()
        return item

    def _check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise MediaError(f"{self._name} changed while it was being read. Try again.")

    def _current_stamp(self) -> tuple[int, ...]:
        if isinstance(self._source, bytes):
            return ()
        with open_file(self._source) as file:
            return stamp_of(file)


def image_of(pixels: Pixels) -> Image.Image:
    """Convert a worker's pixels to upright 8-bit sRGB on a white background."""
    image = Image.frombytes(pixels.mode, pixels.size, pixels.data, "raw", pixels.mode, pixels.stride)
    image = frame_in_srgb(image, *pixels.colour_codes)
    if pixels.mode == "RGBA":
        image = upright_rgb(image)
    if pixels.stretched_size and pixels.stretched_size != pixels.size:
        image = image.resize(pixels.stretched_size)
    rotation = TO_UPRIGHT.get(pixels.orientation)
    return image if rotation is None else image.transpose(rotation)
