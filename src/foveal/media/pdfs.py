"""A PDF's pages as pictures. A worker process renders each when its pixels are needed."""

import hashlib
import math
from collections.abc import Sequence
from functools import partial
from typing import BinaryIO

from PIL import Image

from foveal.errors import MediaError
from foveal.media.files import Source
from foveal.media.pictures import Picture
from foveal.media.text_layers import TextLayer
from foveal.media.worker_files import WorkerFile, image_of

DPI = 200
LONG_SIDES = (1024, 4096)  # in pixels; a smaller or larger page is rendered at another resolution
SIGNATURE = b"%PDF-"

_POINTS_AN_INCH = 72
_HEADER_BYTES = 1024  # readers allow this much before the signature


def is_pdf(file: BinaryIO) -> bool:
    file.seek(0)
    return SIGNATURE in file.read(_HEADER_BYTES)


class Pdf:
    previews = frozenset[int]()

    def __init__(self, source: Source, name: str, password: str | None = None) -> None:
        self.name, self._password, self._file = name, password, WorkerFile(source, name)
        self.count: int = self._file.call("pdf_reading.describe", password)

    @property
    def digest(self) -> str:
        return self._file.digest

    def pages(self, indices: Sequence[int]) -> list[Picture]:
        sizes = self._file.call("pdf_reading.page_sizes", self._password, indices)
        return list(map(self._page, indices, sizes))

    def page_size(self, index: int) -> tuple[float, float]:
        """In points."""
        ((width, height),) = self._file.call("pdf_reading.page_sizes", self._password, [index])
        return width, height

    def text_layer(self, index: int) -> TextLayer:
        subject = f"Page {index + 1} of {self.name}"
        return TextLayer.of(
            *self._file.call("pdf_reading.text_layer", self._password, index, subject=subject)
        )

    def _page(self, index: int, points: tuple[float, float]) -> Picture:
        if not 0 < min(points) <= max(points) < math.inf:
            raise MediaError(f"Page {index + 1} of {self.name} is cropped to nothing. Fix its crop box.")
        least, most = LONG_SIDES
        scale = min(max(DPI / _POINTS_AN_INCH, least / max(points)), most / max(points))
        return Picture(
            (math.ceil(points[0] * scale), math.ceil(points[1] * scale)),
            hashlib.sha256(f"page {index} of {self.digest}".encode()).digest(),
            partial(self._render, index, scale),
        )

    def _render(self, index: int, scale: float) -> Image.Image:
        subject = f"Page {index + 1} of {self.name}"
        return image_of(self._file.call("pdf_reading.render", self._password, index, scale, subject=subject))
