"""The time and the memory that a worker process may spend on a file."""

import math
import os
from dataclasses import dataclass

from foveal.errors import FovealError

TIME_VARIABLE, MEMORY_VARIABLE = "FOVEAL_MEDIA_TIMEOUT", "FOVEAL_MEDIA_MEMORY_MB"
# Decoding a video's frames may take this many times the memory limit. 8K at 10 bits needs just over 1 GB.
FRAME_MEMORY_FACTOR = 2

_planned_bytes = math.inf


@dataclass(frozen=True)
class Limits:
    seconds: float  # to open a file, render a page or get through a megabyte of video
    memory_bytes: int  # resident in the worker, apart from a file that was sent to it as bytes


def configured_limits() -> Limits:
    """The defaults, or what the environment says."""
    return Limits(_positive(TIME_VARIABLE, 20), int(_positive(MEMORY_VARIABLE, 1024) * (1 << 20)))


def current_limits() -> Limits:
    configured = configured_limits()
    return Limits(configured.seconds, int(min(configured.memory_bytes, _planned_bytes)))


def keep_to_plan(memory_bytes: float) -> None:
    """Limit every worker of this process to the memory that the server has budgeted for one."""
    global _planned_bytes
    _planned_bytes = memory_bytes


def _positive(variable: str, default: float) -> float:
    text = os.environ.get(variable) or str(default)
    try:
        if 0 < (value := float(text)) < 1e9:
            return value
    except ValueError:
        pass
    raise FovealError(f"{variable} is {text!r:.40}, but it must be a positive number, such as {default}.")
