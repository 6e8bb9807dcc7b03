"""Finds the documents under the paths that a user names."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from PIL import Image

from foveal.media import pictures
from foveal.media.documents import is_document
from foveal.media.picture_formats import register_formats
from foveal.progress import log


def walk(root: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """The files under `root`, without hidden ones and indexes. Links are followed, each directory once."""
    if not root.is_dir():
        yield from [root] if os.path.lexists(root) else []
        return
    entered, starts = set(), [root]
    for start in starts:  # links come last, so that a file is listed under its direct path
        for folder, below, names in os.walk(start, onerror=on_error):
            is_index = "index.json" in names and "pages.lance" in below
            if (real := os.path.realpath(folder)) in entered or is_index:
                below.clear()
                continue
            entered.add(real)
            below[:] = sorted(name for name in below if not name.startswith("."))
            starts += filter(os.path.islink, (Path(folder, name) for name in below))
            yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def resolved(path: Path) -> Path:
    """The path with its directory resolved. A link to a file keeps its own name."""
    return Path(os.path.realpath(path.parent), path.name)


def seems_document(path: Path) -> bool:
    """Whether its name or its content says that it is a PDF or an image."""
    return path.suffix.lower() in _suffixes() or is_document(path)


@cache
def _suffixes() -> set[str]:
    register_formats()
    return {".pdf", *(end for end, kind in Image.registered_extensions().items() if kind in pictures.FORMATS)}


def report_left_out(others: Sequence[Path]) -> None:
    if others:
        log.info(
            "Files that are not PDFs or pictures, and were left out: %d, such as %s", len(others), others[0]
        )
