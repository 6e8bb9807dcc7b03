"""The shape and the pixels of a decoded frame. This runs in a worker process."""

import math
import struct
from pickle import PickleBuffer
from typing import Literal

import av
from av.video.stream import VideoStream

from foveal.media.workers.messages import Pixels

# The signs of a display matrix's a, b, c and d, to the EXIF orientation that means the same.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_PIXELS_OF_4K = 3840 * 2160
_SIDEWAYS = (5, 6, 7, 8)


def displayed_size(frame: av.VideoFrame, stream: VideoStream) -> tuple[int, int]:
    width, height = _size_in_square_pixels(frame, stream)
    return (height, width) if _orientation(frame) in _SIDEWAYS else (width, height)


def displayed(frame: av.VideoFrame, stream: VideoStream, first_size: tuple[int, int]) -> Pixels:
    """A frame's pixels. The main process, which has Pillow, converts their colours, stretches and rotates.

    Memory is planned by the first frame's size, so a later frame that is huge is shrunk.
    """
    has_alpha = any(each.is_alpha for each in frame.format.components)
    mode: Literal["RGB", "RGBA"] = "RGBA" if has_alpha else "RGB"
    size, shown = (frame.width, frame.height), _size_in_square_pixels(frame, stream)
    if (excess := math.prod(shown) / max(math.prod(first_size), _PIXELS_OF_4K)) > 1:
        size = shown = math.ceil(shown[0] / excess**0.5), math.ceil(shown[1] / excess**0.5)
    (plane,) = frame.reformat(*size, "rgba" if has_alpha else "rgb24").planes
    data = PickleBuffer(memoryview(plane).toreadonly())
    colour_codes = int(frame.color_primaries), int(frame.color_trc)
    return Pixels(mode, size, plane.line_size, data, shown, _orientation(frame), colour_codes)


def _size_in_square_pixels(frame: av.VideoFrame, stream: VideoStream) -> tuple[int, int]:
    """The frame's size with square pixels. It is stretched and never squeezed, so that no detail is lost."""
    aspect = float(stream.sample_aspect_ratio or 1)
    return round(frame.width * max(aspect, 1)), round(frame.height / min(aspect, 1))


def _orientation(frame: av.VideoFrame) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = ((each > 0) - (each < 0) for each in struct.unpack_from("5i", bytes(matrix)))
    return _ORIENTATIONS.get((a, b, c, d), 1)
