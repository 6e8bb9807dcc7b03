"""An index of the pages' text, alone and beside a retriever's vectors."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
from lxml import html

import foveal
from foveal.api import page_reading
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
    monkeypatch.setattr(page_reading, "load_model", None)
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
    assert len(requests) == 1
    printed = cli("search", tmp_path / "index", "R-77", "--answer-model", vlm, "--json", check=True).stdout
    assert json.loads(printed)["cited"][0]["path"] == str(papers / "scan.pdf")


def test_a_filled_form_is_found_by_its_value(tmp_path):
    field = b"<< /Subtype /Widget /FT /Tx /T (n) /V (Maple482) /Rect [9 9 200 40] /DA (/Helv 12 Tf) >>"
    (tmp_path / "form.pdf").write_bytes(
        one_page(b"/Annots [5 0 R]", b"", b"/AcroForm << /Fields [5 0 R] >>", field)
    )
    (index := foveal.Index(tmp_path / "index")).update([tmp_path / "form.pdf"])
    assert found(index, "maple482") == [("form.pdf", 1)]


def test_scripts_without_spaces_and_pages_of_an_unfinished_update_are_found(papers, tmp_path):
    (index := foveal.Index(tmp_path / "index")).update([papers / "report.pdf"])
    store = Store(tmp_path / "index")
    store.add([PageText(store.files()[str(papers / "report.pdf")], 9, "本公司今年的收入增长了 Café")])
    assert found(index, "收入") == found(index, "cafe") == [("report.pdf", 9)]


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
        assert found(index, f"INV-2026-{number:04}")[0] == ("invoices.pdf", number + 1)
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
            (["--compact"], "for a retriever"),
            (["-m", retriever(), "--convert-model", vlm], "Add --text"),
            ([], "foveal[index]"),
        ]:
            assert_refused(cli("index", tmp_path / "index", papers, *flags), words)
    foveal.Index(tmp_path / "index").update([papers / "report.pdf"])
    assert_refused(cli("search", tmp_path / "index", "a", "--mode", "vector"), "no vectors")
    assert_refused(cli("search", tmp_path / "index", " "), "not empty")
    assert_refused(cli("search", tmp_path / "index", "giraffe", "--answer"), "no page to answer from")
