"""A video becomes clips of four square frames. A picture becomes a view of it all, then a grid of tiles."""

import math
from collections.abc import Callable, Hashable, Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import PositiveInt

from foveal.media.outline import Kind, Outline, Size
from foveal.media.pictures import Picture
from foveal.media.resizing import resized
from foveal.media.videos import Video, spread
from foveal.prompt.inputs import Colours, Feed, Framing, Inputs, Layout

CLIP = 4  # frames
TOKENS_A_SIDE = 8  # token merging leaves a square of this side for each clip or view
# The model has no token for a visual row. Any control token can hold its place, as its embedding is replaced.
PLACEHOLDER = "<|endoftext|>"

_TOKENS = TOKENS_A_SIDE**2
_FEWEST_FRAMES, _MOST_FRAMES, _FRAME_STEP = 64, 512, 8
_ONE_VIEW = (1, 1, 1)


class ClipInputs(Inputs):
    """A video's grid is (clips, 1, 1). A tiled picture's counts the tokens of its tiles."""

    penalises_prompt = False  # the authors' loop generates from embeddings, so it has no ids of the prompt

    grids: tuple[tuple[PositiveInt, PositiveInt], ...]  # columns and rows; with none, a picture is one view
    stitched: bool  # the tiles' tokens go row by row across the picture, and not tile by tile
    side: PositiveInt = 224  # of a frame or a tile, in pixels
    patch: PositiveInt = 14
    colours: Colours = Colours(
        resample=Image.Resampling.BICUBIC,
        rescale=1 / 255,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    )

    def placeholder(self, kind: Kind) -> str:
        return PLACEHOLDER

    def lay_out_picture(self, picture: Picture, framing: Framing) -> Layout:
        side = self.side
        framing.check_room(side**2, "one tile")
        most = (framing.max_pixels or math.inf) if framing.detail != "low" else 0
        if framing.detail == "auto" and max(picture.size) <= side:  # the first view holds all of it
            most = 0
        grids = [grid for grid in self.grids if math.prod(grid) * side**2 <= most]
        columns, rows = max(grids, key=lambda grid: _fit(picture.size, grid, side), default=(0, 0))
        picture = framing.reduced(picture, (max(columns, 1) * side, max(rows, 1) * side))

        def views() -> Iterator[Image.Image]:
            yield (image := picture.decode())
            if grids:
                canvas = resized(image, (columns * side, rows * side), self.colours.resample)
                for top, left in np.ndindex(rows, columns):
                    yield canvas.crop((left * side, top * side, (left + 1) * side, (top + 1) * side))

        outline = Outline((1, rows * TOKENS_A_SIDE, columns * TOKENS_A_SIDE) if grids else _ONE_VIEW)
        order = _across_tiles(rows, columns) if self.stitched else None
        return self._layout(outline, (picture.digest, outline), 1 + rows * columns, 1, views, order)

    def lay_out_video(self, video: Video, framing: Framing) -> Layout:
        framing.check_room(self.side**2, "one frame")
        rate, most = video.rate or framing.fps or 1, framing.max_frames or _MOST_FRAMES
        most -= most % CLIP if most > CLIP else 0
        if video.rate is None:
            indices, count = spread(video.count, most), 0
        else:
            count = min(_frame_count(video.count, rate, framing.fps), most)
            edges = np.linspace(0, video.count, min(count, video.count) + 1).astype(int)
            indices = ((edges[:-1] + edges[1:] - 1) // 2).tolist()
        clips = math.ceil(max(count, len(indices)) / CLIP)
        indices += indices[-1:] * (clips * CLIP - len(indices))
        outline = Outline((clips, 1, 1), tuple(index / rate for index in indices), video.count / rate)
        return self._layout(outline, (video.digest, *indices), clips, CLIP, lambda: video.decode(indices))

    def tokens(self, outline: Outline) -> int | None:
        clips, rows, columns = outline.grid
        if outline.times:
            return clips * _TOKENS if (clips * CLIP, rows, columns) == (len(outline.times), 1, 1) else None
        if outline.grid == _ONE_VIEW:
            return _TOKENS
        return None if rows % TOKENS_A_SIDE or columns % TOKENS_A_SIDE else _TOKENS + rows * columns

    def fill(self, slot: str, outline: Outline) -> str:
        visual = slot * (self.tokens(outline) or 0) + "\n"
        if outline.kind == "image":
            return visual
        return (
            f"{visual}The video lasts for {outline.duration:.2f} seconds, "
            f"and {len(outline.times)} frames are uniformly sampled from it. "
        )

    def _layout(
        self,
        outline: Outline,
        key: Hashable,
        passes: int,
        frames: int,
        decode: Callable[[], Iterator[Image.Image]],
        order: NDArray[np.int64] | None = None,
    ) -> Layout:
        def feeds() -> Iterator[Feed]:
            colours, size = self.colours, (self.side, self.side)
            squares = (colours.normalise(each.resize(size, colours.resample)) for each in decode())
            while group := list(islice(squares, frames)):
                yield {"pixel_values": np.stack(group)}

        patches = frames * (self.side // self.patch) ** 2
        return Layout(
            outline=outline,
            tokens=passes * _TOKENS,
            key=key,
            passes=passes,
            patches=patches,
            feeds=feeds,
            order=order,
        )


def _fit(size: Size, grid: Size, side: int) -> tuple[int, int]:
    """The best grid keeps the most of a picture's pixels, and then has the least room to spare."""
    (width, height), (across, down) = size, (grid[0] * side, grid[1] * side)
    scale = min(across / width, down / height)
    kept = min(int(width * scale) * int(height * scale), width * height)
    return kept, kept - across * down


def _across_tiles(rows: int, columns: int) -> NDArray[np.int64]:
    tiles = np.arange(rows * columns * _TOKENS).reshape(rows, columns, TOKENS_A_SIDE, TOKENS_A_SIDE)
    return np.concatenate([np.arange(_TOKENS), _TOKENS + tiles.transpose(0, 2, 1, 3).ravel()])


def _frame_count(count: int, rate: float, fps: float | None) -> int:
    """The authors sample one frame a second and at least 64. A requested rate has no such minimum."""
    if fps is not None:
        return min(max(int(count / rate * fps) // CLIP, 1) * CLIP, count)
    fewest = min(_FEWEST_FRAMES, count - count % _FRAME_STEP)
    return max(fewest, _FRAME_STEP * max(int(count / rate // _FRAME_STEP), 1))
