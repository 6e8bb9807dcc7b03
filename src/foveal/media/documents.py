"""The pages of a PDF or of a picture file. Each is rendered only when its pixels are needed."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from foveal.errors import MediaError
from foveal.media import pictures, tiffs
from foveal.media.files import Source, bytes_of, open_file, open_source
from foveal.media.paging import Paging
from foveal.media.pdfs import SIGNATURE, Pdf, is_pdf
from foveal.media.picture_errors import UnsupportedPictureError
from foveal.media.pictures import Picture
from foveal.media.text_layers import TextLayer
from foveal.notices import collected_warnings

MAX_PAGES = 100_000


class PageOfFile(NamedTuple):
    path: str
    digest: str  # of the file, when the page was chosen
    number: int  # from 1

    def failed(self, reason: str) -> str:
        """The reason, as a message that names the page."""
        subject = f"Page {self.number} of {self.path}"
        return reason if reason.startswith(subject) else f"{subject}: {reason}"


class _PictureFile:
    """An image file as a document. Only a TIFF has several pages, and an animation gives its first frame."""

    def __init__(self, data: bytes, name: str) -> None:
        self._data, self.name = data, name
        with pictures.opened(data, name) as image:
            self._paged = image.format == "TIFF"
        kinds = tiffs.previews(data, name, MAX_PAGES) if self._paged else [False]
        self.count, self.previews = len(kinds), frozenset(at for at, preview in enumerate(kinds) if preview)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._data).hexdigest()

    def pages(self, indices: Sequence[int]) -> list[Picture]:
        data, name, pages = self._data, self.name, []
        if not self._paged:
            return [pictures.from_file(data, name)]
        with pictures.opened(data, name) as image:
            for index in indices:
                image.seek(index)
                pages.append(pictures.of_page(image, data, name, self.digest, index))
        return pages

    def page_size(self, index: int) -> tuple[float, float]:
        return self.pages([index])[0].size

    def text_layer(self, index: int) -> TextLayer:
        return TextLayer()


@dataclass(frozen=True)
class Document:
    _file: Pdf | _PictureFile
    warnings: tuple[str, ...] = ()  # raised while the file was being opened

    def __post_init__(self) -> None:
        if self.count > MAX_PAGES:
            raise MediaError(f"{self._file.name} is over the limit of {MAX_PAGES:,} pages. Split it.")

    @property
    def count(self) -> int:
        return self._file.count

    @property
    def digest(self) -> str:
        """The SHA-256 of the file."""
        return self._file.digest

    def page(self, index: int) -> Picture:
        """The page at `index`, which counts from 0."""
        return self._pages([index])[0]

    def page_size(self, index: int) -> tuple[float, float]:
        """In points for a PDF, and in pixels for an image."""
        return self._file.page_size(index)

    def text_layer(self, index: int) -> TextLayer:
        return self._file.text_layer(index)

    def chosen(self, paging: Paging) -> list[Picture]:
        """The pages that `paging` selects for a prompt."""
        return self._pages(self.indices(paging, for_prompt=True))

    def indices(self, paging: Paging, *, for_prompt: bool = False) -> list[int]:
        """The pages that `paging` selects. A TIFF's thumbnail is included only if it is named by itself."""
        indices = paging.indices(self.count, self._file.name, for_prompt=for_prompt)
        unwanted = self._file.previews - {first - 1 for first, last in paging.pages or () if first == last}
        return [each for each in indices if each not in unwanted] or indices

    def __iter__(self) -> Iterator[Picture]:
        return map(self.page, range(self.count))

    def _pages(self, indices: Sequence[int]) -> list[Picture]:
        with collected_warnings() as given:
            pages = self._file.pages(indices)
        warnings = tuple(dict.fromkeys((*self.warnings, *given)))
        return [replace(each, warnings=warnings) for each in pages]


def is_document(path: Path) -> bool:
    """Whether the content is clearly a PDF or an image, whatever the file's name.

    A PDF's signature must come first, because an archive can contain one near its start.
    """
    try:
        if not path.is_file():
            return False
        with open_file(path) as file:
            return file.read(len(SIGNATURE)) == SIGNATURE or bool(pictures.format_of(file, str(path)))
    except UnsupportedPictureError:  # so that opening it tells the user why it is left out
        return True
    except (MediaError, OSError):
        return False


def open_document(path: Path, name: str, password: str | None = None) -> Document:
    """Open a PDF or an image. An ordinary image is a document of one page."""
    if (document := document_in(path, name, password, pictures.FORMATS)) is None:
        raise MediaError(f"{name} is not a PDF or an image that Foveal can read, or it is cut short.")
    return document


def open_unchanged(path: str, digest: str, password: str | None = None) -> Document:
    """Open a file again, perhaps on another machine, and check that its content is the same."""
    if (document := open_document(Path(path), path, password)).digest != digest:
        raise MediaError(f"{path} changed while it was being read, or differs between machines.")
    return document


def document_in(
    source: Source, name: str, password: str | None = None, formats: Sequence[str] = ("TIFF",)
) -> Document | None:
    """Open `source` if it is a PDF or an image in one of `formats`. Otherwise return None."""
    with open_source(source) as file:
        # Images are tried first, because their metadata can contain a PDF's signature.
        if kind := pictures.format_of(file, name):
            return Document(_PictureFile(bytes_of(source), name)) if kind in formats else None
        return Document(Pdf(source, name, password)) if is_pdf(file) else None
