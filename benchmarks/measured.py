"""Runs a module in a process of its own, and takes its time and its peak memory."""

import atexit
import runpy
import subprocess
import sys
import time
from dataclasses import dataclass

from foveal.runtime.host import peak_bytes


@dataclass(frozen=True)
class Run:
    output: str
    seconds: float
    peak_mb: float


def measured(module: str, *arguments: object) -> Run:
    started = time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.measured", module, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    output, _, peak = result.stdout.rstrip().rpartition("\n")
    return Run(output, time.perf_counter() - started, int(peak) / 1e6)


if __name__ == "__main__":
    atexit.register(lambda: print(f"\n{peak_bytes()}"))
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
