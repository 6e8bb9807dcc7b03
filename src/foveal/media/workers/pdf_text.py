"""Reads the text that a PDF's page stores. This runs in a worker process."""

import ctypes
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from pypdfium2 import raw

from foveal.media.workers.pdf_forms import TEXT_FIELDS, annotations

_MOST_CHARACTERS = 1 << 20


def text_of(page: Any) -> str:
    """The page's text in the order in which it is stored, and then the values of its form fields."""
    with closing(page.get_textpage()) as text:
        stored: str = text.get_text_range(count=min(text.count_chars(), _MOST_CHARACTERS))
    return "\n".join([stored, *_field_values(page)])


def largest_image_share(page: Any) -> float:
    """The share of the page's area that its largest image takes."""
    bounds = (each.get_bounds() for each in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    largest = max(((right - left) * (top - bottom) for left, bottom, right, top in bounds), default=0.0)
    width, height = page.get_size()
    return float(largest / max(width * height, 1))


def _field_values(page: Any) -> Iterator[str]:
    form = page.pdf.formenv
    for widget in annotations(page):
        if raw.FPDFAnnot_GetFormFieldType(form, widget) in TEXT_FIELDS:
            size = raw.FPDFAnnot_GetFormFieldValue(form, widget, None, 0)  # in bytes, with the terminator
            value = ctypes.create_string_buffer(size)
            raw.FPDFAnnot_GetFormFieldValue(form, widget, ctypes.cast(value, raw.FPDF_WIDESTRING), size)
            yield value.raw[:-2].decode("utf-16-le", "replace")
