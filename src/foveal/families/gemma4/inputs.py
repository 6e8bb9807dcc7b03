"""A picture or a frame is scaled, up or down, until it fills one of a few budgets of visual tokens."""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Literal, get_args

import numpy as np
from PIL import Image
from pydantic import PositiveFloat, PositiveInt

from foveal.errors import MediaError
from foveal.media.outline import Kind, Outline, Size
from foveal.media.pictures import Picture
from foveal.media.resizing import resized
from foveal.media.videos import Video, sample
from foveal.prompt.inputs import Colours, Feed, Framing, Inputs, Layout

Budget = Literal[70, 140, 280, 560, 1120]  # those that the model was trained with

_BUDGETS: tuple[int, ...] = get_args(Budget)
_START, _END = "<|image>", "<image|>"
_FPS_IN_MEMORY = 1.0  # for frames that come with no rate


class Sizing(Colours):
    budget: Budget


class BudgetInputs(Inputs):
    """The grid counts frames, and then rows and columns of visual tokens."""

    patch: PositiveInt  # the side of a patch, in pixels
    pool: PositiveInt  # the side of a visual token, in patches
    most_across: PositiveInt  # the patches along one side for which there are position embeddings
    image: Sizing
    video: Sizing
    max_frames: PositiveInt
    fps: PositiveFloat | None  # None spreads `max_frames` over a video of any length

    @property
    def unit(self) -> int:
        """The side of a visual token, in pixels."""
        return self.patch * self.pool

    def placeholder(self, kind: Kind) -> str:
        return f"<|{kind}|>"

    def lay_out_picture(self, picture: Picture, framing: Framing) -> Layout:
        columns, rows = self._grid(picture.size, framing, self.image.budget)
        picture = framing.reduced(picture, (columns * self.unit, rows * self.unit))
        outline = Outline((1, rows, columns))
        return self._layout(outline, picture.digest, self.image, lambda: iter([picture.decode()]))

    def lay_out_video(self, video: Video, framing: Framing) -> Layout:
        fps = framing.fps or self.fps

        def evenly(count: int, rate: float, _: float, most: int) -> list[int]:
            wanted = min(most, count, max(1, int(count / rate * fps)) if fps else count)
            return [index * count // wanted for index in range(wanted)]

        chosen = sample(video, evenly, fps or _FPS_IN_MEMORY, framing.max_frames or self.max_frames)
        columns, rows = self._grid(video.size, framing, self.video.budget)
        outline = Outline((len(chosen.indices), rows, columns), chosen.times, chosen.duration)
        content = (video.digest, chosen.indices)
        return self._layout(outline, content, self.video, lambda: video.decode(chosen.indices))

    def tokens(self, outline: Outline) -> int | None:
        frames, rows, columns = outline.grid
        fits = frames == (len(outline.times) or 1) and rows * columns <= _BUDGETS[-1]
        return frames * rows * columns if fits else None

    def fill(self, slot: str, outline: Outline) -> str:
        visual = _START + slot * math.prod(outline.grid[1:]) + _END
        stamped = (f"{int(time // 60):02}:{int(time % 60):02} {visual}" for time in outline.times)
        return " ".join(stamped) if outline.times else visual

    def _grid(self, size: Size, framing: Framing, own_budget: int) -> Size:
        """Columns and rows of visual tokens. A request's `max_pixels` replaces the checkpoint's budget."""
        framing.check_room(
            _BUDGETS[0] * self.unit**2, f"the smallest budget, of {_BUDGETS[0]} visual tokens,"
        )
        most = framing.max_pixels // self.unit**2 if framing.max_pixels else own_budget
        grids = [self._filled(size, budget) for budget in _BUDGETS if budget <= most]
        grid = grids[0] if framing.detail == "low" else grids[-1]
        if framing.detail == "auto":  # the smallest that does not shrink the picture
            holding = (
                each for each in grids if each[0] * self.unit >= size[0] and each[1] * self.unit >= size[1]
            )
            grid = next(holding, grid)
        if max(grid) * self.pool > self.most_across:
            raise MediaError(
                f"An image or a frame of {size[0]}x{size[1]} would be {max(grid) * self.pool:,} patches "
                f"long, but this model has positions for {self.most_across:,}. Crop it, or lower max_pixels."
            )
        return grid

    def _filled(self, size: Size, budget: int) -> Size:
        """The largest grid within a budget that has about the shape of `size`."""
        width, height = size
        scale = math.sqrt(budget * self.unit**2 / (width * height))
        columns, rows = (math.floor(scale * side / self.unit) for side in size)
        if not rows:
            return min(width // height, budget), 1
        return (columns, rows) if columns else (1, min(height // width, budget))

    def _layout(
        self,
        outline: Outline,
        content: Hashable,
        colours: Colours,
        decode: Callable[[], Iterator[Image.Image]],
    ) -> Layout:
        frames, rows, columns = outline.grid
        patch, pool, down, across = self.patch, self.pool, rows * self.pool, columns * self.pool

        def feeds() -> Iterator[Feed]:
            places: Feed = {"patch_positions": np.indices((down, across), np.int64)[::-1].reshape(2, 1, -1)}
            if pool > 1:
                numbers = np.arange(down * across, dtype=np.int64).reshape(rows, pool, columns, pool)
                places["token_patches"] = numbers.swapaxes(1, 2).reshape(-1, pool**2)
            for frame in decode():
                pixels = colours.normalise(resized(frame, (across * patch, down * patch), colours.resample))
                patches = pixels.reshape(3, down, patch, across, patch).transpose(1, 3, 2, 4, 0)
                yield {"pixel_values": patches.reshape(down * across, -1), **places}

        return Layout(
            outline=outline,
            tokens=frames * rows * columns,
            key=(content, outline),
            passes=frames,
            # The whole budget, since memory is planned for a square, which can leave much of one unused.
            patches=min(each for each in _BUDGETS if each >= rows * columns) * pool**2,
            feeds=feeds,
        )
