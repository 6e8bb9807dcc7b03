"""Detects video frames in which nothing has moved. Codec noise keeps such frames from being identical."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from foveal.media.videos import Video

_CELL = 4  # a cell's side in pixels: noise averages out over it, but the stroke of a small digit does not
_NOISE = 8  # the largest change in a cell's mean, out of 255, that counts as noise


def steadied(video: Video) -> Video:
    """Replace each still frame with the frame that it repeats.

    A frame is compared with the last one that was kept, not with its neighbour, so slow changes are noticed.
    """

    def decode(indices: Sequence[int]) -> Iterator[Image.Image]:
        shown, shown_cells = None, np.empty(0, np.int16)
        for frame in video.decode(indices):
            cells = np.asarray(frame.reduce(_CELL), np.int16)
            if (
                shown is None
                or cells.shape != shown_cells.shape
                or np.abs(cells - shown_cells).max() > _NOISE
            ):
                shown, shown_cells = frame, cells
            yield shown

    return replace(video, digest=b"steadied" + video.digest, decode=decode)
