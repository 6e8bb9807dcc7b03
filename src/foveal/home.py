"""FOVEAL_HOME, where Foveal keeps its caches, and the locks that processes share there."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import platformdirs

from foveal.errors import writing
from foveal.paths import user_path
from foveal.progress import log

MODELS, DEVICES = "models", "devices"  # compiled folders, and the graphs compiled for accelerators
CHECKED = "checked"  # records of the files whose checksums were found to match


def home() -> Path:
    return user_path(os.environ.get("FOVEAL_HOME") or platformdirs.user_cache_dir("foveal"))


def name_for(folder: Path) -> str:
    """The name under which FOVEAL_HOME keeps what belongs to a model folder, by any path to it."""
    return hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]


def compiling(key: str, name: str) -> AbstractContextManager[None]:
    """A lock that lets only one process at a time compile the model that `key` identifies."""
    return locked(
        home() / "locks" / key, partial(log.info, "Waiting for another process to compile %s", name)
    )


@contextmanager
def locked(path: Path, when_busy: Callable[[], object], place: Path | None = None) -> Iterator[None]:
    """Hold a lock file, under FOVEAL_HOME or in `place`. If it is taken, call `when_busy`, then wait."""
    from filelock import FileLock, Timeout  # slow to import, and loading a folder takes no lock

    lock = FileLock(path)
    with writing(place or f"{home()} (set by FOVEAL_HOME)"):
        try:
            lock.acquire(timeout=0)
        except Timeout:
            when_busy()
            lock.acquire()
    try:
        yield
    finally:
        lock.release()
