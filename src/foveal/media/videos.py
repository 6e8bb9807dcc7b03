"""Videos, as frames on an even timeline, and the choice of which to show."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from foveal.errors import MediaError
from foveal.media.outline import Size
from foveal.media.pictures import Picture


@dataclass(frozen=True)
class Video:
    """Frame i is the one on screen at i / rate seconds, even if the file's own rate varies."""

    size: Size  # when upright
    digest: bytes
    count: int
    rate: float | None  # None for frames in memory, which are taken as already sampled
    decode: Callable[[Sequence[int]], Iterator[Image.Image]]  # those frames, in rising order, as upright RGB


@dataclass(frozen=True)
class Sample:
    indices: tuple[int, ...]
    times: tuple[float, ...]
    duration: float


# From a video's frame count and rate, the wanted frames a second and the most frames, to indices.
Rule = Callable[[int, float, float, int], Sequence[int]]


def sample(video: Video, rule: Rule, fps: float, max_frames: int) -> Sample:
    rate = video.rate or fps
    indices = rule(video.count, rate, fps, max_frames) if video.rate else spread(video.count, max_frames)
    return Sample(tuple(indices), tuple(index / rate for index in indices), video.count / rate)


def spread(count: int, most: int) -> list[int]:
    """Up to `most` of `count` indices, evenly from the first to the last."""
    return [round(index) for index in np.linspace(0, count - 1, min(count, most))]


def from_frames(frames: Sequence[Picture]) -> Video:
    if len({frame.size for frame in frames}) != 1:
        raise MediaError("A video in memory is one or more frames of the same size. Resize them.")
    digest = hashlib.sha256(b"frames" + b"".join(frame.digest for frame in frames)).digest()
    return Video(
        frames[0].size, digest, len(frames), None, lambda wanted: (frames[i].decode() for i in wanted)
    )
