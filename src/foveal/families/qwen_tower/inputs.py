"""A picture or a group of frames becomes rows of patches, near its own resolution."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import PositiveFloat, PositiveInt

from foveal.errors import MediaError
from foveal.media.outline import Kind, Outline, Size
from foveal.media.pictures import Picture
from foveal.media.resizing import resized
from foveal.media.videos import Video, sample
from foveal.prompt.inputs import THOUSANDTHS, Colours, Feed, Framing, Inputs, Layout, Positions, Span

_LOW_DETAIL_PIXELS = 512 * 512
_MAX_ASPECT = 200
# The caps of qwen-vl-utils, the authors' library, in visual tokens.
_MOST_FRAME_TOKENS, _LEAST_FRAME_TOKENS, _VIDEO_TOKENS = 768, 128, 0.9 * 128_000


def check_aspect(size: Size) -> None:
    if max(size) / min(size) > _MAX_ASPECT:
        raise MediaError(
            f"An image or a frame of {size[0]}x{size[1]} is too thin: this model takes aspect ratios of up "
            f"to {_MAX_ASPECT} to 1. Crop it or pad it."
        )


class Sizing(Colours):
    min_pixels: PositiveInt
    max_pixels: PositiveInt


class VideoSizing(Sizing):
    fps: PositiveFloat
    min_frames: PositiveInt
    max_frames: PositiveInt
    token_cap: PositiveInt | None  # if the checkpoint asks for frames to shrink as their number grows
    limit_is_stated: bool | None = (
        None  # by the checkpoint, for videos; None in a folder of edition 6 or less
    )


class PatchInputs(Inputs):
    """The grid is in patches, as transformers' grid_thw is."""

    takes_min_pixels = True
    placeholders: ClassVar[dict[Kind, str]] = {"image": "<|image_pad|>", "video": "<|video_pad|>"}

    patch: PositiveInt  # the side of a patch, in pixels
    merge: PositiveInt  # the side of a visual token, in patches
    frames: PositiveInt  # the number of frames in one patch
    window: PositiveInt | None  # the side of an attention window, in visual tokens
    image: Sizing
    video: VideoSizing

    @property
    def unit(self) -> int:
        """The side of a visual token, in pixels."""
        return self.patch * self.merge

    def placeholder(self, kind: Kind) -> str:
        return self.placeholders[kind]

    def lay_out_picture(self, picture: Picture, framing: Framing) -> Layout:
        size = self.picture_size(picture.size, framing)
        picture = framing.reduced(picture, size)
        outline = Outline((1, size[1] // self.patch, size[0] // self.patch))
        return self._layout(outline, (picture.digest, size), self.image, lambda: iter([picture.decode()]))

    def lay_out_video(self, video: Video, framing: Framing) -> Layout:
        own = self.video
        chosen = sample(
            video, self.choose_frames, framing.fps or own.fps, framing.max_frames or own.max_frames
        )
        width, height = self.frame_size(video.size, len(chosen.indices), framing)
        grid = (math.ceil(len(chosen.indices) / self.frames), height // self.patch, width // self.patch)
        outline = Outline(grid, chosen.times, chosen.duration)
        key = (video.digest, chosen.indices, outline)
        return self._layout(outline, key, own, lambda: video.decode(chosen.indices))

    def tokens(self, outline: Outline) -> int | None:
        groups, rows, columns = outline.grid
        if (
            rows % self.merge
            or columns % self.merge
            or groups != math.ceil(len(outline.times) / self.frames or 1)
        ):
            return None
        return self._tokens(outline)

    def fill(self, slot: str, outline: Outline) -> str:
        return slot * self._tokens(outline)

    def token_map(self, outline: Outline) -> NDArray[np.int64]:
        return np.arange(self._tokens(outline)).reshape(outline.grid[1] // self.merge, -1)

    def choose_frames(self, count: int, rate: float, fps: float, most: int) -> Sequence[int]:
        """Choose whole groups of frames, evenly spaced from the first frame."""
        wanted = int(min(max(count / rate * fps, self.video.min_frames), most, count))
        wanted = wanted - wanted % self.frames or wanted
        steps = (np.arange(wanted) * (count / wanted)).astype(np.float32)  # as the reference rounds them
        return [int(step) for step in steps]

    def picture_size(self, size: Size, framing: Framing) -> Size:
        return self.fit(size, framing, self.image.min_pixels, self.ceiling(framing, self.image.max_pixels))

    def frame_size(self, size: Size, count: int, framing: Framing) -> Size:
        least, most = self.video.min_pixels, self.video.max_pixels
        if self.video.token_cap:
            share = int(self.video.token_cap * self.unit**2 * 0.9) * self.frames // count
            most = max(min(most, share), int(least * 1.05))
        return self.fit(size, framing, least, self.ceiling(framing, most))

    def fit(self, size: Size, framing: Framing, least: int, most: float, count: int = 1) -> Size:
        """The nearest size in whole visual tokens at which `count` frames have an area within the limits."""
        check_aspect(size)
        (width, height), unit = size, self.unit
        least = framing.min_pixels * count if framing.min_pixels else least
        across, down = round(width / unit), round(height / unit)
        area = count * across * down * unit**2
        if area > most or (area < least and most < least):
            shrink = math.sqrt(count * height * width / most)
            across, down = (max(1, math.floor(side / shrink / unit)) for side in size)
        elif area < least:
            keeps_size = framing.detail == "auto" and not framing.min_pixels
            grow = 1 if keeps_size else math.sqrt(least / (count * height * width))
            across, down = (math.ceil(side * grow / unit) for side in size)
        return across * unit, down * unit

    def ceiling(self, framing: Framing, own: float, count: int = 1) -> float:
        """The most pixels in `count` frames. The request's limit overrides the checkpoint's."""
        framing.check_room(self.unit**2, "one visual token")
        most = framing.max_pixels * count if framing.max_pixels else own
        return min(most, _LOW_DETAIL_PIXELS * count) if framing.detail == "low" else most

    def _tokens(self, outline: Outline) -> int:
        return math.prod(outline.grid) // self.merge**2

    def _layout(
        self,
        outline: Outline,
        key: tuple[object, ...],
        colours: Colours,
        decode: Callable[[], Iterator[Image.Image]],
    ) -> Layout:
        groups, rows, columns = outline.grid
        size = (columns * self.patch, rows * self.patch)

        def feeds() -> Iterator[Feed]:
            # Attention never crosses groups, so each group is one pass and only its frames are in memory.
            places = self._places(rows // self.merge, columns // self.merge)
            frames = (colours.normalise(resized(frame, size, colours.resample)) for frame in decode())
            while group := list(islice(frames, self.frames)):
                yield {"pixel_values": self._patches(group), **places}

        return Layout(
            outline=outline,
            tokens=self._tokens(outline),
            key=key,
            passes=groups,
            patches=rows * columns,
            feeds=feeds,
        )

    def _patches(self, group: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        """[patches, channels * frames * pixels], token by token. A short group repeats its last frame."""
        patch, merge, (_, height, width) = self.patch, self.merge, group[0].shape
        down, across = height // self.unit, width // self.unit
        patches = np.empty((down, across, merge, merge, 3, self.frames, patch, patch), np.float32)
        for index in range(self.frames):
            frame = group[min(index, len(group) - 1)].reshape(3, down, merge, patch, across, merge, patch)
            patches[..., index, :, :] = frame.transpose(1, 4, 2, 5, 0, 3, 6)
        return patches.reshape(down * across * merge**2, -1)

    def _places(self, down: int, across: int) -> Feed:
        """Each patch's row and column, and its window."""
        token_row, token_column, row, column = np.indices((down, across, self.merge, self.merge)).reshape(
            4, -1
        )
        positions = np.stack([token_row * self.merge + row, token_column * self.merge + column])
        feed = {"patch_positions": positions[:, None].astype(np.int64)}
        if self.window is None:
            return feed
        window = token_row // self.window * math.ceil(across / self.window) + token_column // self.window
        lengths, capacity = np.bincount(window), (self.window * self.merge) ** 2
        order, used = np.argsort(window, kind="stable"), np.arange(capacity) < lengths[:, None]
        rows, places = np.zeros(used.shape, np.int64), np.empty(len(order), np.int64)
        rows[used], places[order] = order, np.flatnonzero(used)
        return feed | {
            "window_rows": rows,
            "window_lengths": lengths.astype(np.int32),
            "window_places": places[None],
        }


class ThreeAxisInputs(PatchInputs):
    """M-RoPE: a visual token's position is its time, row and column. Text counts on all three."""

    def positions(self, length: int, spans: Sequence[Span]) -> Positions:
        positions = np.empty((3, length), np.int64)
        done = following = 0  # tokens placed, and the next free position
        for span in spans:
            _, rows, columns = (outline := span.layout.outline).grid
            blocks = self.time_blocks(outline)
            for times, start in zip(blocks, span.rows[:: len(span.rows) // len(blocks)], strict=True):
                positions[:, done:start] = following + np.arange(start - done)
                axes = np.meshgrid(
                    times, range(rows // self.merge), range(columns // self.merge), indexing="ij"
                )
                block = np.reshape(axes, (3, -1)) + following + start - done
                done, following = start + block.shape[1], block.max() + 1
                positions[:, start:done] = block
        positions[:, done:] = following + np.arange(length - done)
        return positions

    def box_space(self, outline: Outline) -> Size | None:
        return THOUSANDTHS

    def time_blocks(self, outline: Outline) -> Sequence[Sequence[int]]:
        """For each unbroken run of a medium's tokens, the time of each group of frames in it."""
        return [range(outline.grid[0])]


class CappedInputs(ThreeAxisInputs):
    """Qwen2-VL and Qwen2.5-VL publish no limit for videos, because their authors' library applies its own."""

    def frame_size(self, size: Size, count: int, framing: Framing) -> Size:
        if self._has_video_limit():
            return super().frame_size(size, count, framing)
        least, token = self.video.min_pixels, self.unit**2
        share = _VIDEO_TOKENS * token / count * self.frames
        floor = int(max(least, _LEAST_FRAME_TOKENS * token) * 1.05)
        cap = max(min(_MOST_FRAME_TOKENS * token, share), floor)
        return self.fit(size, framing, least, self.ceiling(framing, min(cap, self.video.max_pixels)))

    def _has_video_limit(self) -> bool:
        video, image = self.video, self.image
        if video.token_cap:
            return True
        if video.limit_is_stated is not None:
            return video.limit_is_stated
        # An older folder does not say. Without settings of their own, its videos got the limits of pictures.
        return (video.min_pixels, video.max_pixels) != (image.min_pixels, image.max_pixels)
