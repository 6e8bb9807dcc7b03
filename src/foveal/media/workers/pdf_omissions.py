"""Warns about what a PDF viewer would show and the rendered page does not. This runs in a worker process."""

import ctypes
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from pypdfium2 import PdfiumError, raw

from foveal.media.workers.pdf_forms import annotations, has_value
from foveal.notices import warn

_MAX_NAMES = 5
_POINTS_AN_INCH = 72
_LOW_DPI = 100  # below this, small print starts to blur
_LONGEST_SHAPE = 4  # a page with a higher aspect ratio than this counts as a long strip
_LEGIBLE_PIXELS = 6  # the height of a line of text
_MIN_WIDTH = 0.01  # in points
_HIDDEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
# Viewers draw these annotations from their properties. PDFium does so only for some of them.
_DRAWN_BY_VIEWERS = {
    raw.FPDF_ANNOT_FREETEXT: "typed note",
    raw.FPDF_ANNOT_LINE: "line",
    raw.FPDF_ANNOT_POLYGON: "polygon",
    raw.FPDF_ANNOT_POLYLINE: "line",
    raw.FPDF_ANNOT_STAMP: "stamp",
    raw.FPDF_ANNOT_CARET: "caret",
    raw.FPDF_ANNOT_REDACT: "redaction mark",
    raw.FPDF_ANNOT_FILEATTACHMENT: "attached file",
}


def warn_about_document(pdf: Any, name: str) -> None:
    if raw.FPDF_GetFormType(pdf) == raw.FORMTYPE_XFA_FULL:
        warn(f"{name} is an XFA form, whose fields cannot be drawn. Print it to a plain PDF.")
    if count := pdf.count_attachments():
        names = [_attachment_name(pdf, at) for at in range(min(count, _MAX_NAMES))]
        more = f" and {count - len(names):,} more" if count > len(names) else ""
        warn(
            f"{name} has attached files, which the model does not see: {', '.join(names)}{more}. "
            "If it is a portfolio, its content is in them. Extract them, and give them as separate files."
        )


def _attachment_name(pdf: Any, index: int) -> str:
    try:
        return repr(pdf.get_attachment(index).get_name()[:80])
    except (PdfiumError, UnicodeError):
        return "one with a damaged entry"


def warn_about_page(page: Any, subject: str, scale: float) -> None:
    """Call this after rendering, which gives an appearance to each annotation that PDFium can draw.

    It alters the page in memory. A page that was drawn is not refused because it cannot be checked.
    """
    try:
        _check_page(page, subject, scale)
    except (PdfiumError, ValueError) as error:
        warn(f"{subject} could not be checked for parts that are not drawn ({error}). Check it in a viewer.")


def _check_page(page: Any, subject: str, scale: float) -> None:
    if undrawn := Counter(_undrawn_annotations(page)):
        kinds = ", ".join(f"{count} {kind}{'s' * (count > 1)}" for kind, count in undrawn.items())
        warn(
            f"{subject} has annotations with no stored appearance, which are not drawn: {kinds}. "
            "Print it to a new PDF from a viewer that shows them."
        )
    _slant_blank_columns(page)
    with closing(page.get_textpage()) as text:
        if fonts := sorted(_fonts_without_glyphs(text)):
            warn(
                f"{subject} has text that is not drawn, because its font is neither embedded nor installed: "
                f"{', '.join(map(repr, fonts[:_MAX_NAMES]))}. Embed the font, or install one for that "
                "script. For Chinese, Japanese and Korean, Debian has fonts-noto-cjk."
            )
        if (dpi := scale * _POINTS_AN_INCH) < _LOW_DPI and _is_illegible(page, text, scale):
            warn(
                f"{subject} is so long or so large that it is drawn at {dpi:.0f} dots per inch, and its text "
                "may be illegible. Split it into smaller pages."
            )


def _undrawn_annotations(page: Any) -> Iterator[str]:
    for annotation in annotations(page):
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        if not raw.FPDFAnnot_HasKey(annotation, b"AP") and not raw.FPDFAnnot_GetFlags(annotation) & _HIDDEN:
            if kind in _DRAWN_BY_VIEWERS:
                yield _DRAWN_BY_VIEWERS[kind]
            elif kind == raw.FPDF_ANNOT_WIDGET and has_value(page, annotation):
                yield "filled form field"


def _slant_blank_columns(page: Any) -> None:
    """Give width to a vertical line of missing glyphs, or PDFium would leave it out of the page's text."""
    for line in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]):
        left, _, right, _ = line.get_bounds()
        if right - left < _MIN_WIDTH:
            raw.FPDFPageObj_Transform(line, 1, 0, 1, 1, 0, 0)


def _fonts_without_glyphs(text: Any) -> set[str]:
    """The fonts that lack a glyph the page needs. PDFium has built-in fonts only for ASCII."""
    names, checked = set[str](), set[tuple[int | None, int]]()
    for index in range(text.count_chars()):
        code = raw.FPDFText_GetUnicode(text, index)
        if not 0x7F < code <= 0xFFFF or unicodedata.category(chr(code))[0] not in "LNPS":
            continue
        holder = raw.FPDFText_GetTextObject(text, index)
        # The recognised text of a scan is invisible, and loses nothing by having no glyphs.
        if not holder or raw.FPDFTextObj_GetTextRenderMode(holder) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
            continue
        font = raw.FPDFTextObj_GetFont(holder)
        if (key := (ctypes.cast(font, ctypes.c_void_p).value, code)) in checked:
            continue
        checked.add(key)
        if not raw.FPDFFont_GetIsEmbedded(font) and not raw.FPDFFont_GetGlyphPath(font, code, 1):
            name = ctypes.create_string_buffer(raw.FPDFFont_GetBaseFontName(font, None, 0) or 1)
            raw.FPDFFont_GetBaseFontName(font, name, len(name))
            names.add(name.value.decode(errors="replace")[:80])
    return names


def _line_height(text: Any, index: int) -> float:
    left, bottom, right, top = text.get_charbox(index, loose=True)
    return float(max(top - bottom, right - left))


def _is_illegible(page: Any, text: Any, scale: float) -> bool:
    """Whether the text renders too small. A poster's text is large, but that of a strip or a plan is not."""
    if max(page.get_size()) > _LONGEST_SHAPE * min(page.get_size()):
        return True
    count = text.count_chars()
    heights = [each for at in range(0, count, count // 200 + 1) if (each := _line_height(text, at))]
    return bool(heights) and statistics.median(heights) * scale < _LEGIBLE_PIXELS
