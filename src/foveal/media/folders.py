"""Finds the documents and videos under the paths that a user names."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from PIL import Image

from foveal.media import pictures
from foveal.media.documents import is_document
from foveal.media.picture_formats import register_formats
from foveal.paths import is_file
from foveal.progress import log

# .ts and .mts are missing, since TypeScript has them too. Such videos are known by their first bytes.
_VIDEO_SUFFIXES = {
    f".{end}"
    for end in "3gp asf avi flv m2ts m4v mkv mov mp4 mpeg mpg ogv vob webm wmv".split()  # noqa: SIM905
}
_AUDIO_SUFFIXES = {".m4a", ".m4b", ".mka", ".weba"}  # these start as videos do
# MP4 and MOV; Matroska and WebM; AVI; three packets of MPEG-TS, with or without a camera's time codes.
_VIDEO_START = re.compile(
    rb"....ftyp(?:iso|mp4|avc|qt  |M4V|3g)|\x1aE\xdf\xa3|RIFF....AVI |(?:G.{187}){3}|(?:....G.{187}){3}",
    re.DOTALL,
)
_SNIFFED_BYTES = 3 * 192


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


def walk_all(roots: Sequence[Path], on_error: Callable[[OSError], None]) -> Iterator[tuple[Path, Path]]:
    """Each file under `roots` once, with the first root that holds it."""
    seen = set()
    for root in roots:
        for path in walk(root, on_error):
            if (place := resolved(path)) not in seen:
                seen.add(place)
                yield root, path


def resolved(path: Path) -> Path:
    """The path with its directory resolved. A link to a file keeps its own name."""
    return Path(os.path.realpath(path.parent), path.name)


def seems_document(path: Path) -> bool:
    """Whether its name or its content says that it is a PDF or an image."""
    return path.suffix.lower() in _suffixes() or is_document(path)


def seems_video(path: Path) -> bool:
    """Whether its name or its first bytes say that it is a video."""
    if path.suffix.lower() in _VIDEO_SUFFIXES:
        return True
    if not is_file(path):
        return False
    try:
        with path.open("rb") as file:
            start = file.read(_SNIFFED_BYTES)
    except OSError:
        return False
    return bool(_VIDEO_START.match(start)) and path.suffix.lower() not in _AUDIO_SUFFIXES


@cache
def _suffixes() -> set[str]:
    register_formats()
    return {".pdf", *(end for end, kind in Image.registered_extensions().items() if kind in pictures.FORMATS)}


def report_left_out(others: Sequence[Path], wanted: str = "PDFs or images") -> None:
    if others:
        log.info("Files that are not %s, and were left out: %d, such as %s", wanted, len(others), others[0])
