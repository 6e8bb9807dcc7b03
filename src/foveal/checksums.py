"""The SHA-256 of a folder's files. A file is hashed once, and again only when it may have changed.

Which files matched is recorded under FOVEAL_HOME, because the folder itself may be read-only.
"""

import hashlib
import json
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from foveal.errors import ModelError
from foveal.home import CHECKED, home, name_for
from foveal.progress import bar, log

_SECOND_NS = 10**9
# How long a file system can give successive writes the same time. Most follow the kernel's timer, which
# ticks at least every 16 ms. Those that keep whole seconds can round to two, as FAT does.
_FINE_TICK_NS, _COARSE_TICK_NS = 20 * 10**6, 2 * _SECOND_NS

_unsaved: dict[Path, dict[str, "Hashed"]] = {}  # records that could not be written to FOVEAL_HOME


class Hashed(NamedTuple):
    checksum: str
    stamp: (
        str | None
    )  # the file's size, times and inode when hashed; None if a later write might not change them


def hash_file(path: Path) -> Hashed:
    stat = path.stat()
    # A second write in the tick of the last one leaves the stamp as it is. So that tick must be over before
    # the file is read. A short tick is waited out; after a long one, the next load hashes the file again.
    changed = stat.st_mtime_ns if sys.platform == "win32" else stat.st_ctime_ns  # Windows' ctime is creation
    tick = _FINE_TICK_NS if changed % _SECOND_NS else _COARSE_TICK_NS
    wait = changed + tick - time.time_ns()
    if 0 < wait <= _FINE_TICK_NS:
        time.sleep(wait / _SECOND_NS)
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    return Hashed(checksum, stamp_of(stat) if wait <= _FINE_TICK_NS else None)


def changed_files(folder: Path, checksums: Mapping[str, str], *, rehash: bool = False) -> list[str]:
    """The names of the files that do not have these checksums. With `rehash`, every file is read."""
    recorded = _read_record(folder)
    try:
        stats = {name: (folder / name).stat() for name in checksums}
        matching = {
            name: recorded[name]
            for name, stat in stats.items()
            if not rehash and recorded.get(name) == (checksums[name], stamp_of(stat))
        }
        if unchecked := [name for name in checksums if name not in matching]:
            with bar("Checking", sum(stats[name].st_size for name in unchecked)) as progress:
                for name in unchecked:
                    if (hashed := hash_file(folder / name)).checksum == checksums[name]:
                        matching[name] = hashed
                    progress.update(stats[name].st_size)
    except OSError as error:
        raise ModelError(
            f"Cannot read {error.filename or folder}: {error.strerror}. Check its permissions and its disk."
        ) from error
    if matching != recorded:
        remember(folder, matching)
    return [name for name in checksums if name not in matching]


def remember(folder: Path, files: Mapping[str, Hashed]) -> None:
    """Record that these files of the folder, and no others, need no hashing while their stamps last."""
    record = _record_path(folder)
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(files))  # a reader that finds it half written only hashes again
    except OSError as error:
        if record not in _unsaved:
            log.info(
                "Cannot write %s (set by FOVEAL_HOME): %s. The files of %s will be hashed at each start.",
                *(home(), error.strerror, folder),
            )
        _unsaved[record] = dict(files)
    else:
        _unsaved.pop(record, None)


def _read_record(folder: Path) -> dict[str, Hashed]:
    record = _record_path(folder)
    if record in _unsaved:
        return _unsaved[record]
    try:
        return {name: Hashed(*entry) for name, entry in dict(json.loads(record.read_bytes())).items()}
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def _record_path(folder: Path) -> Path:
    return home() / CHECKED / f"{name_for(folder)}.json"


def stamp_of(stat: os.stat_result) -> str:
    """A string that changes with the file. It includes the ctime, because a program can reset the mtime."""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
