"""A video as frames at a constant rate, and the sampling of the frames that the model sees."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.errors import MediaError
from foveal.media.outline import Size
from foveal.media.pictures import Picture

MAX_FRAMES = 20_000  # the most that can be sampled from a video, given in memory or held by an animation

_UNEVEN_RATE = 30.0  # the lowest rate to which a video with a variable frame rate is resampled


@dataclass(frozen=True)
class Video:
    """Frame i is the one on screen at i / rate seconds, even if the file's own rate varies."""

    size: Size  # when upright
    digest: bytes
    count: int
    rate: float | None  # None for frames in memory, which are taken as already sampled
    decode: Callable[
        [Sequence[int]], Iterator[Image.Image]
    ]  # takes ascending indices, and yields upright RGB
    warnings: tuple[str, ...] = ()  # raised while the file was being opened


class Timeline:
    """Maps a file's frames onto a constant frame rate.

    That is the file's own rate if its frames are evenly spaced. Otherwise it is at least 30 a second.
    """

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
        """The file's frame for each index. One that starts up to half a step late counts as on screen."""
        return [int(at) - 1 for at in np.searchsorted(self._times, (np.array(indices) + 0.5) / self.rate)]


@dataclass(frozen=True)
class Sample:
    indices: tuple[int, ...]
    times: tuple[float, ...]
    duration: float


# Chooses frame indices, given a video's frame count and rate, the requested fps and the maximum frame count.
Rule = Callable[[int, float, float, int], Sequence[int]]


def sample(video: Video, rule: Rule, fps: float, max_frames: int) -> Sample:
    rate = video.rate or fps
    indices = rule(video.count, rate, fps, max_frames) if video.rate else spread(video.count, max_frames)
    return Sample(tuple(indices), tuple(index / rate for index in indices), video.count / rate)


def spread(count: int, most: int) -> list[int]:
    """Up to `most` of `count` indices, evenly from the first to the last."""
    return [round(index) for index in np.linspace(0, count - 1, min(count, most))]


def check_frames(count: int, name: str, advice: str = "Give fewer") -> None:
    if count > MAX_FRAMES:
        raise MediaError(f"{name} is over the limit of {MAX_FRAMES:,} frames. {advice}.")


def from_frames(frames: Sequence[Picture]) -> Video:
    if len({frame.size for frame in frames}) != 1:
        raise MediaError("A video in memory needs one or more frames, all of the same size. Resize them.")
    digest = hashlib.sha256(b"frames" + b"".join(frame.digest for frame in frames)).digest()
    return Video(
        frames[0].size, digest, len(frames), None, lambda wanted: (frames[i].decode() for i in wanted)
    )
