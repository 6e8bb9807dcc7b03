"""A picture becomes a grid of square tiles, then one more that shows all of it. A frame is one tile."""

import math
from collections.abc import Callable, Hashable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, PositiveFloat, PositiveInt

from foveal.media.outline import Kind, Outline, Size
from foveal.media.pictures import Picture
from foveal.media.resizing import resized
from foveal.media.videos import Video, sample
from foveal.prompt.inputs import Colours, Framing, Inputs, Layout

_EDGE_LIMIT = 4096  # the reference never enlarges past this
_BORDER = "<fake_token_around_image>"
_PLACEHOLDER = "<image>"


class FrameSettings(BaseModel):
    """The defaults are SmolVLM2's. They serve models that were published with no video processor."""

    fps: PositiveFloat = 1
    max_frames: PositiveInt = 64
    longest_edge: PositiveInt | None = None  # for this and the next, None uses the picture's value
    colours: Colours | None = None


class TiledInputs(Inputs, Colours):
    tile: PositiveInt
    tile_tokens: PositiveInt
    tile_patches: int = 0
    longest_edge: PositiveInt | None  # None keeps the picture's size
    split: bool
    video: FrameSettings = FrameSettings()

    def placeholder(self, kind: Kind) -> str:
        return _PLACEHOLDER

    def part(self, kind: Kind) -> dict[str, Any]:
        # The published templates drop a video, which the reference spaces as it does text.
        return {"type": "image"} if kind == "image" else {"type": "text", "text": _PLACEHOLDER}

    def lay_out_picture(self, picture: Picture, framing: Framing) -> Layout:
        framing.check_room(self.tile**2, "one tile")
        most = framing.max_pixels
        scaled = picture.size if self.longest_edge is None else _scale(picture.size, self.longest_edge)
        grid = self._grid(scaled)
        if framing.detail == "auto" and max(scaled) > max(picture.size):  # the fewest tiles that hold it
            scaled = width, height = picture.size
            grid = math.ceil(width / self.tile), math.ceil(height / self.tile)
        if not self.split or framing.detail == "low":
            grid = (1, 1)
        while most is not None and math.prod(grid) * self.tile**2 > most:
            scaled = _scale(picture.size, (max(grid) - 1) * self.tile)
            grid = self._grid(scaled)
        view = min(scaled[0], grid[0] * self.tile), min(scaled[1], grid[1] * self.tile)
        picture = framing.reduced(picture, view)
        return self._layout(
            Outline((1, grid[1], grid[0])),
            (picture.digest, scaled, grid),
            lambda: map(self.normalise, self._tiles(picture, scaled, grid)),
        )

    def lay_out_video(self, video: Video, framing: Framing) -> Layout:
        framing.check_room(self.tile**2, "one tile")
        own, colours = self.video, self.video.colours or self
        chosen = sample(video, _frames, framing.fps or own.fps, framing.max_frames or own.max_frames)
        longest = own.longest_edge or self.longest_edge or max(video.size)
        scaled, square = _scale(video.size, min(longest, _EDGE_LIMIT)), (self.tile, self.tile)
        outline = Outline((len(chosen.indices), 1, 1), chosen.times, chosen.duration)

        def tiles() -> Iterator[NDArray[np.float32]]:
            for frame in video.decode(chosen.indices):
                yield colours.normalise(
                    frame.resize(scaled, colours.resample).resize(square, colours.resample)
                )

        return self._layout(outline, (video.digest, chosen.indices), tiles)

    def tokens(self, outline: Outline) -> int | None:
        if outline.times and outline.grid != (len(outline.times), 1, 1):
            return None
        return _tile_count(outline) * self.tile_tokens

    def fill(self, slot: str, outline: Outline) -> str:
        visual = _PLACEHOLDER * self.tile_tokens
        whole = f"{_BORDER}<global-img>{visual}{_BORDER}"
        if outline.times:
            return _video_text(outline, whole)
        _, rows, columns = outline.grid
        lines = (
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{visual}" for column in range(columns))
            for row in range(rows)
        )
        return whole if rows == columns == 1 else "\n".join(lines) + "\n\n" + whole

    def token_map(self, outline: Outline) -> NDArray[np.int64]:
        (_, rows, columns), side = outline.grid, math.isqrt(self.tile_tokens)
        tokens = np.arange(rows * columns * self.tile_tokens).reshape(rows, columns, side, side)
        return tokens.swapaxes(1, 2).reshape(rows * side, columns * side)

    def _layout(
        self, outline: Outline, key: Hashable, tiles: Callable[[], Iterator[NDArray[np.float32]]]
    ) -> Layout:
        return Layout(
            outline=outline,
            tokens=_tile_count(outline) * self.tile_tokens,
            key=key,
            passes=_tile_count(outline),
            patches=self.tile_patches,
            feeds=lambda: ({"pixel_values": tile[None]} for tile in tiles()),
        )

    def _grid(self, size: Size) -> Size:
        """Columns and rows. The long side is rounded up to whole tiles, and then the scaled short side."""
        width, height = size
        ratio = width / height
        tiles = math.ceil(max(size) / self.tile)
        short = int(tiles * self.tile / ratio) if width >= height else int(tiles * self.tile * ratio)
        across = max(1, math.ceil(short / self.tile))
        return (tiles, across) if width >= height else (across, tiles)

    def _tiles(self, picture: Picture, scaled: Size, grid: Size) -> Iterator[Image.Image]:
        side, (columns, rows) = self.tile, grid
        # Two resizes, where one would do, because the reference rounds to bytes after each.
        canvas = resized(picture.decode(), scaled, self.resample)
        canvas = resized(canvas, (columns * side, rows * side), self.resample)
        if grid != (1, 1):
            for top in range(0, rows * side, side):
                for left in range(0, columns * side, side):
                    yield canvas.crop((left, top, left + side, top + side))
        yield resized(canvas, (side, side), self.resample)


def _tile_count(outline: Outline) -> int:
    frames, rows, columns = outline.grid
    return frames if rows == columns == 1 else rows * columns + 1


def _frames(count: int, rate: float, fps: float, most: int) -> list[int]:
    """Choose evenly spaced frames. The first and last second of a long video are skipped."""
    duration = count / rate
    first, last = 0, count - 1
    if duration - 2 > most * fps and int(rate) < min(int(count - rate), last):
        first, last = int(rate), min(int(count - rate), last)
    wanted = max(1, min(round(fps * duration), most, count))
    return sorted(set(np.linspace(first, last, wanted, dtype=int).tolist()))


def _video_text(outline: Outline, frame: str) -> str:
    """The wording that SmolVLM2 was trained on."""
    from num2words import num2words  # imported late, as it loads every language

    count, duration = num2words(len(outline.times)), timedelta(seconds=int(outline.duration))
    frames = "".join(
        f"\nFrame from {int(time // 60):02}:{int(time % 60):02}:{frame}" for time in outline.times
    )
    opening = f"You are provided the following series of {count} frames from a {duration} [H:MM:SS] video."
    return f"{opening}\n{frames}\n\n"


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
