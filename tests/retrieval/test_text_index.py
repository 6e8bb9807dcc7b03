"""An index of the pages' text, alone and beside a retriever's vectors."""

import io
import json
import sys
from pathlib import Path
from unittest import mock

import pypdf
import pytest
from lxml import html

import foveal
from foveal.api import index_models, page_model
from foveal.retrieval.excerpts import excerpt
from foveal.retrieval.fusion import fused
from foveal.retrieval.store import PageText, Store
from tests.support.checkpoints import noise
from tests.support.helpers import assert_refused, cli
from tests.support.indexes import stored
from tests.support.page_models import dictate_pages, page, tag, text_pdf
from tests.support.pdf_files import one_page

INVOICES = [f"Invoice INV-2026-{number:04}\nfor 2026 pears" for number in range(30)]


@pytest.fixture
def papers(tmp_path):
    (folder := tmp_path / "papers").mkdir()
    (folder / "invoices.pdf").write_bytes(text_pdf(*INVOICES))
    (folder / "report.pdf").write_bytes(
        text_pdf("The revenues of Asia rose", "", "<script>Zanzibar</script>")
    )
    return folder


def found(index, query, **options):
    return [(Path(hit.path).name, hit.page) for hit in index.search(query, **options)]


def test_text_layers_need_no_model(papers, tmp_path, monkeypatch):
    monkeypatch.setattr(page_model, "load_model", None)
    assert cli("index", tmp_path / "index", papers, check=True).stdout.startswith("Pages: 33. Files: 2.")
    index = foveal.Index(tmp_path / "index")
    assert found(index, "What was Asia's revenue?") == [("report.pdf", 1)]
    assert found(index, "inv-2026-0017")[0] == ("invoices.pdf", 18)
    assert found(index, "giraffe") == found(index, "?!") == []
    for query in ('"Asia', "NOT Asia AND (", "text:Asia*", "' OR 1=1 -- Asia"):
        assert ("report.pdf", 1) in found(index, query)
    assert index.update([papers]).added == 0

    cli("search", tmp_path / "index", "zanzibar <b>", "--html", tmp_path / "found.html", check=True)
    tree = html.parse(tmp_path / "found.html")
    assert tree.xpath("//mark/text()") == ["Zanzibar"] and len(tree.xpath("//img")) == 1
    assert not tree.xpath("//script | //b")


def test_scans_are_read_by_the_model_and_answers_cite_them(papers, tmp_path, doctags_model, vlm, monkeypatch):
    noise(50, 50).save(papers / "scan.pdf")
    requests = dictate_pages(monkeypatch, lambda request: page(tag("page_footer", "Receipt R-77")))
    cli("index", tmp_path / "index", papers, "--convert-model", doctags_model, check=True)
    noise(50, 50, 1).save(papers / "later.png")
    cli("index", tmp_path / "index", papers, check=True)  # with the same model
    assert len(requests) == 2
    printed = cli("search", tmp_path / "index", "R-77", "--answer-model", vlm, "--json", check=True).stdout
    assert json.loads(printed)["cited"][1]["path"] == str(papers / "scan.pdf")


def test_a_filled_form_is_found_by_its_value(tmp_path):
    field = b"<< /Subtype /Widget /FT /Tx /T (n) /V (Maple482) /Rect [9 9 200 40] /DA (/Helv 12 Tf) >>"
    (tmp_path / "form.pdf").write_bytes(
        one_page(b"/Annots [5 0 R]", b"", b"/AcroForm << /Fields [5 0 R] >>", field)
    )
    (index := foveal.Index(tmp_path / "index")).update([tmp_path / "form.pdf"])
    assert found(index, "maple482") == [("form.pdf", 1)]


SPELLINGS = {
    "本公司今年的收入增长了": "公司收入",
    "Müller Café": "muller cafe",
    "nai\u0308ve": "naïve",
    "Min\xb4ac": "Minác",
    "İstanbul Straße": "istanbul strasse",
    "ΟΔΟΣ": "οδός",
    "\u2f08\u2f1d": "人口",
    "매출이": "매출",
    "1,250.00": "1250",
    "достопримечательности": "Достопримечательности",
    "studies": "study",
}


def test_a_word_is_found_however_it_is_spelt_and_before_an_update_ends(papers, tmp_path):
    (index := foveal.Index(tmp_path / "index")).update([papers / "report.pdf"])
    store = Store(tmp_path / "index")
    digest = store.files()[str(papers / "report.pdf")]
    store.add([PageText.of(digest, number, text) for number, text in enumerate(SPELLINGS, 10)])
    for number, query in enumerate(SPELLINGS.values(), 10):
        assert found(index, query) == [("report.pdf", number)], query
    marked = [
        text for text, matches in excerpt("Müller runs 1,250 studies", "study 1250 running muller") if matches
    ]
    assert marked == ["Müller", "runs", "1,250", "studies"]


