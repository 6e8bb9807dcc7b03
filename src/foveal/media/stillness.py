"""Frames in which nothing has moved. A codec's noise keeps them from being equal to the byte."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from foveal.media.videos import Video

_CELL = 4  # pixels to a side: noise evens out over one, and the stroke of a small digit does not
_NOISE = 8  # of 255 levels, in a cell's mean


def steadied(video: Video) -> Video:
    """A still frame becomes the one that it repeats. Each is held against that one, so no drift is lost."""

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
