"""Finds the build of Foveal's own CPU kernels that this processor runs. Their source is in kernels/."""

import ctypes
import os
import platform
import sys
from functools import cache
from pathlib import Path

import numpy as np

from foveal.errors import FovealError
from foveal.progress import log

BUILDS = ("avx512", "avx2")  # the fastest first
CACHE_TYPE = np.dtype(np.float16)  # of their keys and values
_SWITCH = "FOVEAL_KERNELS"


def library(build: str) -> Path:
    return Path(__file__).with_name(f"kernels-{build}.so")


def runnable() -> list[str]:
    try:
        return _probe()
    except OSError:
        return []


def _probe() -> list[str]:
    """Raises OSError if a library is absent, or was built for another system."""
    cpu = ctypes.CDLL(str(library("cpu")))
    return [build for build in BUILDS if cpu[f"has_{build}"]() and ctypes.CDLL(str(library(build)))]


def chosen() -> str | None:
    """None for ONNX Runtime's stock operators."""
    asked = os.environ.get(_SWITCH)
    if asked == "off":
        return None
    builds = runnable()
    if asked and asked not in builds:
        choices = ", ".join([*builds, "off"])
        raise FovealError(f"{_SWITCH} is {asked!r:.40}, but this installation and CPU offer only: {choices}.")
    return asked or next(iter(builds), None)


@cache
def warn_if_unbuilt() -> None:
    """pip hides the warning of a build that failed."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or os.environ.get(_SWITCH):
        return
    try:
        _probe()
    except OSError as error:
        log.warning(
            "Foveal is running without its CPU kernels, so it is slower. Install a C++ compiler and "
            "then Foveal again, or set %s=off to hide this. (%s)",
            _SWITCH,
            error,
        )
