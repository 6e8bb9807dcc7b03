"""Videos, as frames on an even timeline, and the choice of which to show."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.errors import MediaError
from foveal.media.outline import Size
from foveal.media.pictures import Picture

MAX_FRAMES = 20_000  # that are sampled from a video, given in memory, or held by an animation

_UNEVEN_RATE = 30.0  # the least rate of the timeline for frames that come at uneven times


@dataclass(frozen=True)
class Video:
    """Frame i is the one on screen at i / rate seconds, even if the file's own rate varies."""

    size: Size  # when upright
    digest: bytes
    count: int
    rate: float | None  # None for frames in memory, which are taken as already sampled
    decode: Callable[[Sequence[int]], Iterator[Image.Image]]  # those frames, in rising order, as upright RGB
    warnings: tuple[str, ...] = ()  # those that were given while it was opened


class Timeline:
    """A count and a rate: the frames' own if they come evenly, or else fine enough to show each in time."""

    def __init__(self, times: NDArray[np.float64], last_length: float, stated_rate: float) -> None:
        self._times, count = times, len(times)
        duration = float(times[-1] + (last_length or times[-1] / max(count - 1, 1) or 1 / (stated_rate or 1)))
        for rate in filter(None, (stated_rate, count / duration)):
            if np.abs(times * rate - np.arange(count)).max() < 0.5 and duration * rate < count + 1:
                self.count, self.rate = count, rate
                return
        self.count = max(count, round(duration * _UNEVEN_RATE))
        self.rate = self.count / duration

    def on_screen(self, indices: Sequence[int]) -> list[int]:
        """Which of the file's frames. Times are rounded, so one that starts within half a step counts."""
        return [int(at) - 1 for at in np.searchsorted(self._times, (np.array(indices) + 0.5) / self.rate)]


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


def check_frames(count: int, name: str, cure: str = "Give fewer") -> None:
    if count > MAX_FRAMES:
        raise MediaError(f"{name} is over the limit of {MAX_FRAMES:,} frames. {cure}.")


def from_frames(frames: Sequence[Picture]) -> Video:
    if len({frame.size for frame in frames}) != 1:
        raise MediaError("A video in memory is one or more frames of the same size. Resize them.")
    digest = hashlib.sha256(b"frames" + b"".join(frame.digest for frame in frames)).digest()
    return Video(
        frames[0].size, digest, len(frames), None, lambda wanted: (frames[i].decode() for i in wanted)
    )
