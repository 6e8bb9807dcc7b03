"""Repairs, in memory, a PDF form that was damaged by splitting or merging. This runs in a worker process."""

import ctypes
from collections.abc import Iterator
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

TEXT_FIELDS = (raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)
_FRAME_PATHS = 4  # more paths than this are likely to be the outlines of letters
_STAMP = ctypes.cast(ctypes.create_string_buffer("Stamp\0".encode("utf-16-le")), raw.FPDF_WIDESTRING)


class FormDocument(pdfium.PdfDocument):  # type: ignore[misc]  # pypdfium2 has no type annotations
    def get_formtype(self) -> int:
        """`init_forms` skips a file with no list of fields, but a split or merged form has lost that list."""
        return int(raw.FORMTYPE_ACRO_FORM)

    def repaired_page(self, index: int) -> Any:
        self.init_forms()  # before any page is loaded, or the values of its fields are not drawn
        page = self[index]
        if sum(_repair(page, annotation) for annotation in annotations(page)):
            page.close()
            page = self[index]  # PDFium gives a field its appearance as the page is loaded
        return page


def annotations(page: Any) -> Iterator[Any]:
    """The page's annotations. Each is closed when the next one is requested."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        if annotation := raw.FPDFPage_GetAnnot(page, index):
            yield annotation
            raw.FPDFPage_CloseAnnot(annotation)


def has_value(page: Any, widget: Any) -> bool:
    """Whether a form field is filled in."""
    # Both calls give the length in bytes of a UTF-16 string, including its terminator.
    own = raw.FPDFAnnot_GetStringValue(widget, b"V", None, 0)
    return bool(max(own, raw.FPDFAnnot_GetFormFieldValue(page.pdf.formenv, widget, None, 0)) > 2)


def _repair(page: Any, widget: Any) -> bool:
    """Make PDFium draw a form field that it would leave blank. Return whether anything was changed."""
    if raw.FPDFAnnot_GetSubtype(widget) != raw.FPDF_ANNOT_WIDGET or not raw.FPDFAnnot_HasKey(widget, b"AP"):
        return False
    kind = raw.FPDFAnnot_GetFormFieldType(page.pdf.formenv, widget)
    if kind <= raw.FPDF_FORMFIELD_UNKNOWN:
        # PDFium skips a widget that has lost its field, as a radio button can. It draws a stamp as stored.
        return bool(raw.FPDFAnnot_SetStringValue(widget, b"Subtype", _STAMP))
    if kind in TEXT_FIELDS and has_value(page, widget) and _is_blank(widget):
        # The lost list of fields had asked viewers to draw the values anew. With no appearance, PDFium does.
        return bool(raw.FPDFAnnot_SetAP(widget, raw.FPDF_ANNOT_APPEARANCEMODE_NORMAL, None))
    return False


def _is_blank(widget: Any) -> bool:
    """Whether its stored appearance is at most a border and a background."""
    parts = (raw.FPDFAnnot_GetObject(widget, at) for at in range(raw.FPDFAnnot_GetObjectCount(widget)))
    kinds = [raw.FPDFPageObj_GetType(part) for part in parts]
    return kinds == [raw.FPDF_PAGEOBJ_PATH] * len(kinds) and len(kinds) <= _FRAME_PATHS
