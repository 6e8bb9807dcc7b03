"""Reads the text that a PDF's page stores. This runs in a worker process."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from pypdfium2 import raw

from foveal.media.workers.pdf_forms import TEXT_FIELDS, annotations

_MOST_CHARACTERS = 1 << 20
_SCAN_PIXELS = 250_000  # half of a page at 72 dots an inch
_OUTLINE_SEGMENTS = 2000  # about a hundred letters


def text_of(page: Any) -> str:
    """The page's text in the order in which it is stored, and then the values of its form fields."""
    with closing(page.get_textpage()) as text:
        stored: str = text.get_text_range(count=min(text.count_chars(), _MOST_CHARACTERS))
    return "\n".join([stored, *_field_values(page)])


def has_graphics(page: Any) -> bool:
    """Whether its images or its paths are enough to show a page of text."""
    pixels = paths = 0
    for each in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH]):
        if each.type == raw.FPDF_PAGEOBJ_IMAGE:
            pixels += math.prod(each.get_px_size())
        else:
            paths += raw.FPDFPath_CountSegments(each)
        if pixels > _SCAN_PIXELS or paths > _OUTLINE_SEGMENTS:
            return True
    return False


def _field_values(page: Any) -> Iterator[str]:
    form = page.pdf.formenv
    for widget in annotations(page):
        if raw.FPDFAnnot_GetFormFieldType(form, widget) in TEXT_FIELDS:
            size = raw.FPDFAnnot_GetFormFieldValue(form, widget, None, 0)  # in bytes, with the terminator
            value = ctypes.create_string_buffer(size)
            raw.FPDFAnnot_GetFormFieldValue(form, widget, ctypes.cast(value, raw.FPDF_WIDESTRING), size)
            yield value.raw[:-2].decode("utf-16-le", "replace")
