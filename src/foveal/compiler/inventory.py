"""What FOVEAL_HOME holds: compiled folders, and the forms that accelerators have made of folders."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from foveal.errors import ModelError
from foveal.home import DEVICES, MODELS, home
from foveal.manifest import read_manifest
from foveal.packed_folders import packed_folder
from foveal.paths import user_path

# FOVEAL_HOME can be a directory in which users keep other things too.
_OUR_NAMES = {MODELS: r".*-[0-9a-f]{8}-.+-\d+-[0-9a-f]{16}", DEVICES: r"[a-z]+-[0-9a-f]{24}"}


@dataclass(frozen=True)
class Entry:
    """A compiled model. If its manifest cannot be read, it is listed under its directory's name."""

    path: Path
    model: str
    revision: str | None = None
    precision: str | None = None
    target: str | None = None  # or the accelerator
    calibrated: bool = False

    def size(self) -> int:
        return _bytes_in(self.path)

    def packed_size(self) -> int:
        """Of its weights as they were packed for the CPU kernels."""
        return _bytes_in(packed_folder(self.path))


def _bytes_in(directory: Path) -> int:
    total = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):  # another process is removing it
            total += path.lstat().st_size if path.is_file() else 0
    return total


def named(held: Sequence[Entry], name: str) -> list[Entry]:
    """The entries compiled from the directory `name`, which need not exist, or else those called `name`."""
    place = Path(os.path.realpath(user_path(name)))
    own = [each for each in held if place == each.path.resolve() or f"-{origin_of(place)}-" in each.path.name]
    return own if own and name else [each for each in held if name in (each.model, each.path.name)]


def origin_of(root: Path) -> str:
    """A short hash that distinguishes a checkpoint's directory or hub commit from others of its name."""
    return hashlib.sha256(os.fsencode(root)).hexdigest()[:8]


def entries() -> Iterator[Entry]:
    for kind, ours in _OUR_NAMES.items():
        for path in sorted((home().absolute() / kind).glob("*/")):
            if not re.fullmatch(ours, path.name):
                continue
            try:
                manifest = read_manifest(path)
            except ModelError:
                yield Entry(path, path.name)
            else:
                target = manifest.target if kind == MODELS else path.name.partition("-")[0]
                yield Entry(
                    path, manifest.source, manifest.revision, manifest.precision, target, manifest.calibrated
                )
