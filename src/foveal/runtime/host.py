"""The cores and the main memory that this process has."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """More threads than this would spin on each other: a container can limit both cores and their time."""
    limits = [psutil.cpu_count(logical=False) or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # no such file, or no quota
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def available_bytes() -> int:
    """Within a container's limit."""
    limits = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError, KeyError):  # no such files, or no limit
        limit, used = (int((_CGROUP / name).read_text()) for name in ("memory.max", "memory.current"))
        counts = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        limits.append(limit - used + int(counts["active_file"]) + int(counts["inactive_file"]))
    return int(min(limits))


def peak_bytes() -> int:
    """Linux's high-water mark of resident memory. Unlike getrusage's, it is not inherited from a parent."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10
