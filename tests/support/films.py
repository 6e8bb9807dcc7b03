"""Small videos, written and read back with PyAV alone."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

from tests.support.checkpoints import noise


def scene(index, size):
    """Smooth, as real frames are, and unlike every other."""
    return noise(6, 4, seed=index).resize(size, Image.Resampling.BICUBIC)


def write_film(
    path,
    count=25,
    rate=10,
    size=(112, 84),
    codec="libx264",
    times=None,
    options=None,
    prepare=None,
    muxing=None,
    first=0,
):
    """`times` gives each frame its own moment, in milliseconds. `first` is the number of the first scene."""
    with av.open(path, "w", options=muxing) as container:
        stream = container.add_stream(codec, rate=rate, width=size[0], height=size[1], options=options or {})
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for index in range(len(times) if times else count):
            frame = av.VideoFrame.from_image(scene(first + index, size))
            if times:
                frame.pts, frame.time_base = times[index], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def every_frame(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
