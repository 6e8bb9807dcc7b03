"""A picture becomes rows of patches at its own resolution, unless its longer side is too long."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from foveal.errors import RequestError
from foveal.media.outline import Kind, Outline, Size
from foveal.media.pictures import Picture
from foveal.media.resizing import resized
from foveal.media.videos import Video
from foveal.prompt.inputs import Colours, Feed, Framing, Inputs, Layout

_LOW_DETAIL_PIXELS = 512 * 512


class RowInputs(Inputs):
    """The grid is in patches. A last row or column that fills no visual token is only attended to."""

    takes_video = False

    patch: PositiveInt  # the side of a patch, in pixels
    merge: PositiveInt  # the side of a visual token, in patches
    step: PositiveInt  # each side of a picture is rounded up to a multiple of this many pixels
    longest_side: PositiveInt
    colours: Colours
    image_token: str
    row_ends: tuple[str, str] = ("", "")  # the text after each row of visual tokens, and after the last one

    def placeholder(self, kind: Kind) -> str:
        return self.image_token

    def part(self, kind: Kind) -> dict[str, Any]:
        """A video passes the template as a picture, so that `lay_out_video` can say why it is refused."""
        return {"type": "image"}

    def lay_out_picture(self, picture: Picture, framing: Framing) -> Layout:
        size = self.fit(picture.size, framing)
        picture = framing.reduced(picture, size)
        rows, columns = size[1] // self.patch, size[0] // self.patch

        def feeds() -> Iterator[Feed]:
            pixels = self.colours.normalise(resized(picture.decode(), size, self.colours.resample))
            patches = pixels.reshape(3, rows, self.patch, columns, self.patch).transpose(1, 3, 0, 2, 4)
            yield {
                "pixel_values": patches.reshape(rows * columns, -1),
                "patch_positions": np.indices((rows, columns), np.int64).reshape(2, 1, -1),
                "token_patches": self._token_patches(rows, columns),
            }

        return Layout(
            outline=Outline((1, rows, columns)),
            tokens=(rows // self.merge) * (columns // self.merge),
            key=(picture.digest, size),
            passes=1,
            patches=rows * columns,
            feeds=feeds,
        )

    def lay_out_video(self, video: Video, framing: Framing) -> Layout:
        raise RequestError(
            "This model takes images, and no video. Give some of the video's frames as images."
        )

    def tokens(self, outline: Outline) -> int | None:
        groups, rows, columns = outline.grid
        in_steps = all(side * self.patch % self.step == 0 for side in (rows, columns))
        if groups != 1 or outline.times or not in_steps:
            return None
        return (rows // self.merge) * (columns // self.merge) or None

    def fill(self, slot: str, outline: Outline) -> str:
        _, rows, columns = outline.grid
        row_break, end = self.row_ends
        return row_break.join([slot * (columns // self.merge)] * (rows // self.merge)) + end

    def fit(self, size: Size, framing: Framing) -> Size:
        """The size that the encoder sees. Each side holds at least one visual token."""
        unit = self.patch * self.merge
        framing.check_room(unit**2, "one visual token")
        shrink = max(max(size) / self.longest_side, 1)
        width, height = (
            max(math.ceil(math.floor(side / shrink) / self.step) * self.step, unit) for side in size
        )
        most = min(
            framing.max_pixels or math.inf, _LOW_DETAIL_PIXELS if framing.detail == "low" else math.inf
        )
        if width * height <= most:
            return width, height
        scale, most_tokens = math.sqrt(most / (width * height)), int(most) // unit**2
        across, down = (min(max(math.floor(side * scale / unit), 1), most_tokens) for side in (width, height))
        return across * unit, down * unit

    def _token_patches(self, rows: int, columns: int) -> NDArray[np.int32]:
        """[tokens, merge²]: the patches that each visual token is made of."""
        merge = self.merge
        down, across = rows // merge, columns // merge
        patches = np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)
        blocks = patches[: down * merge, : across * merge].reshape(down, merge, across, merge)
        return blocks.swapaxes(1, 2).reshape(down * across, -1)
