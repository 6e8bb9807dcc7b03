"""The pages of a PDF or of a picture file. Each is rendered only when its pixels are needed."""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from foveal.errors import MediaError
from foveal.media import pictures
from foveal.media.files import Source, bytes_of, open_file, open_source
from foveal.media.paging import Paging
from foveal.media.pdfs import SIGNATURE, Pdf, is_pdf
from foveal.media.pictures import Picture

MAX_PAGES = 100_000

_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101  # a TIFF's tag, and its bits for what is not a page


class _PictureFile:
    """Only a TIFF has several pages. Of an animation, this is the first frame."""

    def __init__(self, data: bytes, name: str) -> None:
        self._data, self.name = data, name
        with pictures.opened(data, name) as image:
            self._paged = image.format == "TIFF"
        self.count = _tiff_directories(data) if self._paged else 1

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._data).hexdigest()

    def pages(self, indices: Sequence[int], *, previews: bool = True) -> list[Picture]:
        data, name, pages = self._data, self.name, []
        if not self._paged:
            return [pictures.from_file(data, name)]
        with pictures.opened(data, name) as image:
            for index in indices:
                image.seek(index)
                if previews or not index or not image.getexif().get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:
                    pages.append(pictures.of_page(image, data, name, self.digest, index))
        return pages


@dataclass(frozen=True)
class Document:
    _file: Pdf | _PictureFile

    def __post_init__(self) -> None:
        if self.count > MAX_PAGES:
            raise MediaError(f"{self._file.name} is over the limit of {MAX_PAGES:,} pages. Split it.")

    @property
    def count(self) -> int:
        return self._file.count

    @property
    def digest(self) -> str:
        """Of the file."""
        return self._file.digest

    def page(self, index: int) -> Picture:
        """From 0."""
        return self._file.pages([index])[0]

    def chosen(self, paging: Paging) -> list[Picture]:
        """The thumbnails that a TIFF keeps among its pages come only if they are asked for."""
        return self._file.pages(paging.indices(self.count, self._file.name), previews=bool(paging.pages))

    def __iter__(self) -> Iterator[Picture]:
        return map(self.page, range(self.count))


def is_document(path: Path) -> bool:
    """Beyond doubt, for a file whose name does not say so. An archive can hold a PDF's first bytes."""
    try:
        if not path.is_file():
            return False
        with open_file(path) as file:
            return file.read(len(SIGNATURE)) == SIGNATURE or bool(pictures.format_of(file, str(path)))
    except (MediaError, OSError):
        return False


def open_document(path: Path, name: str) -> Document:
    """A picture is a document of one page."""
    if (document := document_in(path, name, formats=pictures.FORMATS)) is None:
        raise MediaError(f"{name} is not a PDF or a picture that Foveal can read, or it is cut short.")
    return document


def document_in(
    source: Source, name: str, password: str | None = None, formats: Sequence[str] = ("TIFF",)
) -> Document | None:
    """If it is a PDF, or a picture in one of `formats`."""
    with open_source(source) as file:
        # Pictures come first, as their metadata can quote a PDF's signature.
        if kind := pictures.format_of(file, name):
            return Document(_PictureFile(bytes_of(source), name)) if kind in formats else None
        return Document(Pdf(source, name, password)) if is_pdf(file) else None


def _tiff_directories(data: bytes) -> int:
    """Counted to just past the limit. Pillow would take minutes to get there."""
    order, big = "<" if data.startswith(b"II") else ">", b"+" in data[2:4]
    entries, place, entry_bytes = (order + "Q", order + "Q", 20) if big else (order + "H", order + "I", 12)
    seen, link = set[int](), 8 if big else 4
    with suppress(struct.error, OverflowError):  # the page where the chain breaks is refused when it is read
        while len(seen) <= MAX_PAGES and (at := struct.unpack_from(place, data, link)[0]) and at not in seen:
            seen.add(at)
            link = at + struct.calcsize(entries) + entry_bytes * struct.unpack_from(entries, data, at)[0]
    return len(seen)
