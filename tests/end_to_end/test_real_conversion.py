"""`foveal convert` and the text index with granite-docling's published weights. A page takes many seconds."""

import re

import pytest

import foveal
from benchmarks.generated_pages import known_page
from foveal.options import DEFAULT_PAGE_MODEL
from tests.support.helpers import ROOT

pytestmark = pytest.mark.proof


@pytest.fixture(scope="module")
def granite():
    return foveal.load(DEFAULT_PAGE_MODEL, threads=2)


@pytest.mark.parametrize("seed", [101, 102])
@pytest.mark.parametrize("scanned", [False, True])
def test_a_known_page_comes_out_exactly(granite, seed, scanned, tmp_path):
    known, path = known_page(seed), tmp_path / "page.pdf"
    if scanned:
        known.scan(seed=seed).save(path, resolution=150)
    else:
        path.write_bytes(known.pdf())
    report = foveal.convert(path, model=granite)
    heading, sentence, table = report.text.strip().split("\n\n")
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    assert (heading, sentence, [header, *rows]) == (f"## {known.heading}", known.sentence, known.rows)
    assert not report.errors and not any(each.unmatched_numbers for each in report.doubts)


def test_the_readme_shows_what_its_page_gives(granite):
    shown = re.search(r"<td>\n\n```\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    assert foveal.convert(ROOT / "examples" / "page.pdf", model=granite).text == shown


def test_a_scan_is_found_by_a_number_in_its_table(granite, tmp_path):
    (scanned := known_page(103)).scan().save(tmp_path / "scan.jpg")
    (tmp_path / "other.pdf").write_bytes(known_page(104).pdf())
    index = foveal.Index(tmp_path / "index")
    index.update([tmp_path], convert_model=granite)
    assert index.search(scanned.rows[2][1])[0].path == str(tmp_path / "scan.jpg")
