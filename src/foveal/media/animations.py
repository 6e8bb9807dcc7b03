"""Opens an animated GIF, WebP, PNG or AVIF as a video."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
from PIL import Image, ImageSequence

from foveal.cancellation import check_cancelled
from foveal.errors import MediaError
from foveal.media.appearance import Appearance
from foveal.media.picture_errors import check_size, decoding
from foveal.media.picture_formats import open_bytes, opened
from foveal.media.videos import MAX_FRAMES, Timeline, Video, check_frames
from foveal.notices import warn

_SHORTEST_MS, _USUAL_MS = 10, 100  # browsers show a frame of 10 ms or less for 100 ms


def from_animation(data: bytes, name: str) -> Video:
    lengths, count = list[float](), 0
    with suppress(MediaError), opened(data, name) as image:  # counting can fail on a truncated file
        count = getattr(image, "n_frames", 1)
    check_frames(count, name)
    try:
        with opened(data, name) as image:
            appearance = Appearance.of(image, name)
            for frame in islice(ImageSequence.Iterator(image), MAX_FRAMES + 1):
                check_cancelled()
                check_size(frame.size, name)  # a GIF's later frame can enlarge it
                frame.load()  # some formats give a frame's duration only once it is loaded
                stated = frame.info.get("duration") or 0
                lengths.append((stated if stated > _SHORTEST_MS else _USUAL_MS) / 1000)
    except MediaError:
        if not lengths:
            raise
        warn(f"{name} is damaged. The model sees its first {len(lengths)} frames.")
    check_frames(len(lengths), name)
    timeline = Timeline(np.cumsum([0, *lengths[:-1]]), lengths[-1], 1 / lengths[0])

    def decode(indices: Sequence[int]) -> Iterator[Image.Image]:
        with decoding(name):
            image = open_bytes(data)
        for index in timeline.on_screen(indices):
            with decoding(name):
                image.seek(index)
                frame = appearance.render(image)
            yield frame

    return Video(appearance.size, hashlib.sha256(data).digest(), timeline.count, timeline.rate, decode)
