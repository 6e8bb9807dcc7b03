"""An animated GIF, WebP, PNG or AVIF as a video."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
from PIL import Image, ImageSequence

from foveal.errors import MediaError
from foveal.media import pictures
from foveal.media.videos import MAX_FRAMES, Timeline, Video, check_frames
from foveal.progress import log

_SHORTEST_MS, _USUAL_MS = 10, 100  # browsers show a frame that states no more than the first for the second


def from_animation(data: bytes, name: str) -> Video:
    lengths, count = list[float](), 0
    with suppress(MediaError), pictures.opened(data, name) as image:  # one that is cut may not say
        count = getattr(image, "n_frames", 1)
    check_frames(count, name)
    try:
        with pictures.opened(data, name) as image:
            pictures.check_size(image.size, name)
            size = pictures.upright_rgb(image).size
            for frame in islice(ImageSequence.Iterator(image), MAX_FRAMES + 1):
                frame.load()  # some state their length only then
                stated = frame.info.get("duration") or 0
                lengths.append((stated if stated > _SHORTEST_MS else _USUAL_MS) / 1000)
    except MediaError:
        if not lengths:
            raise
        log.warning("%s is damaged. The model sees its first %d frames.", name, len(lengths))
    check_frames(len(lengths), name)
    timeline = Timeline(np.cumsum([0, *lengths[:-1]]), lengths[-1], 1 / lengths[0])

    def decode(indices: Sequence[int]) -> Iterator[Image.Image]:
        with pictures.decoding(name):
            image = pictures.open_bytes(data)
        for index in timeline.on_screen(indices):
            with pictures.decoding(name):
                image.seek(index)
                frame = pictures.upright_rgb(image)
            yield frame

    return Video(size, hashlib.sha256(data).digest(), timeline.count, timeline.rate, decode)
