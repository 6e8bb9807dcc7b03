"""PDFs, through PDFium."""

import hashlib
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property, partial
from typing import Any, BinaryIO

from PIL import Image

from foveal.errors import MediaError
from foveal.media.files import Source, digest_of, open_file, stamp_of
from foveal.media.pictures import Picture
from foveal.progress import log

DPI = 200
LONG_SIDES = (1024, 4096)  # in pixels; a smaller or larger page is rendered at another resolution
SIGNATURE = b"%PDF-"

_POINTS_AN_INCH = 72
_HEADER_BYTES = 1024  # readers allow this much before the signature
_PDFIUM = threading.Lock()  # it is not safe on two threads, even for different documents


def is_pdf(file: BinaryIO) -> bool:
    file.seek(0)
    return SIGNATURE in file.read(_HEADER_BYTES)


class DamagedPdfError(MediaError):
    pass


class Pdf:
    previews = frozenset[int]()

    def __init__(self, source: Source, name: str, password: str | None = None) -> None:
        import pypdfium2 as pdfium

        self.name, self._password = name, password
        self._source = source if isinstance(source, bytes) else source.expanduser().absolute()
        self._stamp = self._current_stamp()
        with self._opened() as pdf:
            self.count = len(pdf)
            if pdf.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
                log.warning("%s is an XFA form, whose fields cannot be drawn. Print it to a plain PDF.", name)

    @cached_property
    def digest(self) -> str:
        source = self._source
        return hashlib.sha256(source).hexdigest() if isinstance(source, bytes) else digest_of(source)

    def pages(self, indices: Sequence[int]) -> list[Picture]:
        with self._opened() as pdf:
            sizes = [pdf.get_page_size(index) for index in indices]
        return list(map(self._page, indices, sizes))

    def _page(self, index: int, points: tuple[float, float]) -> Picture:
        if not 0 < min(points) <= max(points) < math.inf:
            raise MediaError(f"Page {index + 1} of {self.name} is cropped to nothing. Mend its crop box.")
        least, most = LONG_SIDES
        scale = min(max(DPI / _POINTS_AN_INCH, least / max(points)), most / max(points))
        return Picture(
            (math.ceil(points[0] * scale), math.ceil(points[1] * scale)),
            hashlib.sha256(f"page {index} of {self.digest}".encode()).digest(),
            partial(self._render, index, scale),
        )

    def _render(self, index: int, scale: float) -> Image.Image:
        with self._opened() as pdf:
            pdf.init_forms()  # before any page is loaded, or the values of its fields are not drawn
            with closing(pdf[index]) as page, closing(page.render(scale)) as bitmap:
                image: Image.Image = bitmap.to_pil().convert("RGB")  # a copy
        if self._current_stamp() != self._stamp:
            raise MediaError(f"{self.name} changed while it was being read. Try again.")
        return image

    def _current_stamp(self) -> tuple[int, ...]:
        if isinstance(self._source, bytes):
            return ()
        with open_file(self._source) as file:
            return stamp_of(file)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """For one page at a time, since an open document keeps every font and picture that it has drawn."""
        import pypdfium2 as pdfium

        with _PDFIUM, ExitStack() as stack:
            try:
                try:
                    pdf = pdfium.PdfDocument(self._source)
                except pdfium.PdfiumError as error:  # one that opens for anyone would refuse a password
                    if error.err_code != pdfium.raw.FPDF_ERR_PASSWORD or not self._password:
                        raise
                    pdf = pdfium.PdfDocument(self._source, self._password)
                yield stack.enter_context(closing(pdf))
            except pdfium.PdfiumError as error:
                raise self._explained(error, pdfium.raw) from error
            except OSError as error:
                raise MediaError(f"Cannot read {self.name}: {error}.") from error

    def _explained(self, error: Any, codes: Any) -> MediaError:
        name = self.name
        if error.err_code == codes.FPDF_ERR_SECURITY:
            return MediaError(f"{name} is locked with a certificate or a rights server. Save an open copy.")
        if error.err_code != codes.FPDF_ERR_PASSWORD:
            return DamagedPdfError(f"{name} is a damaged PDF: {error} Save or copy it again.")
        if self._password:
            return MediaError(f"The password does not open {name}. Check it.")
        return MediaError(
            f"{name} needs a password. Save a copy without one, or give --password to run or chat."
        )
