"""A picture becomes a grid of square tiles, then one more tile that shows all of it."""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image
from pydantic import PositiveInt

from foveal.errors import RequestError
from foveal.media.pictures import Picture
from foveal.options import Detail
from foveal.prompt.inputs import Feed, Inputs, Layout

Size = tuple[int, int]  # width, height

_EDGE_LIMIT = 4096  # the reference never enlarges past this
_BORDER = "<fake_token_around_image>"


class TiledInputs(Inputs):
    tile: PositiveInt
    tile_tokens: PositiveInt
    longest_edge: PositiveInt | None  # None keeps the picture's size
    split: bool
    resample: Image.Resampling
    rescale: float
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    @property
    def placeholder(self) -> str:
        return "<image>"

    def lay_out(self, picture: Picture, detail: Detail, max_pixels: int | None) -> Layout:
        scaled = picture.size if self.longest_edge is None else _scale(picture.size, self.longest_edge)
        grid = self._grid(scaled) if self.split and detail == "full" else (1, 1)
        while max_pixels is not None and math.prod(grid) * self.tile**2 > max_pixels:
            if grid == (1, 1):
                raise RequestError(
                    f"max_pixels is {max_pixels:,}, but one tile has {self.tile**2:,}. Give at least that."
                )
            scaled = _scale(picture.size, (max(grid) - 1) * self.tile)
            grid = self._grid(scaled)
        passes = 1 if grid == (1, 1) else math.prod(grid) + 1
        return Layout(
            text=self._text(grid),
            tokens=passes * self.tile_tokens,
            passes=passes,
            feeds=lambda: map(self._feed, self._tiles(picture, scaled, grid)),
            key=(picture.digest, scaled, grid),
        )

    def _grid(self, size: Size) -> Size:
        """Columns and rows. The long side grows to whole tiles; the short one follows, then does too."""
        width, height = size
        ratio = width / height
        tiles = math.ceil(max(size) / self.tile)
        short = int(tiles * self.tile / ratio) if width >= height else int(tiles * self.tile * ratio)
        across = max(1, math.ceil(short / self.tile))
        return (tiles, across) if width >= height else (across, tiles)

    def _text(self, grid: Size) -> str:
        slots = self.placeholder * self.tile_tokens
        whole = f"{_BORDER}<global-img>{slots}{_BORDER}"
        if grid == (1, 1):
            return whole
        lines = (
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{slots}" for column in range(grid[0]))
            for row in range(grid[1])
        )
        return "\n".join(lines) + "\n\n" + whole

    def _tiles(self, picture: Picture, scaled: Size, grid: Size) -> Iterator[Image.Image]:
        side, (columns, rows) = self.tile, grid
        # Two resizes, where one would do, because the reference rounds to bytes after each.
        canvas = picture.decode().resize(scaled, self.resample)
        canvas = canvas.resize((columns * side, rows * side), self.resample)
        if grid != (1, 1):
            for top in range(0, rows * side, side):
                for left in range(0, columns * side, side):
                    yield canvas.crop((left, top, left + side, top + side))
        yield canvas.resize((side, side), self.resample)

    def _feed(self, tile: Image.Image) -> Feed:
        levels = (np.arange(256) * self.rescale).astype(np.float32)
        channels = [
            ((levels - np.float32(mean)) / np.float32(std)).take(np.asarray(band))
            for band, mean, std in zip(tile.split(), self.mean, self.std, strict=True)
        ]
        return {"pixel_values": np.stack(channels)[None]}


def _scale(size: Size, longest: int) -> Size:
    """The long side becomes `longest`. The short side follows it, and is rounded up to be even."""
    width, height = _fit(size, longest)
    if size[0] >= size[1]:
        height += height % 2
    else:
        width += width % 2
    scaled = max(width, 1), max(height, 1)
    if max(scaled) <= _EDGE_LIMIT:
        return scaled
    width, height = _fit(scaled, _EDGE_LIMIT)
    return max(width, 1), max(height, 1)


def _fit(size: Size, longest: int) -> Size:
    ratio = size[0] / size[1]
    return (longest, int(longest / ratio)) if size[0] >= size[1] else (int(longest * ratio), longest)
