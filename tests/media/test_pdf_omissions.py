"""What a viewer would show of a PDF is drawn, or a warning says what is missing."""

import pytest

from foveal.notices import collected_warnings
from tests.support.helpers import MEDIA, needs_media
from tests.support.pdf_files import one_page, rendered, stream, with_annotation, with_text


def drawn(pdf):
    """Whether the page has any ink, and the warnings."""
    with collected_warnings() as warnings:
        return bool(rendered(pdf).min() < 200), " ".join(warnings)


@pytest.mark.parametrize(
    "entries",
    [
        b"/Subtype /FreeText /Contents (Paid) /DA (/Helv 22 Tf 0 g)",
        b"/Subtype /Line /L [110 710 390 750]",
        b"/Subtype /Polygon /Vertices [110 710 390 750 390 710]",
        b"/Subtype /PolyLine /Vertices [110 710 390 750 390 710]",
        b"/Subtype /Stamp /Name /Approved",
        b"/Subtype /Square",
        b"/Subtype /Circle",
        b"/Subtype /Ink /InkList [[110 710 390 750]]",
        b"/Subtype /StrikeOut /QuadPoints [100 760 400 760 100 700 400 700]",
        b"/Subtype /Widget /FT /Tx /T (total) /V (1234)",
        b"/Subtype /Widget /FT /Tx /V (1234) /DA (/Helv 40 Tf 0 g)",
    ],
)
def test_an_annotation_with_no_appearance_is_drawn_or_reported(entries):
    has_ink, warnings = drawn(with_annotation(b"/C [0 0 1] " + entries))
    assert has_ink != ("no stored appearance" in warnings)


@pytest.mark.parametrize(
    "entries", [b"/Subtype /Link", b"/Subtype /Line /F 2", b"/Subtype /Widget /FT /Sig /T (unsigned)"]
)
def test_an_annotation_that_shows_nothing_gives_no_warning(entries):
    assert drawn(with_annotation(entries)) == (False, "")


def system_font(name, encoding, collection):
    descendant = (
        b"<< /Type /Font /Subtype /CIDFontType0 /BaseFont /%s /DW 1000 "
        b"/CIDSystemInfo << /Registry (Adobe) /Ordering (%s) /Supplement 2 >> "
        b"/FontDescriptor << /FontName /%s /Flags 6 /Ascent 880 /Descent -120 >> >>"
    ) % (name, collection, name)
    return b"<< /Type /Font /Subtype /Type0 /BaseFont /%s /Encoding /%s /DescendantFonts [%s] >>" % (
        name,
        encoding,
        descendant,
    )


@pytest.mark.parametrize("matrix", [b"1 0 0 1", b"0 1 -1 0", b"0.8 0.6 -0.6 0.8"])
@pytest.mark.parametrize(
    ("name", "encoding", "collection", "text"),
    [
        (b"STSong-Light", b"UniGB-UCS2-H", b"GB1", "发票"),
        (b"HeiseiMin-W3", b"UniJIS-UCS2-V", b"Japan1", "ひらがな"),
        (b"HYGoThic-Medium", b"UniKS-UCS2-H", b"Korea1", "영수증"),
    ],
)
def test_text_in_a_font_that_is_not_embedded_is_drawn_or_reported(name, encoding, collection, text, matrix):
    """Which of the two depends on this machine's fonts."""
    font, codes = system_font(name, encoding, collection), text.encode("utf-16-be").hex().encode()
    content = b"/F 30 Tf %s 300 400 Tm <%s> Tj" % (matrix, codes)
    has_ink, warnings = drawn(with_text(content, font))
    assert has_ink != (name.decode() in warnings)
    assert drawn(with_text(b"3 Tr " + content, font)) == (False, "")  # as in a scan's recognised text


def test_accents_and_dashes_in_a_standard_font_give_no_warning():
    font = b"<< /Type /Font /Subtype /Type1 /BaseFont /Times-Roman /Encoding /WinAnsiEncoding >>"
    text = "café — «5 €» ¯ · ½".encode("cp1252")
    assert drawn(with_text(b"/F 30 Tf 50 400 Td (%s) Tj" % text, font)) == (True, "")


def test_a_portfolio_names_its_files():
    files = b"/Collection << >> /Names << /EmbeddedFiles << /Names [(bill.pdf) 5 0 R] >> >>"
    attached = b"<< /Type /Filespec /F (bill.pdf) /EF << /F 6 0 R >> >>"
    assert "'bill.pdf'" in drawn(one_page(b"", b"", files, attached, stream(one_page())))[1]


@pytest.mark.parametrize("entry", [b"99 0 R", b"<< /Type /Filespec /UF <FEFFD8000041> >>"])
def test_a_damaged_attachment_does_not_stop_the_pages(entry):
    files = b"/Names << /EmbeddedFiles << /Names [(bill.pdf) %s] >> >>" % entry
    has_ink, warnings = drawn(one_page(b"", b"0 0 99 99 re f", files))
    assert has_ink and "attached files" in warnings


@pytest.mark.parametrize(("state", "checked"), [(b"Yes", True), (b"Off", False)])
def test_a_radio_button_that_has_lost_its_group_is_drawn(state, checked):
    """pypdf's add_page drops a widget's parent, which holds the field's type and value."""
    widget = b"<< /Subtype /Widget /Rect [100 700 160 760] /F 4 /AS /%s /AP << /N << /Yes 6 0 R >> >> >>"
    dot = stream(b"10 10 40 40 re f", b"/Subtype /Form /BBox [0 0 60 60]")
    assert drawn(one_page(b"/Annots [5 0 R]", b"", b"", widget % state, dot)) == (checked, "")


@pytest.mark.parametrize("stored", [b"/Tx BMC EMC", b"0.9 g 0 0 300 60 re f"])
def test_a_value_with_a_blank_appearance_is_drawn(stored):
    """Such a form sets NeedAppearances, which is lost with its list of fields."""
    widget = (
        b"<< /Subtype /Widget /Rect [100 700 400 760] /FT /Tx /T (name) /V (%s) /DA (/F3 30 Tf 0 g) %s >>"
    )
    blank = stream(stored, b"/Subtype /Form /BBox [0 0 300 60]")
    for value in (b"Alice", b""):
        pdf = one_page(b"/Annots [5 0 R]", b"", b"", widget % (value, b"/AP << /N 6 0 R >>"), blank)
        assert drawn(pdf) == (bool(value), "")


@pytest.mark.parametrize(
    ("box", "points", "illegible"),
    [
        (b"595 14400", 12, True),
        (b"9000 700", 12, True),
        (b"14000 10000", 10, True),
        (b"14000 10000", 300, False),  # a poster
        (b"226 1600", 9, False),  # a till receipt
    ],
)
def test_a_page_that_is_too_large_to_read(box, points, illegible):
    pdf = with_text(b"/F %d Tf 20 20 Td (Total due) Tj" % points, page=b"/MediaBox [0 0 %s]" % box)
    assert ("illegible" in drawn(pdf)[1]) == illegible


@needs_media
def test_real_documents_give_no_false_alarm():
    for name in ("form.pdf", "small_page_size.pdf", "mathfuncs.pdf", "earnings.pdf"):
        assert drawn(next(MEDIA.parent.rglob(name))) == (True, "")
