"""Opens PDFs and renders their pages, with PDFium. This runs in a worker process."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pickle import PickleBuffer
from typing import Any

import pypdfium2 as pdfium

from foveal.errors import MediaError
from foveal.media.files import Source
from foveal.media.workers.messages import DamagedPdfError, Pixels
from foveal.media.workers.pdf_omissions import annotations, warn_about_document, warn_about_page


class _Document(pdfium.PdfDocument):  # type: ignore[misc]  # pypdfium2 has no type annotations
    def get_formtype(self) -> int:
        """`init_forms` skips a file with no list of fields, but a split or merged form has lost that list."""
        return int(pdfium.raw.FORMTYPE_ACRO_FORM)


def describe(source: Source, name: str, password: str | None) -> Iterator[int]:
    """The number of pages."""
    with _opened(source, name, password) as pdf:
        warn_about_document(pdf, name)
        yield len(pdf)


def page_sizes(
    source: Source, name: str, password: str | None, indices: Sequence[int]
) -> Iterator[list[tuple[float, float]]]:
    """In points."""
    with _opened(source, name, password) as pdf:
        yield [pdf.get_page_size(index) for index in indices]


def render(source: Source, name: str, password: str | None, index: int, scale: float) -> Iterator[Pixels]:
    """The file is opened for each page, since an open document keeps every font and image that it drew."""
    with _opened(source, name, password) as pdf:
        pdf.init_forms()  # before any page is loaded, or the values of its fields are not drawn
        with closing(pdf[index]) as page:
            _keep_orphaned_widgets(page)
            with closing(page.render(scale, rev_byteorder=True)) as bitmap:
                warn_about_page(page, f"Page {index + 1} of {name}", scale)
                pixels = PickleBuffer(memoryview(bitmap.buffer).toreadonly())
                yield Pixels(bitmap.mode, (bitmap.width, bitmap.height), bitmap.stride, pixels)


def _keep_orphaned_widgets(page: Any) -> None:
    """Splitting a form can part a widget, such as a radio button, from its field. PDFium then skips it.

    As a stamp, it is drawn from its stored appearance.
    """
    raw = pdfium.raw
    stamp = ctypes.cast(ctypes.create_string_buffer("Stamp\0".encode("utf-16-le")), raw.FPDF_WIDESTRING)
    for annotation in annotations(page):
        if (
            raw.FPDFAnnot_GetSubtype(annotation) == raw.FPDF_ANNOT_WIDGET
            and raw.FPDFAnnot_HasKey(annotation, b"AP")
            and raw.FPDFAnnot_GetFormFieldType(page.pdf.formenv, annotation) <= raw.FPDF_FORMFIELD_UNKNOWN
        ):
            raw.FPDFAnnot_SetStringValue(annotation, b"Subtype", stamp)


@contextmanager
def _opened(source: Source, name: str, password: str | None) -> Iterator[Any]:
    try:
        try:
            pdf = _Document(source)
        except pdfium.PdfiumError as error:  # a file that opens for anyone would refuse a password
            if error.err_code != pdfium.raw.FPDF_ERR_PASSWORD or not password:
                raise
            pdf = _Document(source, password)
        with closing(pdf):
            yield pdf
    except pdfium.PdfiumError as error:
        raise _explained(error, name, password) from error
    except OSError as error:
        raise MediaError(f"Cannot read {name}: {error}.") from error


def _explained(error: Any, name: str, password: str | None) -> MediaError:
    if error.err_code == pdfium.raw.FPDF_ERR_SECURITY:
        return MediaError(f"{name} is locked with a certificate or a rights server. Save an open copy.")
    if error.err_code != pdfium.raw.FPDF_ERR_PASSWORD:
        return DamagedPdfError(f"{name} is a damaged PDF: {error} Save or copy it again.")
    if password:
        return MediaError(f"The password does not open {name}. Check it.")
    return MediaError(f"{name} needs a password. Save a copy without one, or give --password to run or chat.")
