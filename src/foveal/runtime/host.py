"""The cores and the main memory that this process has."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import psutil
from numpy.typing import NDArray

from foveal.allocator import call_glibc

_CGROUP = Path("/sys/fs/cgroup")
_M_ARENA_MAX = -8

_needed: WeakValueDictionary[tuple[Path, int], NDArray[Any]] = WeakValueDictionary()


def usable_cores() -> int:
    """More threads than this would spin on each other: a container can limit both cores and their time."""
    limits = [psutil.cpu_count(logical=False) or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # no such file, or no quota
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def count_as_used(file: Path, mapped: NDArray[Any]) -> None:
    """The system counts a mapped file's pages as available. These are needed as long as the array lives."""
    _needed[file, id(mapped)] = mapped


def available_bytes() -> int:
    """Within a container's limit."""
    limits = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError, KeyError):  # no such files, or no limit
        limit, used = (int((_CGROUP / name).read_text()) for name in ("memory.max", "memory.current"))
        counts = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        limits.append(limit - used + int(counts["active_file"]) + int(counts["inactive_file"]))
    needed = {file: each.nbytes for (file, _), each in list(_needed.items())}
    return max(0, int(min(limits)) - sum(needed.values()))


def share_one_heap() -> None:
    """For the whole process, before it has threads. glibc would give each a heap that keeps its peak."""
    if "MALLOC_ARENA_MAX" not in os.environ:
        call_glibc("mallopt", _M_ARENA_MAX, 1)


def peak_bytes() -> int:
    """Linux's high-water mark of resident memory. Unlike getrusage's, it is not inherited from a parent."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10
