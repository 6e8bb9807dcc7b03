"""Times the builds of the kernels that a CPU can run, once, and remembers under FOVEAL_HOME which won."""

import ctypes
import hashlib
import json
import platform
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from foveal.home import home
from foveal.progress import log

_ROUNDS, _TURNS = 100, 5  # a turn takes 5 ms with AVX2
_OPERATIONS = 2 * 96 * 768 * 64  # in one round of kernels/trial.h
_CLEAR_LEAD = 1.1  # a build displaces one that is likely to be faster only if it is this much faster

_held: dict[Path, "Trial"] = {}


@dataclass(frozen=True)
class Trial:
    rates: Mapping[str, float]  # billions of int8 operations a second on one core; 0 for a wrong result

    @property
    def winner(self) -> str | None:
        enough = max(self.rates.values()) / _CLEAR_LEAD
        return next((build for build, rate in self.rates.items() if rate and rate >= enough), None)


def remembered_trial(libraries: Mapping[str, Path]) -> Trial:
    """`libraries` has the likely fastest build first. Another machine or installation gets its own trial."""
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in libraries.values()]
    record = (
        home() / "trials" / f"{hashlib.sha256(repr([platform.node(), files]).encode()).hexdigest()[:32]}.json"
    )
    if record not in _held:
        try:
            stored = json.loads(record.read_bytes())
            _held[record] = Trial({build: float(stored[build]) for build in libraries})
        except (OSError, ValueError, TypeError, KeyError):
            _held[record] = _run(libraries)
            with suppress(OSError):  # then the next process holds the trial again
                record.parent.mkdir(parents=True, exist_ok=True)
                record.write_text(json.dumps(_held[record].rates))
        if wrong := [build for build, rate in _held[record].rates.items() if not rate]:
            log.warning("The %s kernels gave a wrong result on this CPU, so they will not be used.", wrong[0])
    return _held[record]


def _run(libraries: Mapping[str, Path]) -> Trial:
    """The builds take turns, so that a busy moment of the machine does not decide it."""
    rates: dict[str, list[float]] = {build: [] for build in libraries}
    for _ in range(_TURNS):
        for build, path in libraries.items():
            run_trial = ctypes.CDLL(str(path)).run_trial
            started = time.perf_counter()
            is_right = run_trial(ctypes.c_int64(_ROUNDS))
            rates[build].append(is_right * _ROUNDS * _OPERATIONS / (time.perf_counter() - started) / 1e9)
    return Trial({build: round(max(each), 2) if all(each) else 0 for build, each in rates.items()})
