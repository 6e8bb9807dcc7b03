"""Opens PDFs and renders their pages, with PDFium. This runs in a worker process."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pickle import PickleBuffer
from typing import Any

import pypdfium2 as pdfium

from foveal.errors import MediaError
from foveal.media.files import Source
from foveal.media.workers.messages import DamagedPdfError, Pixels
from foveal.media.workers.pdf_forms import FormDocument
from foveal.media.workers.pdf_omissions import warn_about_document, warn_about_page
from foveal.media.workers.pdf_text import has_graphics, text_of


def describe(source: Source, name: str, password: str | None) -> Iterator[int]:
    """Yield the number of pages."""
    with _opened(source, name, password) as pdf:
        warn_about_document(pdf, name)
        yield len(pdf)


def page_sizes(
    source: Source, name: str, password: str | None, indices: Sequence[int]
) -> Iterator[list[tuple[float, float]]]:
    """Yield the list of those pages' widths and heights, in points."""
    with _opened(source, name, password) as pdf:
        yield [pdf.get_page_size(index) for index in indices]


def render(source: Source, name: str, password: str | None, index: int, scale: float) -> Iterator[Pixels]:
    """Render one page. The file is opened anew, since an open document keeps every font and image it drew."""
    with _opened(source, name, password) as pdf:
        page = pdf.repaired_page(index)
        with closing(page), closing(page.render(scale, rev_byteorder=True)) as bitmap:
            warn_about_page(page, f"Page {index + 1} of {name}", scale)
            pixels = PickleBuffer(memoryview(bitmap.buffer).toreadonly())
            yield Pixels(bitmap.mode, (bitmap.width, bitmap.height), bitmap.stride, pixels)


def text_layer(source: Source, name: str, password: str | None, index: int) -> Iterator[tuple[str, bool]]:
    """Yield one page's text, and whether it has graphics that may show more."""
    with _opened(source, name, password) as pdf, closing(pdf.repaired_page(index)) as page:
        yield text_of(page), has_graphics(page)


@contextmanager
def _opened(source: Source, name: str, password: str | None) -> Iterator[Any]:
    try:
        try:
            pdf = FormDocument(source)
        except pdfium.PdfiumError as error:  # tried without the password first, as an open file refuses one
            if error.err_code != pdfium.raw.FPDF_ERR_PASSWORD or not password:
                raise
            pdf = FormDocument(source, password)
        with closing(pdf):
            yield pdf
    except pdfium.PdfiumError as error:
        raise _explained(error, name, password) from error
    except OSError as error:
        raise MediaError(f"Cannot read {name}: {error}.") from error


def _explained(error: Any, name: str, password: str | None) -> MediaError:
    if error.err_code == pdfium.raw.FPDF_ERR_SECURITY:
        return MediaError(f"{name} is locked with a certificate or a rights server. Save an unlocked copy.")
    if error.err_code != pdfium.raw.FPDF_ERR_PASSWORD:
        return DamagedPdfError(f"{name} is a damaged PDF: {error} Save or copy it again.")
    if password:
        return MediaError(f"The password does not open {name}. Check it.")
    return MediaError(
        f"{name} needs a password. Save a copy without one, or give --password to run, chat or convert."
    )
