"""PDFs and TIFFs as pages."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import foveal
from foveal.media.documents import open_document
from foveal.media.pdfs import Pdf
from tests.support.checkpoints import noise
from tests.support.helpers import MEDIA, needs_media
from tests.support.pdf_files import one_page, rendered

RED_CORNER = b"1 0 0 rg 0 600 150 200 re f"


@pytest.mark.parametrize("turns", range(4))
def test_a_rotated_page_is_upright_in_colour_on_white(turns):
    pixels = np.rot90(rendered(one_page(b"/Rotate %d" % (90 * turns), RED_CORNER)), turns)
    assert pixels.shape == (2223, 1667, 3)
    assert [pixels[y, x].tolist() for y, x in ((9, 9), (9, -9), (-9, 9))] == [[255, 0, 0], *[[255] * 3] * 2]


@pytest.mark.parametrize(("box", "size"), [(b"14400 7200", (2048, 4096)), (b"20 10", (512, 1024))])
def test_a_huge_or_tiny_page_gets_a_useful_size(box, size):
    assert rendered(one_page(b"/MediaBox [0 0 %s]" % box)).shape[:2] == size


@pytest.mark.parametrize("fields", [b"[5 0 R]", b"[]", None], ids=["whole", "merged", "split"])
@pytest.mark.parametrize("appearance", [b"", b"/AP << /N 7 0 R >>"])
def test_a_filled_field_shows_its_value(appearance, fields, caplog):
    drawn = b"/Tx BMC BT /Helv 40 Tf 5 20 Td (1234) Tj ET EMC"
    fonts = b"<< /Font << /Helv 6 0 R >> >>"
    pdf = one_page(
        b"/Annots [5 0 R]",
        b"",
        b"/AcroForm << /Fields %s /DR %s >>" % (fields, fonts) if fields else b"",
        b"<< /Type /Annot /Subtype /Widget /FT /Tx /T (total) /V (1234) /DA (/Helv 40 Tf 0 g) /F 4 "
        b"/Rect [100 700 400 760] /P 3 0 R %s >>" % appearance,
        b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
        b"<< /Subtype /Form /BBox [0 0 300 60] /Resources %s /Length %d >>\nstream\n%s\nendstream"
        % (fonts, len(drawn), drawn),
    )
    grey = rendered(pdf).mean(axis=2)
    assert (grey < 100).sum() > 2000
    assert (grey > 254).mean() > 0.99  # and no highlight tints the field
    assert not caplog.text


def test_threads_render_at_once():
    def pdf(seed):
        noise(60, 80, seed).save(file := io.BytesIO(), "PDF")
        return file.getvalue()

    pdfs = [pdf(seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        for together, alone in zip(pool.map(rendered, pdfs * 3), [*map(rendered, pdfs)] * 3, strict=True):
            np.testing.assert_array_equal(together, alone)


def test_a_long_document_is_rendered_a_page_at_a_time(retriever, tmp_path, monkeypatch):
    Image.new("1", (8, 8)).save(path := tmp_path / "long.pdf", append_images=[Image.new("1", (8, 8))] * 5)
    model, events = foveal.load(retriever(), precision="f32"), []
    render, see = Pdf._render, model._engine.graphs.encode
    monkeypatch.setattr(Pdf, "_render", lambda *given: events.append("render") or render(*given))
    model._engine.graphs.encode = lambda feed: events.append("see") or see(feed)
    assert len(model.embed_pages([path])) == 6
    assert events == ["render", "see"] * 6


@needs_media
def test_real_documents():
    counts = {"form": 1, "multicolumn": 3, "rotated_arabic": 4, "scan_four_directions": 4, "three_scans": 3}
    paths = {MEDIA / "documents" / f"{name}.pdf": count for name, count in counts.items()}
    for path, count in (paths | {MEDIA / "images" / "cat_then_rocket.tif": 2}).items():
        pages = list(open_document(path, path.name))
        assert len({page.digest for page in pages}) == count
        assert all(
            (image := page.decode()).size == page.size and np.asarray(image).min() < 100 for page in pages
        )
    with pytest.raises(foveal.MediaError, match="needs a password"):
        open_document(MEDIA / "documents" / "password.pdf", "password.pdf")
