"""The part of a video between two times."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from numbers import Real
from typing import Annotated

from PIL import Image
from pydantic import PlainValidator

from foveal.errors import MediaError
from foveal.media.videos import Video

_TIME = re.compile(r"(?:\d+:(?:[0-5]?\d:)?(?=[0-5]?\d(?:\.|$)))?(?:\d+\.?\d*|\.\d+)", re.ASCII)
_LATEST_S = 10_000_000
_ROUNDING_S = 0.0005  # times are reported to the millisecond, and such a time must find its frame again


def seconds_of(given: object) -> float:
    """A number of seconds, a timedelta, or a text such as 90, 1:30 or 0:01:30.5."""
    match given:
        case timedelta():
            given = given.total_seconds()
        case str() if _TIME.fullmatch(text := given.strip()):
            given = sum(float(part) * 60**place for place, part in enumerate(text.split(":")[:-4:-1]))
    if isinstance(given, bool) or not isinstance(given, Real) or not 0 <= given <= _LATEST_S:  # type: ignore[operator]
        raise ValueError("a time must be in seconds, mm:ss or hh:mm:ss, as in 90, 1:30 or 0:01:30.5")
    return round(float(given), 6)


Time = Annotated[float | None, PlainValidator(lambda given: None if given is None else seconds_of(given))]


def first_frame_from(time: float, rate: float) -> int:
    return max(0, math.ceil((time - _ROUNDING_S) * rate))


def check_start(start: float, duration: float, name: str) -> None:
    if start >= duration:
        raise MediaError(
            f"{name} ends at {duration:.10g} seconds, so it has nothing from {start:.10g} on. "
            "Give an earlier --start."
        )


def excerpt(video: Video, start: float | None, end: float | None, fps: float | None) -> tuple[Video, float]:
    """The frames from `start` up to `end`, as a video of their own, and the time of the first of them.

    If no frame begins between the two, the part is the frame that is on screen then.
    """
    if start is None and end is None:
        return video, 0.0
    if (rate := video.rate or fps) is None:
        raise MediaError(
            "start and end need the times of the frames, which frames in memory do not have. Give their "
            "fps too."
        )
    start = start or 0.0
    check_start(start, round(video.count / rate, 3), "The video")
    stop = video.count if end is None else min(max(first_frame_from(end, rate), 1), video.count)
    first = min(first_frame_from(start, rate), stop - 1)
    if (first, stop) == (0, video.count):
        return video, 0.0

    def decode(indices: Sequence[int]) -> Iterator[Image.Image]:
        return video.decode([first + index for index in indices])

    digest = f"frames {first} to {stop} of ".encode() + video.digest
    return replace(video, digest=digest, count=stop - first, decode=decode), first / rate
