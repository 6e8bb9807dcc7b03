"""Small PDFs, written by hand."""

import numpy as np

from foveal.media.documents import document_in


def one_page(page=b"", content=b"", catalogue=b"", *more):
    """A PDF with no table of its objects, which readers rebuild. `more` are numbered from 5."""
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R %s >>" % catalogue,
        b"<< /Type /Pages /Kids [3 0 R] /Count 1 /MediaBox [0 0 600 800] >>",
        b"<< /Type /Page /Parent 2 0 R /Contents 4 0 R %s >>" % page,
        b"<< /Length %d >>\nstream\n%s\nendstream" % (len(content), content),
        *more,
    ]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % each for each in enumerate(objects, 1))
    return b"%PDF-1.7\n" + body + b"trailer\n<< /Root 1 0 R >>\n%%EOF\n"


def rendered(pdf):
    (page,) = document_in(pdf, "a.pdf")
    image = page.decode()
    assert image.size == page.size
    return np.asarray(image)


def stream(content, entries=b""):
    return b"<< %s /Length %d >>\nstream\n%s\nendstream" % (entries, len(content), content)


def nested_forms(levels=9):
    """Each form draws the next ten times, so a few kilobytes describe a billion shapes."""
    forms = [
        stream(
            b"/Next Do " * 10 if level < levels else b"0 0 1 1 re f",
            b"/Subtype /Form /BBox [0 0 600 800] /Resources << /XObject << /Next %d 0 R >> >>" % (6 + level),
        )
        for level in range(levels + 1)
    ]
    return one_page(b"/Resources << /XObject << /Next 5 0 R >> >>", b"/Next Do", b"", *forms)


def with_text(content, font=b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>", page=b""):
    """`content` names the font as /F."""
    return one_page(b"/Resources << /Font << /F 5 0 R >> >> " + page, b"BT %s ET" % content, b"", font)


def with_annotation(entries):
    return one_page(b"/Annots [5 0 R]", b"", b"", b"<< /Type /Annot /Rect [100 700 400 760] %s >>" % entries)


UNDRAWN_LINE = with_annotation(b"/Subtype /Line /L [110 710 390 750]")
