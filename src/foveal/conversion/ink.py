"""Where a page's image has ink: whether it is blank or on its side, and how to cut it for another attempt."""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from foveal.conversion.elements import Region

_LONG_SIDE = 1400  # in pixels. A larger image is reduced to between this and half of it.
_PAPER_RADIUS = 12  # the paper's shade at a pixel is the mean within this distance
_FAINT, _STRONG = 12, 40  # how many grey levels ink differs from the paper
_LETTER_RADIUS, _LETTER_PIXELS = 6, 10  # the smallest letter has this much ink in a square of this radius
_LEAST_STRONG_SHARE = 1e-4  # of the page, which is about one short word
_MARGIN, _PADDING = 0.02, 0.08  # of the page
_WORTH_CROPPING = 0.85  # a crop that keeps more of the page's area shows the model too little that is new
_MIDDLE = (0.35, 0.65)
_SQUARE = 96  # pixels, which hold a few lines of text
_VERTICAL = 0.6  # upright text varies at least 1.5 times as much down a square as across it
_BOX_SLACK = 0.005  # of the page


class Ink:
    def __init__(self, page: Image.Image) -> None:
        grey = page.convert("L").reduce(math.ceil(max(page.size) / _LONG_SIDE))
        paper = grey.filter(ImageFilter.BoxBlur(_PAPER_RADIUS))
        # The light blur evens out a scanner's noise.
        self._contrast = ImageChops.difference(grey.filter(ImageFilter.BoxBlur(0.5)), paper)
        self._strong = np.asarray(self._contrast) > _STRONG

    @cached_property
    def is_absent(self) -> bool:
        """The page has no mark as large as a small letter, however faint."""
        marks = self._contrast.point(lambda level: 255 * (level > _FAINT))
        densest = int(np.asarray(marks.filter(ImageFilter.BoxBlur(_LETTER_RADIUS))).max())
        return densest / 255 * (2 * _LETTER_RADIUS + 1) ** 2 < _LETTER_PIXELS

    @property
    def is_faint(self) -> bool:
        """The page has little but specks, stains, or print that shows through from its other side."""
        return bool(self._strong.mean() < _LEAST_STRONG_SHARE)

    @property
    def has_vertical_lines(self) -> bool:
        """Whether the lines of text seem to run down the page, as on a page that was scanned on its side."""
        rows, columns = (side // _SQUARE for side in self._strong.shape)
        squares = self._strong[: rows * _SQUARE, : columns * _SQUARE].reshape(rows, _SQUARE, columns, _SQUARE)
        down, across = squares.mean(axis=3).var(axis=1).sum(), squares.mean(axis=1).var(axis=2).sum()
        return bool(down < _VERTICAL * across) and not self.is_faint

    def share_outside(self, boxes: Iterable[Region]) -> float:
        left_over, (height, width) = self._strong.copy(), self._strong.shape
        for box in boxes:
            slack = _BOX_SLACK * max(width, height)
            left, top, right, bottom = box.scaled((width, height))
            left, top = (max(0, int(each - slack)) for each in (left, top))
            left_over[top : int(bottom + slack), left : int(right + slack)] = False
        return float(left_over.sum() / max(1, self._strong.sum()))

    def reframed(self) -> Region:
        """The page without its margins, or else with wider ones."""
        height, width = self._strong.shape
        columns, rows = (np.flatnonzero(self._strong.any(axis)) for axis in (0, 1))
        if len(rows):
            left, right = (columns[[0, -1]] / width + [-_MARGIN, _MARGIN]).tolist()
            top, bottom = (rows[[0, -1]] / height + [-_MARGIN, _MARGIN]).tolist()
            if (right - left) * (bottom - top) < _WORTH_CROPPING:
                return Region(left, top, right, bottom)
        return Region(-_PADDING, -_PADDING, 1 + _PADDING, 1 + _PADDING)

    def halves(self) -> list[Region]:
        """The top and the bottom, cut where there is least ink."""
        height = len(self._strong)
        rows = np.arange(int(height * _MIDDLE[0]), int(height * _MIDDLE[1]) + 1)
        ink = np.convolve(self._strong.sum(axis=1), np.ones(3))[1:-1][rows]
        emptiest = rows[ink == ink.min()]
        cut = (float(emptiest[np.abs(emptiest - height / 2).argmin()]) + 0.5) / height
        return [Region(bottom=cut), Region(top=cut)]


def cropped(page: Image.Image, region: Region) -> Image.Image:
    """A part of the page, at least one pixel large. What lies outside the page is white."""
    left, top, right, bottom = map(round, region.scaled(page.size))
    part = Image.new("RGB", (max(right - left, 1), max(bottom - top, 1)), "white")
    part.paste(page, (-left, -top))
    return part
