"""`foveal convert` on folders: names, resuming, failures and figures."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
import tracemalloc
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

import foveal
from foveal.api import page_model
from foveal.conversion.elements import Region
from foveal.conversion.results import PageResult, Part
from foveal.media.pdfs import Pdf
from tests.support.checkpoints import noise
from tests.support.helpers import FOVEAL, assert_refused, cli
from tests.support.page_models import dictate_pages, number_of, page, tag, text_pdf, width_of


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in" / "deep").mkdir(parents=True)
    (tmp_path / "in" / "report.pdf").write_bytes(text_pdf("one", "two", "three"))
    noise(60, 40).save(tmp_path / "in" / "deep" / "scan.v2.png")
    (tmp_path / "in" / "notes.txt").write_text("not a page")
    return tmp_path


@pytest.fixture
def requests(monkeypatch):
    def answer(request):
        is_pdf = width_of(request) > 1000
        return page(
            tag("text", "page " + "i" * number_of(request) if is_pdf else "wide " * (width_of(request) // 30))
        )

    return dictate_pages(monkeypatch, answer)


@pytest.fixture
def convert(doctags_model):
    return lambda *paths, **options: foveal.convert(paths or "in", "out", model=doctags_model, **options)


def outputs(folder):
    files = (each for each in folder.rglob("*") if each.is_file() and ".foveal" not in each.parts)
    return {each.relative_to(folder).as_posix(): each.read_text(errors="replace") for each in files}


WHOLE = {"report.md": "page i\n\npage ii\n\npage iii\n", "deep/scan.v2.md": "wide wide\n"}


def test_a_folder_and_then_only_what_has_changed(desk, requests, doctags_model, monkeypatch):
    result = cli("convert", "in", "-o", "out", "-m", doctags_model, check=True)
    assert outputs(desk / "out") == WHOLE
    assert (
        result.stdout.startswith("Files: 2. Pages: 4. Read in this run: 4.") and "notes.txt" in result.stderr
    )

    stamp = (desk / "out" / "report.md").stat().st_mtime_ns
    noise(90, 40).save(desk / "in" / "deep" / "scan.v2.png")
    report = json.loads(cli("convert", "in", "-o", "out", "-m", doctags_model, "--json").stdout)
    assert (report["read"], report["outputs"]["in/report.pdf"]) == (1, "out/report.md")
    assert outputs(desk / "out") == WHOLE | {"deep/scan.v2.md": "wide wide wide\n"}
    assert (desk / "out" / "report.md").stat().st_mtime_ns == stamp

    monkeypatch.setattr(page_model, "load_model", None)  # no page is left to read
    (desk / "out" / "report.md").unlink()
    (desk / "in" / "copy.pdf").write_bytes((desk / "in" / "report.pdf").read_bytes())
    for kind in ("markdown", "html", "json", "text"):
        cli("convert", "in", "-o", "out", "-m", doctags_model, "--to", kind, check=True)
    found = outputs(desk / "out")
    assert found["report.md"] == found["copy.md"] == found["report.txt"] == WHOLE["report.md"]
    assert {"report.html", "deep/scan.v2.json"} < found.keys()


def test_a_trial_with_other_settings_loses_no_page(desk, requests, convert, caplog):
    trials = [{"pages": "1"}, {}, {"pages": "1", "detail": "low"}, {"threads": 1}]
    assert [convert(**options).read for options in trials] == [2, 2, 2, 0]
    assert "report.md had 3 pages, and now has only the 1 of --pages" in caplog.text
    assert outputs(desk / "out") == WHOLE
    (desk / "in" / "report.pdf").write_bytes(text_pdf("changed"))
    convert()
    assert b"page iii" not in (desk / "out" / ".foveal" / "conversions.sqlite").read_bytes()


def test_sources_keep_their_outputs_when_they_move_or_go(desk, requests, convert, monkeypatch):
    noise(90, 30).save(desk / "in" / "report.png")
    convert()
    expected = WHOLE | {"report.png.md": "wide wide wide\n"}
    for name in ("in", "out"):
        shutil.copytree(desk / name, desk / "copy" / name)
    monkeypatch.chdir(desk / "copy")
    assert convert().read == 0 and outputs(Path("out")) == expected
    Path("in").rename("moved")
    Path("moved/report.pdf").unlink()
    assert convert("moved").read == 0 and outputs(Path("out")) == expected


def test_one_file_goes_to_standard_output(desk, requests, doctags_model):
    (desk / "locked.pdf").write_bytes(text_pdf("one", "two", "three", password="secret"))
    command = ["convert", "locked.pdf", "-m", doctags_model]
    assert (
        cli(*command, "--password", "secret", "--pages", "3,1", check=True).stdout == "page iii\n\npage i\n"
    )
    assert_refused(cli(*command), "--password")
    assert_refused(cli(*command, "--password", "secret", "--pages", "2-4"), "no page 4")
    assert sorted(each.name for each in desk.iterdir()) == ["in", "locked.pdf"]


def test_among_several_files_a_range_ends_where_each_does(desk, requests, convert):
    assert not convert(pages="1-2").errors
    assert outputs(desk / "out") == WHOLE | {"report.md": "page i\n\npage ii\n"}
    report = convert(pages="3-9")
    assert (list(report.outputs), report.errors) == (["in/report.pdf"], [])


def test_mistakes_are_refused_before_the_extra_is_asked_for(desk, doctags_model, llama, retriever):
    (desk / "empty").mkdir()
    for arguments, words in [
        (["in"], "Add -o DIR"),
        (["typo.pdf"], "does not exist"),
        (["empty", "-o", "out"], "no PDF or image"),
        (["in", "-o", "in/notes.txt"], "not a directory"),
        (["in/notes.txt"], "not a PDF or an image"),
        (["in/report.pdf", "--json"], "--to json"),
        (["in/report.pdf", "-m", llama], "reads only text"),
        (["in/report.pdf", "-m", retriever()], "is a retriever"),
        (["in/report.pdf"], "foveal[convert]"),
    ]:
        with mock.patch.dict(sys.modules, {"foveal.conversion.outputs": None}):
            assert_refused(cli("convert", "-m", doctags_model, *arguments), words)
    assert not (desk / "out").exists()


def test_two_sources_never_share_an_output(desk, requests, convert):
    for seed, name in enumerate(
        ["x/a.png", "x/a.jpg", "x/A.tif", "y/a.png", "z/a.png", "x/b.png", "x/b.md/c.png"]
    ):
        (desk / name).parent.mkdir(exist_ok=True)
        noise(30 * (seed + 1), 30, seed).save(desk / name)
    first = convert("x", "y", "x/a.png").outputs
    later = convert("z", "y", "x").outputs
    assert first.items() < later.items()
    assert len({name.lower() for name in later.values()}) == len(later) == 7
    for source, output in later.items():
        assert (desk / output).read_text().count("wide") == Image.open(desk / source).width // 30


def test_no_name_leads_out_of_the_directory(desk, monkeypatch, convert):
    dictate_pages(monkeypatch, lambda request: page(tag("picture", tag("caption", "../../x"))))
    names = [
        "...png",
        "javascript:a(1) <b>.png",
        "..\\..\\x.png",
        os.fsdecode(b"\xff.png"),
        "é" * 120 + ".png",
    ]
    for name in names:
        noise(40, 40).save(desk / "in" / name, "PNG")
    (desk / "out").mkdir()
    (desk / "out" / "...html").symlink_to(desk / "in" / "notes.txt")
    before = {each: each.read_bytes() for each in (desk / "in").rglob("*.*")}
    report = convert(*(f"in/deep/../{name}" for name in names), to="html")
    assert not report.errors and len(report.outputs) == len(names)
    assert {each: each.read_bytes() for each in (desk / "in").rglob("*.*")} == before
    assert sorted(each.name for each in desk.iterdir()) == ["in", "out"]
    assert not any('src="javascript:' in text for text in outputs(desk / "out").values())


def test_a_file_that_a_user_wrote_or_edited_is_never_lost(desk, requests, convert):
    (desk / "out").mkdir()
    (desk / "out" / "report.md").write_text("my notes")
    convert()
    (desk / "out" / "report.md").write_text("my corrections")
    convert()
    assert outputs(desk / "out") == WHOLE | {"report.md": "my corrections", "report.md.previous": "my notes"}
    (desk / "in" / "report.pdf").write_bytes(text_pdf("changed"))
    convert()
    found = outputs(desk / "out")
    assert (found["report.md"], found["report.md.previous.2"]) == ("page i\n", "my corrections")


def test_figures_are_cut_out_linked_and_not_taken_for_sources(desk, monkeypatch, doctags_model):
    dictate_pages(monkeypatch, lambda request: page(tag("picture", "", 250, 0, 500, 250)))
    for seed in (1, 1, 2):
        (source := noise(60, 40, seed)).save(desk / "in" / "deep" / "scan.v2.png")
        assert len(foveal.convert("in/deep", "in/deep", model=doctags_model).outputs) == 1
        (figure,) = (desk / "in" / "deep" / "scan.v2_figures").iterdir()
        assert (
            desk / "in" / "deep" / "scan.v2.md"
        ).read_text() == f"![Image](scan.v2_figures/{figure.name})\n"
        assert Image.open(figure).tobytes() == source.crop((30, 0, 60, 20)).tobytes()
        if seed == 1:
            figure.unlink()  # the next run restores it


def test_a_bad_page_is_marked_listed_and_tried_again(desk, requests, doctags_model, monkeypatch):
    (desk / "in" / "broken.pdf").write_bytes(b"%PDF-1.7 and no more")
    render, command = Pdf._render, ["convert", "in", "-o", "out", "-m", doctags_model]

    def failing(pdf, index, scale):
        if index == 1:
            raise foveal.MediaError("It took too long.")
        return render(pdf, index, scale)

    with mock.patch.object(Pdf, "_render", failing):
        result = cli(*command)
    assert result.returncode == 1
    broken, slow = result.stderr.splitlines()[-2:]
    assert (
        "broken.pdf is a damaged PDF" in broken
        and slow == "Failed: Page 2 of in/report.pdf: It took too long."
    )
    marked = "page i\n\n[Page 2 could not be converted. It took too long.]\n\npage iii\n"
    assert outputs(desk / "out") == WHOLE | {"report.md": marked}
    (desk / "in" / "broken.pdf").unlink()
    assert "Read in this run: 1." in cli(*command, check=True).stdout
    assert outputs(desk / "out") == WHOLE


def test_a_killed_run_goes_on_from_its_last_page(desk, doctags_model):
    """Nothing is dictated here, so the random model writes until its context is full."""
    noise(40, 40).save("long.tif", append_images=[noise(40, 40, seed) for seed in range(1, 12)])
    options = {"model": doctags_model, "to": "text", "context": 160, "max_batch": 1, "threads": 1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]

    def stored():
        try:
            with closing(
                sqlite3.connect("file:out/.foveal/conversions.sqlite?mode=ro", uri=True)
            ) as database:
                return database.execute("SELECT count(*) FROM pages").fetchone()[0]
        except sqlite3.OperationalError:
            return 0

    with subprocess.Popen([*FOVEAL, "convert", "long.tif", "-o", "out", *flags]) as process:
        while process.poll() is None and (finished := stored()) < 3:
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert outputs(desk / "out") == {}
    assert 0 < foveal.convert("long.tif", "out", **options).read <= 12 - finished
    assert (desk / "out" / "long.txt").read_bytes().decode() == foveal.convert("long.tif", **options).text


@pytest.mark.parametrize("kind", ["markdown", "json"])
def test_memory_does_not_follow_the_number_of_pages(desk, convert, monkeypatch, kind):
    def read(model, pages, **settings):
        text = page(tag("text", "word " * 8000))
        return (
            PageResult(each.digest, each.number, "doctags", (9, 9), [Part(Region(), text)]) for each in pages
        )

    monkeypatch.setattr(page_model, "_read", read)
    noise(4, 4).save("long.tif", append_images=[noise(4, 4)] * 99)
    peaks = []
    for pages in ("1", "1-10", "1-100"):
        tracemalloc.start()
        convert("long.tif", to=kind, pages=pages)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 0.25 * 90 * 40_000  # a quarter of the further pages' text
