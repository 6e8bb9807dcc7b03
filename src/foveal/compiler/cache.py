"""Checkpoints are compiled on first use, and kept under FOVEAL_HOME."""

import hashlib
import os
import re
import shutil
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from foveal.checkpoint.source import Checkpoint
from foveal.errors import writing
from foveal.manifest import is_folder, user_path
from foveal.options import Precision, Target
from foveal.progress import log

# Raise this when the compiler's output changes, so that cached folders are compiled again.
_EDITION = 1


def home() -> Path:
    return user_path(os.environ.get("FOVEAL_HOME") or platformdirs.user_cache_dir("foveal"))


def compiled(checkpoint: Checkpoint, precision: Precision, target: Target) -> Path:
    name = re.sub(r"[^\w.-]", "--", checkpoint.name, flags=re.ASCII)[-100:]
    origin = hashlib.sha256(os.fsencode(checkpoint.root)).hexdigest()[:8]  # a directory, or a hub commit
    series = f"{name}-{origin}-{precision}-{target}-"
    folder = home() / "models" / f"{series}{_EDITION}-{checkpoint.identity()}"
    if is_folder(folder):
        return folder

    from foveal.compiler.folder import compile_folder  # the graph libraries take a second to import

    with writing(f"{home()} (set by FOVEAL_HOME)"):
        lock = FileLock(home() / "locks" / series)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            log.info("Waiting for another process to compile %s", checkpoint.name)
            lock.acquire()
    try:
        if not is_folder(folder):
            compile_folder(checkpoint, folder, precision, target)
            for outdated in set(folder.parent.glob(f"{series}*")) - {folder}:
                shutil.rmtree(outdated, ignore_errors=True)
    finally:
        lock.release()
    return folder
