"""Which files an index should hold, given the paths that a user names and those that it holds."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from foveal.errors import MediaError
from foveal.manifest import user_path
from foveal.media import pictures
from foveal.media.documents import is_document, open_document
from foveal.progress import Bar, log
from foveal.retrieval.record import RECORD

_SUFFIXES = {
    ".pdf",
    *(end for end, kind in Image.registered_extensions().items() if kind in pictures.FORMATS),
}


@dataclass
class Survey:
    files: dict[str, str] = field(default_factory=dict)  # the digest of each path
    documents: dict[str, tuple[str, int]] = field(default_factory=dict)  # by digest: a path, and its pages
    errors: list[str] = field(default_factory=list)

    def fail(self, message: str) -> None:
        log.warning("Skipped: %s", message)
        self.errors.append(message)


def roots_of(paths: Sequence[str | os.PathLike[str]], held: Mapping[str, str]) -> list[Path]:
    """A path that is gone is a mistake, unless the index has files from there."""
    roots = []
    for given in paths:
        path = user_path(given).absolute()
        try:
            root = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
            found = os.fspath(given) and (os.path.lexists(root) or any(_under(each, [root]) for each in held))
        except (OSError, ValueError, RuntimeError) as error:
            raise MediaError(f"Cannot read {given!s:.200}: {error}. Check the path.") from error
        if not found:
            raise MediaError(f"{given or repr(given)} does not exist. Check the path.")
        roots.append(root)
    return roots


def survey(roots: Sequence[Path], held: Mapping[str, str]) -> Survey:
    found, others, closed = Survey(), [], list[Path]()
    paths = dict.fromkeys(path for root in roots for path in _walk(root, found, closed))
    for path in Bar(paths, desc="Reading files", unit="file"):
        try:
            if not path.is_file() and (path in roots or path.suffix.lower() in _SUFFIXES):
                raise MediaError(f"{path} is a broken link, or not a regular file.")
            if path in roots or path.suffix.lower() in _SUFFIXES or (path.is_file() and is_document(path)):
                document = open_document(path, str(path))
                found.files[str(path)] = document.digest
                found.documents.setdefault(document.digest, (str(path), document.count))
            else:
                others.append(path)
        except MediaError as error:
            found.fail(str(error))
        except OSError as error:
            found.fail(f"Cannot read {path}: {error.strerror}.")
    if others:
        log.info(
            "Files that are not PDFs or pictures, and were left out: %d, such as %s", len(others), others[0]
        )

    unseen = {name: digest for name, digest in held.items() if Path(name) not in paths}
    found.files |= {
        name: digest
        for name, digest in unseen.items()
        if _under(name, closed) or _stays(name, _under(name, roots) or digest in found.documents)
    }
    if away := [name for name in unseen if name in found.files and not os.path.lexists(name)]:
        log.warning(
            "Files that are kept, though their folder is out of reach: %d, such as %s. "
            "If it was deleted, name it once more, and they are dropped.",
            len(away),
            away[0],
        )
    return found


def _stays(name: str, accounted_for: bool) -> bool:
    """Of a file that was indexed earlier. A missing folder may be on a disk that is not plugged in."""
    return os.path.lexists(name) or not (accounted_for or os.path.lexists(Path(name).parent))


def _under(name: str, folders: Sequence[Path]) -> bool:
    return any(map(Path(name).is_relative_to, folders))


def _walk(root: Path, found: Survey, closed: list[Path]) -> Iterator[Path]:
    """Follows links, but enters each directory once. Hidden entries and indexes are passed over."""
    if not root.is_dir():
        yield from [root] if os.path.lexists(root) else []
        return

    def report(error: OSError) -> None:
        closed.append(Path(error.filename))
        found.fail(f"Cannot read {error.filename}: {error.strerror}.")

    entered = set()
    for folder, below, names in os.walk(root, onerror=report, followlinks=True):
        real = Path(folder).resolve()
        again = real in entered or (real != Path(folder) and real.is_relative_to(root))
        if again or (RECORD in names and "pages.lance" in below):
            below.clear()
            continue
        entered.add(real)
        below[:] = sorted(name for name in below if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))
