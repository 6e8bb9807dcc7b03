"""Works out which files an index should hold, from the paths that the user names and those it has now."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from foveal.errors import MediaError
from foveal.media.documents import open_document
from foveal.media.files import digest_of
from foveal.media.folders import report_left_out, resolved, seems_document, walk
from foveal.paths import is_directory, is_file, user_path
from foveal.progress import log
from foveal.progress.bars import Bar


@dataclass
class Survey:
    files: dict[str, str] = field(default_factory=dict)  # the digest of each path
    documents: dict[str, tuple[str, int]] = field(default_factory=dict)  # by digest: a path, and its pages
    errors: list[str] = field(default_factory=list)
    # These paths could not be read. They may be unchanged, so their pages stay in the index.
    unreadable: set[Path] = field(default_factory=set)

    def fail(self, message: str) -> None:
        log.warning("Skipped: %s", message)
        self.errors.append(message)

    def fail_to_list(self, error: OSError) -> None:
        self.unreadable.add(Path(error.filename))
        self.fail(f"Cannot read {error.filename}: {error.strerror}.")

    def read(self, path: Path, indexed: Collection[str]) -> None:
        """Hash a file and count its pages. `indexed` has the digests that the index already holds."""
        try:
            if not is_file(path):
                raise MediaError(f"{path} is a broken link, or not a regular file.")
            digest = (document := open_document(path, str(path))).digest
        except MediaError as error:
            self.fail(str(error))
            self._keep_if_unchanged(path, indexed)
        else:
            self.files[str(path)] = digest
            self.documents.setdefault(digest, (str(path), document.count))

    def _keep_if_unchanged(self, path: Path, indexed: Collection[str]) -> None:
        """Keep an indexed file that failed to open, since the cause may be temporary, such as a timeout."""
        try:
            if is_file(path) and (digest := digest_of(path)) in indexed:
                self.files[str(path)] = digest
        except MediaError:
            self.unreadable.add(path)


def roots_of(
    paths: Iterable[str | os.PathLike[str]], held: Mapping[str, str], drop_missing: bool
) -> list[Path]:
    roots = []
    for given in paths:
        path = user_path(given).absolute()
        root = Path(os.path.realpath(path)) if is_directory(path) else resolved(path)
        if not os.fspath(given) or not os.path.lexists(root):
            if not os.fspath(given) or not any(_under(each, {root}) for each in held):
                raise MediaError(f"{given or repr(given)!s:.300} does not exist. Check the path.")
            if not drop_missing and not (str(root) in held and _is_mounted(root.parent)):
                raise MediaError(
                    f"{given} is missing, and the index has pages from there. If its disk is unplugged, plug "
                    "it in. If it was deleted, add --drop-missing."
                )
        roots.append(root)
    return roots


def survey(roots: Sequence[Path], held: Mapping[str, str], drop_missing: bool) -> Survey:
    found, others, named, is_mounted = Survey(), [], set(roots), cache(_is_mounted)
    indexed = set(held.values())
    paths = dict[Path, Path]()  # maps each file's resolved path to the first path that led to it
    for path in (path for root in roots for path in walk(root, found.fail_to_list)):
        paths.setdefault(resolved(path), path)
    for path in Bar(paths.values(), desc="Reading files", unit="file"):
        if path in named or seems_document(path):
            found.read(path, indexed)
        else:
            others.append(path)
    report_left_out(others)

    unreachable = []
    for name, digest in held.items():
        if _under(name, found.unreadable) or (resolved(Path(name)) not in paths and os.path.lexists(name)):
            found.files.setdefault(name, digest)
        elif not os.path.lexists(name):
            moved = digest in found.documents
            if not (drop_missing or moved or _under(name, named) or is_mounted(Path(name).parent)):
                found.files[name] = digest
                unreachable.append(name)
    if unreachable:
        log.warning(
            "Files that stay in the index, although their folder cannot be found: %d, such as %s. "
            "If it was deleted, add --drop-missing.",
            len(unreachable),
            unreachable[0],
        )
    return found


def _is_mounted(folder: Path) -> bool:
    """Whether the folder's disk seems to be mounted. An unplugged one leaves no folder, or an empty one."""
    try:
        return any(folder.iterdir())
    except OSError:
        return False


def _under(name: str, places: Collection[Path]) -> bool:
    return any(each in places for each in (Path(name), *Path(name).parents))
