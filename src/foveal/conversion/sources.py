"""The files that a conversion reads, and which of their pages."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from foveal.errors import MediaError
from foveal.media.documents import PageOfFile, open_document
from foveal.media.folders import report_left_out, seems_document, walk_all
from foveal.media.paging import Paging
from foveal.notices import collected_warnings
from foveal.paths import is_directory, is_file, user_path
from foveal.progress import log
from foveal.progress.bars import Bar

FIGURES_SUFFIX = "_figures"
_OWN_FIGURE = re.compile(rf".*{FIGURES_SUFFIX}/page-\d+-[0-9a-f]{{8}}\.png", re.DOTALL)


@dataclass(frozen=True)
class Source:
    path: Path
    relative: PurePath  # below the folder that the user named, or else the file's own name
    digest: str
    numbers: Sequence[int]  # of the chosen pages, from 1
    warnings: Sequence[str] = ()  # about the whole file

    def pages(self) -> Iterator[PageOfFile]:
        return (PageOfFile(str(self.path), self.digest, number) for number in self.numbers)


def roots_of(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    for given in paths:
        if not os.fspath(given) or not os.path.lexists(user_path(given)):
            raise MediaError(f"{given or repr(given)!s:.300} does not exist. Check the path.")
    return list(map(user_path, paths))


def opened(path: Path, relative: PurePath, paging: Paging, *, is_alone: bool) -> Source:
    """Among several files, a range of pages ends where each file does."""
    if not is_file(path):
        raise MediaError(f"{path} is a broken link, or not a regular file. Save the document to a file.")
    with collected_warnings() as warnings:
        document = open_document(path, str(path), paging.password)
    own = paging if is_alone else paging.up_to(document.count)
    indices = document.indices(own) if own else []
    is_all = indices == list(range(document.count))
    numbers = range(1, document.count + 1) if is_all else [each + 1 for each in indices]
    return Source(path, relative, document.digest, numbers, warnings)


def find_sources(roots: Sequence[Path], paging: Paging, fail: Callable[[str], None]) -> list[Source]:
    """A file that cannot be read is reported to `fail`, unless it is the only one that was named."""
    if len(roots) == 1 and not is_directory(roots[0]):
        return [opened(roots[0], PurePath(roots[0].name), paging, is_alone=True)]
    sources, others, named = [], [], set(roots)
    for path, relative in Bar(list(_files(roots, fail)), desc="Reading files", unit="file"):
        if path not in named and not seems_document(path):
            others.append(path)
            continue
        try:
            sources.append(opened(path, relative, paging, is_alone=False))
        except MediaError as error:
            fail(str(error))
    report_left_out(others)
    if short := [each.path for each in sources if not each.numbers]:
        log.warning(
            "Files that have none of the --pages, and were left out: %d, such as %s", len(short), short[0]
        )
    return [each for each in sources if each.numbers]


def _files(roots: Sequence[Path], fail: Callable[[str], None]) -> Iterator[tuple[Path, PurePath]]:
    """Each file once. Figures that a conversion saved are left out, as they may lie among the sources."""
    for root, path in walk_all(roots, lambda error: fail(f"Cannot read {error.filename}: {error.strerror}.")):
        if not _OWN_FIGURE.fullmatch(path.as_posix()) or path in roots:
            yield path, PurePath(path.name) if path == root else path.relative_to(root)
