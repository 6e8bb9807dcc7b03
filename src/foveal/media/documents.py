"""The pages of a PDF or of a picture file. Each is rendered only when its pixels are needed."""

import hashlib
import io
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from foveal.errors import MediaError
from foveal.media import pictures
from foveal.media.files import digest_of, open_file, read_file, stamp_of
from foveal.media.outline import Size
from foveal.media.pictures import Picture

DPI = 200
LONG_SIDES = (1024, 4096)  # in pixels; a smaller or larger page is rendered at another resolution
MAX_PAGES = 100_000
_POINTS_AN_INCH = 72
_SIGNATURE = b"%PDF-"
_HEADER_BYTES = 1024  # readers allow this much before the signature
_PDFIUM = threading.Lock()  # it is not safe on two threads, even for different documents


@dataclass(frozen=True)
class Document:
    digest: str  # of the file
    count: int
    page: Callable[[int], Picture]  # by its index, from 0

    def __iter__(self) -> Iterator[Picture]:
        return map(self.page, range(self.count))


def is_document(path: Path) -> bool:
    """Beyond doubt, for a file whose name does not say so. An archive can hold a PDF's first bytes."""
    try:
        if not path.is_file():
            return False
        with open_file(path) as file:
            return file.read(len(_SIGNATURE)) == _SIGNATURE or bool(pictures.format_of(file, str(path)))
    except (MediaError, OSError):
        return False


def open_document(path: Path, name: str) -> Document:
    if (document := document_in(path, name)) is None:
        raise MediaError(f"{name} is not a PDF or a picture that Foveal can read, or it is cut short.")
    return document


def document_in(source: Path | bytes, name: str) -> Document | None:
    with io.BytesIO(source) if isinstance(source, bytes) else open_file(source) as file:
        if pictures.format_of(file, name):  # first, as a picture's metadata can quote a PDF's signature
            return from_picture_file(source if isinstance(source, bytes) else read_file(source), name)
        file.seek(0)
        return from_pdf(source, name) if _SIGNATURE in file.read(_HEADER_BYTES) else None


def from_picture_file(data: bytes, name: str) -> Document:
    """Only a TIFF has several pages. Of an animation, this is the first frame."""
    count = _checked(pictures.page_count(data, name), name)
    return Document(
        hashlib.sha256(data).hexdigest(),
        count,
        lambda index: pictures.from_file(data, name, page=index if count > 1 else None),
    )


def from_pdf(source: Path | bytes, name: str) -> Document:
    stamp = _stamp(source)
    digest = hashlib.sha256(source).hexdigest() if isinstance(source, bytes) else digest_of(source)

    def page(index: int) -> Picture:
        with _page(source, name, index) as shown:
            points = shown.get_size()
        if not 0 < min(points) <= max(points) < math.inf:
            raise MediaError(f"Page {index + 1} of {name} is cropped to nothing. Mend its crop box.")
        size, scale = _rendered_size(points)

        def decode() -> Image.Image:
            with _page(source, name, index) as shown, closing(shown.render(scale)) as bitmap:
                image: Image.Image = bitmap.to_pil().convert("RGB")  # a copy
            if _stamp(source) != stamp:
                raise MediaError(f"{name} changed while it was being read. Try again.")
            return image

        return Picture(size, hashlib.sha256(f"page {index} of {digest}".encode()).digest(), decode)

    with _opened(source, name) as pdf:
        return Document(digest, _checked(len(pdf), name), page)


def _stamp(source: Path | bytes) -> tuple[int, ...]:
    if isinstance(source, bytes):
        return ()
    with open_file(source) as file:
        return stamp_of(file)


def _rendered_size(points: tuple[float, float]) -> tuple[Size, float]:
    least, most = LONG_SIDES
    scale = min(max(DPI / _POINTS_AN_INCH, least / max(points)), most / max(points))
    return (math.ceil(points[0] * scale), math.ceil(points[1] * scale)), scale


def _checked(count: int, name: str) -> int:
    if not 0 < count <= MAX_PAGES:
        raise MediaError(f"{name} has {count:,} pages, and a document has from 1 to {MAX_PAGES:,}.")
    return count


@contextmanager
def _page(source: Path | bytes, name: str, index: int) -> Iterator[Any]:
    with _opened(source, name) as pdf:
        pdf.init_forms()  # before any page is loaded, or the values of its fields are not drawn
        with closing(pdf[index]) as page:
            yield page


@contextmanager
def _opened(source: Path | bytes, name: str) -> Iterator[Any]:
    """For one page at a time, since an open document keeps every font and picture that it has drawn."""
    import pypdfium2 as pdfium

    with _PDFIUM:
        try:
            with closing(
                pdfium.PdfDocument(source if isinstance(source, bytes) else source.expanduser())
            ) as pdf:
                yield pdf
        except pdfium.PdfiumError as error:
            if error.err_code == pdfium.raw.FPDF_ERR_PASSWORD:
                raise MediaError(f"{name} needs a password. Save a copy without one.") from error
            raise MediaError(f"{name} is a damaged PDF: {error} Save or copy it again.") from error
        except OSError as error:
            raise MediaError(f"Cannot read {name}: {error}.") from error
