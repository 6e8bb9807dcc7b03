"""Finds the build of Foveal's own CPU kernels that this processor runs best. Their source is in kernels/."""

import ctypes
import os
import platform
import sys
from functools import cache
from pathlib import Path

import numpy as np

from foveal.errors import FovealError
from foveal.progress import log
from foveal.runtime.kernel_trials import Trial, remembered_trial

BUILDS = ("amx", "avx512", "avxvnni", "avx512bw", "avx2", "i8mm", "dotprod")  # the likely fastest first
TIMED = ("avx2",)  # on real hardware; any other build must first win a trial among those that the CPU runs
CACHE_TYPE = np.dtype(np.float16)  # of their keys and values
_SWITCH = "FOVEAL_KERNELS"
_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
_ARCHITECTURES = ("x86_64", "amd64", "aarch64", "arm64")


def library(build: str) -> Path:
    return Path(__file__).with_name(f"kernels-{build}{_SUFFIX}")


@cache
def opened(path: Path) -> ctypes.CDLL:
    """The library stays loaded from now on. Raises OSError if it is absent, or is for another system."""
    return ctypes.CDLL(str(path))


def runnable() -> list[str]:
    try:
        return _probe()
    except OSError:
        return []


def _probe() -> list[str]:
    cpu = opened(library("cpu"))
    offered = [build for build in BUILDS if hasattr(cpu, f"has_{build}")]  # those of its architecture
    return [build for build in offered if cpu[f"has_{build}"]() and opened(library(build))]


def chosen() -> str | None:
    """None for ONNX Runtime's stock operators."""
    asked = os.environ.get(_SWITCH)
    if asked == "off":
        return None
    builds = runnable()
    if asked and asked not in builds:
        choices = ", ".join([*builds, "off"])
        raise FovealError(f"{_SWITCH} is {asked!r:.40}, but this installation and CPU offer only: {choices}.")
    if asked:
        return asked
    return held.winner if (held := trial()) else next(iter(builds), None)


def trial() -> Trial | None:
    """The trial that chose the build, if one did."""
    builds = runnable()
    if os.environ.get(_SWITCH) or not builds or builds[0] in TIMED:
        return None
    return remembered_trial({build: library(build) for build in builds})


@cache
def warn_if_unbuilt() -> None:
    """pip hides the warning of a build that failed."""
    if platform.machine().lower() not in _ARCHITECTURES or os.environ.get(_SWITCH):
        return
    try:
        _probe()
    except OSError as error:
        log.warning(
            "Foveal is running without its CPU kernels, so it is slower. Install Foveal again with "
            "pip's --verbose to see why they were not built, or set %s=off to hide this. (%s)",
            _SWITCH,
            error,
        )
