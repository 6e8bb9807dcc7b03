"""A folder is written beside its final place and then renamed, so it is complete or absent."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from foveal.errors import FovealError, writing
from foveal.manifest import MANIFEST, is_folder, read_manifest

_PREFIX = ".foveal-partial-"
_DRAFT, _LOCK, _WORK = "draft", "lock", "work"


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty directory that becomes `folder` if the block succeeds. Of two exports, the later wins."""
    with writing(folder):
        folder = folder.resolve()
        if folder == Path.cwd() or os.path.ismount(folder):
            raise FovealError(
                f"{folder} is in use as the working directory or a mount point, so it cannot be replaced. "
                "Export to a new folder inside it."
            )
        _check_replaceable(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _scratch_directory(folder.parent) as scratch:
            (draft := scratch / _DRAFT).mkdir()
            yield draft
            _flush(draft)
            _move_into_place(draft, folder)


def scratch_beside(draft: Path) -> Path:
    """An empty directory for files that are not part of a `staged` folder. It is deleted with the block."""
    (scratch := draft.with_name(_WORK)).mkdir()
    return scratch


def discard(folder: Path) -> None:
    """Delete a folder. It is renamed first, so a killed process never leaves part of it in place."""
    with writing(folder), _scratch_directory(folder.parent) as scratch, suppress(FileNotFoundError):
        folder.rename(scratch / _DRAFT)


@contextmanager
def _scratch_directory(parent: Path) -> Iterator[Path]:
    _remove_abandoned(parent)
    scratch = parent / (_PREFIX + secrets.token_hex(6))
    scratch.mkdir()
    try:
        with FileLock(scratch / _LOCK):
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _check_replaceable(folder: Path) -> None:
    """Only an empty directory, or an earlier export with nothing added to it, is ever replaced."""
    if folder.is_file():
        raise FovealError(f"{folder} is a file. Choose another place for the export.")
    while (seen := _identity(folder)) is not None:
        try:
            exported = {MANIFEST, *read_manifest(folder).files} if is_folder(folder) else set()
            if foreign := {path.name for path in folder.iterdir()} - exported:
                raise FovealError(
                    f"{folder} holds files that Foveal did not write, such as {min(foreign)}. "
                    "Choose a new or empty directory."
                )
            return
        except (FovealError, FileNotFoundError):
            if _identity(folder) == seen:  # or else another export swapped it while we looked
                raise


def _identity(folder: Path) -> tuple[int, int] | None:
    try:
        stat = folder.stat()
    except FileNotFoundError:
        return None
    return stat.st_ino, stat.st_ctime_ns


def _remove_abandoned(parent: Path) -> None:
    """Clear away what killed exports left. A live export holds its lock from before it has a draft."""
    for draft in parent.glob(f"{_PREFIX}*/{_DRAFT}"):
        with suppress(Timeout, OSError):
            with FileLock(draft.with_name(_LOCK), timeout=0):
                pass
            shutil.rmtree(draft.parent)


def _flush(draft: Path) -> None:
    for path in draft.iterdir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def _move_into_place(draft: Path, folder: Path) -> None:
    while True:
        try:
            draft.rename(folder)
            return
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
        _check_replaceable(folder)
        with suppress(FileNotFoundError):  # another export moved it first
            folder.rename(draft.with_name(f"replaced-{secrets.token_hex(4)}"))