def test_a_word_that_is_broken_at_a_lines_end_is_found(tmp_path):
    (tmp_path / "a.pdf").write_bytes(text_pdf("A well-\nknown inter-\nnational INV-\n0042 due"))
    (index := foveal.Index(tmp_path / "index")).update([tmp_path / "a.pdf"])
    assert all(index.search(query) for query in ("known", "international", "0042"))


def test_a_scan_with_a_page_number_needs_the_model_and_the_rest_does_not(
    papers, tmp_path, retriever, monkeypatch
):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(text_pdf("Page 1")))
    noise(600, 600).save(scan := io.BytesIO(), "PDF")
    writer.pages[0].merge_transformed_page(pypdf.PdfReader(scan).pages[0], pypdf.Transformation().scale(0.4))
    writer.write(papers / "scan.pdf")
    monkeypatch.setattr(index_models, "DEFAULT_PAGE_MODEL", str(tmp_path / "absent"))
    index = foveal.Index(tmp_path / "index", retriever())
    report = index.update([papers / "scan.pdf", papers / "report.pdf"], text=True, detail="low")
    assert report.pages == 4 and len(report.errors) == 1
    assert "page 1 of" in report.errors[0] and "--convert-model" in report.errors[0]


def test_the_best_looking_page_stays_first_among_pages_that_share_a_word():
    by_text = [foveal.Hit("a", number, 0.15) for number in range(30)]
    assert fused(by_text, [foveal.Hit("chart", 1, 9.0), foveal.Hit("b", 1, 8.0)], 1)[0].path == "chart"


def test_a_deleted_files_words_are_erased(papers, tmp_path):
    def traces():
        files = (path for path in (tmp_path / "index").rglob("*") if path.is_file())
        return [path for path in files if b"anzibar" in path.read_bytes()]

    (index := foveal.Index(tmp_path / "index")).update([papers])
    assert traces()
    (papers / "report.pdf").unlink()
    assert index.update([papers]).dropped == 3
    assert traces() == [] == found(index, "zanzibar")


@pytest.mark.parametrize("first", ["vectors", "text"])
def test_the_other_kind_can_be_added_and_both_rankings_are_fused(papers, tmp_path, retriever, first):
    compiled, alone = foveal.export(retriever(), tmp_path / "col"), tmp_path / "alone"
    foveal.Index(alone, compiled).update([papers], detail="low", max_pixels=4000)
    assert json.loads((alone / "index.json").read_text())["format"] == 1
    index = foveal.Index(tmp_path / "both", compiled)
    if first == "vectors":
        index.update([papers], detail="low", max_pixels=4000)
        index.update([], text=True)
    else:
        foveal.Index(tmp_path / "both").update([papers])
        index.update([], detail="low", max_pixels=4000)
    assert stored(tmp_path / "both") == stored(alone)
    assert index.search("a chart", mode="vector") == foveal.Index(alone).search("a chart")

    # The random retriever ranks the invoices by chance.
    for number in (3, 17, 29):
        for query in ("INV-2026-{:04}", "What is the total of invoice INV-2026-{:04}?"):
            assert found(index, query.format(number))[0] == ("invoices.pdf", number + 1)
    assert found(index, "a chart", mode="vector")[0] in found(index, "a chart")[:2]
    page_html = index.html("INV-2026-0003", index.search("INV-2026-0003", 1))
    assert "<mark>0003</mark>" in page_html and 'class="heat"' in page_html
    with pytest.raises(foveal.RequestError, match="--text"):
        foveal.Index(alone).search("a", mode="hybrid")


def test_mistakes(papers, tmp_path, vlm, llama, retriever):
    with mock.patch.dict(sys.modules, {"lancedb": None}):
        for flags, words in [
            (["-m", vlm], "gives no vectors"),
            (["--convert-model", llama], "reads only text"),
            (["--compact"], "only to a retriever"),
            (["-m", retriever(), "--convert-model", vlm], "Add --text"),
            ([], "foveal[index]"),
        ]:
            assert_refused(cli("index", tmp_path / "index", papers, *flags), words)
    foveal.Index(tmp_path / "index").update([papers / "report.pdf"])
    assert_refused(cli("search", tmp_path / "index", "a", "--mode", "vector"), "no vectors")
    assert_refused(cli("search", tmp_path / "index", " "), "not empty")
    assert_refused(cli("search", tmp_path / "index", "giraffe", "--answer"), "no page to answer from")
