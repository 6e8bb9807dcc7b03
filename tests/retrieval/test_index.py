"""`foveal index` and `foveal search`, from files to hits."""

import base64
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import foveal
from foveal.api import pages as index_pages
from foveal.media import documents as reopening
from foveal.media.documents import Document
from foveal.prompt.inputs import Framing
from foveal.prompt.messages import read_medium
from foveal.retrieval import survey
from tests.support.checkpoints import copy, edit_json, noise
from tests.support.helpers import FOVEAL, assert_refused, cli, cli_process
from tests.support.indexes import stored, write_documents
from tests.support.pdf_files import one_page
from tests.support.retriever_checkpoints import engine_layout

QUERY = "total revenue"
HOSTILE = "a' OR '1'='1\" <img src=x onerror=alert(1)> %_ #? {{ 7 * 7 }} 한글"


def time_out():
    raise foveal.MediaError("It took too long.")


def places(hits):
    return [(Path(hit.path).name, hit.page) for hit in hits]


@pytest.fixture(scope="module")
def compiled(retriever, tmp_path_factory):
    return foveal.export(retriever(), tmp_path_factory.mktemp("col"), precision="f32")


@pytest.fixture(scope="module")
def col(compiled):
    return foveal.load(compiled)


@pytest.fixture
def documents(tmp_path):
    return write_documents(tmp_path / "documents")


@pytest.fixture
def index(col, documents, tmp_path):
    with foveal.Index(tmp_path / "index", col) as index:
        assert index.update([documents]) == foveal.IndexReport(4, 7, 7, 0, [])
        yield index


def test_hits_are_the_pages_that_maxsim_ranks_first(index, col, documents):
    files = ["report.PDF", "deep/fax.tif", "deep/scan", "photo.jpg"]
    pages = {
        (str(documents / name), number): vectors
        for name in files
        for number, vectors in enumerate(col.embed_pages([documents / name]), 1)
    }
    scores = dict(zip(pages, foveal.maxsim(col.embed_queries([QUERY]), pages.values())[0], strict=True))
    hits = index.search(QUERY, k=99)
    assert [(hit.path, hit.page) for hit in hits] == sorted(scores, key=scores.get, reverse=True)
    assert [hit.score for hit in hits] == pytest.approx(sorted(scores.values(), reverse=True), abs=2e-3)
    assert index.search(QUERY, k=2) == hits[:2]


def test_only_new_content_is_embedded_and_what_is_deleted_never_returns(index, col, documents, tmp_path):
    assert index.update([documents, documents / "photo.jpg"]) == foveal.IndexReport(4, 7, 0, 0, [])
    (documents / "report.PDF").rename(documents / "deep" / "moved.pdf")
    shutil.copy(documents / "photo.jpg", documents / "twin.jpg")
    (documents / "deep" / "loop").symlink_to(documents)
    assert index.update([documents]) == foveal.IndexReport(5, 8, 0, 0, [])

    (documents / "deep" / "fax.tif").unlink()
    (documents / "photo.jpg").unlink()
    before = (scan := documents / "deep" / "scan").stat()
    noise(70, 70, 9).save(scan, "PNG")
    os.utime(scan, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert index.update([documents]) == foveal.IndexReport(3, 5, 1, 3, [])
    foveal.Index(tmp_path / "fresh", col).update([documents])
    assert stored(tmp_path / "index") == stored(tmp_path / "fresh")
    assert foveal.Index(tmp_path / "index").search(QUERY, 9) == index.search(QUERY, 9)
    assert {name for name, _ in places(index.search(QUERY, 9))} == {"moved.pdf", "scan", "twin.jpg"}


def test_other_paths_stay_until_they_are_known_to_be_gone(index, documents, tmp_path, caplog):
    noise(40, 40, 8).save(more := tmp_path / "more.png")
    assert index.update([more]).pages == 8
    documents.rename(tmp_path / "unplugged")
    assert index.update([more]).pages == 8
    assert "cannot be found: 4" in caplog.text
    assert "does not exist" in index.html(QUERY, index.search(QUERY, 8))
    with pytest.raises(foveal.MediaError, match="--drop-missing"):
        index.update([documents])
    documents.mkdir()  # as a mount point stays
    assert index.update([more]).pages == 8
    assert index.update([], drop_missing=True) == foveal.IndexReport(1, 1, 0, 7, [])
    more.unlink()
    assert index.update([more]).pages == 0
    assert index.search(QUERY) == []
    assert index.update([tmp_path / "unplugged"], max_pixels=5000).pages == 7  # an empty index is not bound


def test_an_unreadable_file_is_reported_and_the_rest_go_on(col, documents, tmp_path):
    (documents / "empty.pdf").touch()
    (documents / "cut.pdf").write_bytes((documents / "report.PDF").read_bytes()[:200])
    (documents / "cut.jpg").write_bytes((documents / "photo.jpg").read_bytes()[:1500])
    (documents / "link.png").symlink_to("nowhere")
    os.mkfifo(documents / "pipe.pdf")
    noise(30, 30, 8).save(documents / "thin.tif", append_images=[noise(900, 2)])
    report = foveal.Index(documents / "inside", col).update([documents, documents / "notes.txt"])
    assert (report.files, report.pages) == (5, 8)
    names = ["empty.pdf", "cut.pdf", "cut.jpg", "link.png", "pipe.pdf", "notes.txt", "Page 2 of"]
    assert [sum(name in error for error in report.errors) for name in names] == [1] * len(report.errors)
    again = foveal.Index(documents / "inside", col).update([documents])
    assert (again.pages, again.added, len(again.errors)) == (8, 0, 6)


def test_a_page_that_cannot_be_rendered_is_reported_and_retried(compiled, documents, tmp_path, monkeypatch):
    def page(document, at, usual=Document.page):
        return replace(usual(document, at), decode=time_out) if at == 1 else usual(document, at)

    index = foveal.Index(tmp_path / "index", compiled)  # `col` has these pages in its cache
    with monkeypatch.context() as patches:
        patches.setattr(Document, "page", page)
        report = index.update([documents])
    assert (report.files, report.pages) == (4, 5)
    assert report.errors == [
        f"Page 2 of {documents / name}: It took too long." for name in ("report.PDF", "deep/fax.tif")
    ]
    assert index.update([documents]) == foveal.IndexReport(4, 7, 2, 0, [])


@pytest.mark.parametrize("opener", [survey, reopening], ids=["while listing", "while embedding"])
def test_a_file_that_times_out_is_reported_and_keeps_its_pages(opener, index, documents, monkeypatch):
    def opened(path, *others, usual=opener.open_document):
        return time_out() if path.suffix.lower() == ".pdf" else usual(path, *others)

    noise(50, 50, 8).save(documents / "a.pdf")
    noise(50, 50, 9).save(documents / "b.png")
    monkeypatch.setattr(opener, "open_document", opened)
    errors = ["It took too long."] * (2 if opener is survey else 1)  # the survey opens report.PDF too
    assert index.update([documents]) == foveal.IndexReport(5, 8, 1, 0, errors)


def test_links_lead_to_each_file_once(index, documents, tmp_path):
    documents.rename(moved := tmp_path / "big disk")
    documents.symlink_to(moved)
    for name, target in [("outer", tmp_path / "elsewhere"), ("current", moved / ".store")]:
        target.mkdir()
        noise(30, 30, len(name)).save(target / "a.png")
        (moved / name).symlink_to(target)
    assert index.update([documents]) == foveal.IndexReport(6, 9, 2, 0, [])
    assert index.update([documents / "outer"]) == foveal.IndexReport(6, 9, 0, 0, [])


def test_what_only_looks_like_a_document_is_left_out(index, documents):
    shutil.make_archive(documents / "bundle", "tar", documents, "report.PDF")
    (documents / "cars.txt").write_text("BMW and others, with a note on %PDF-1.7 files and so on and so on")
    (documents / "cropped.pdf").write_bytes(one_page(b"/CropBox [700 900 800 990]"))
    report = index.update([documents])
    assert report.pages == 7 and ["cropped to nothing" in each for each in report.errors] == [True]


def test_a_file_that_is_closed_for_now_keeps_its_pages(index, documents, monkeypatch):
    def refusing(path, *mode, opened=Path.open, **options):
        if path.name == "report.PDF":
            raise PermissionError(13, "Permission denied")
        return opened(path, *mode, **options)

    monkeypatch.setattr(Path, "open", refusing)
    report = index.update([documents])
    assert (report.pages, report.dropped, len(report.errors)) == (7, 0, 1)


def test_an_open_index_notices_that_it_was_made_anew(index, col, documents, tmp_path):
    index.search(QUERY)
    shutil.rmtree(tmp_path / "index")
    foveal.Index(tmp_path / "index", col).update([documents / "deep"])
    assert {name for name, _ in places(index.search(QUERY))} == {"fax.tif", "scan"}


def test_a_file_that_changes_midway_is_not_stored_under_its_old_content(col, tmp_path, monkeypatch):
    noise(90, 120).save(path := tmp_path / "a.pdf", append_images=[noise(120, 90, 1)])
    of = index_pages.Page.of
    monkeypatch.setattr(
        index_pages.Page, "of", lambda *page: noise(9, 9).save(path, append=True) or of(*page)
    )
    (error,) = foveal.Index(tmp_path / "index", col).update([path]).errors
    assert "changed while it was being read" in error


def test_the_index_keeps_to_its_model_and_settings(index, retriever, qwen, compiled, documents, tmp_path):
    place, before = tmp_path / "index", stored(tmp_path / "index")
    other = engine_layout(qwen("qwen2_vl"), tmp_path / "other", seed=1)
    settings = copy(retriever(), tmp_path / "colours") / "processor_config.json"
    images = json.loads(settings.read_text())["image_processor"]
    edit_json(settings, image_processor=images | {"image_mean": [0.1] * 3})
    for call, words in [
        (lambda: foveal.Index(place, other).update([documents]), "differs in its weights"),
        (lambda: foveal.Index(place, other).search(QUERY), "differs in its weights"),
        (lambda: foveal.Index(place, tmp_path / "colours").search(QUERY), "differs in its preprocessing"),
        (lambda: foveal.Index(place, precision="int8").update([]), "precision f32, not int8"),
        (lambda: index.update([documents], compact=True), "compact False, not True"),
        (lambda: index.update([documents], max_pixels=5000), "max_pixels None, not 5000"),
        (lambda: index.update([tmp_path / "typo"]), "typo does not exist"),
        (lambda: index.update(str(documents)), "Wrap a single item in a list"),
        (lambda: index.search(QUERY, k=0), "from 1 up"),
        (lambda: foveal.Index(documents, compiled).update([place]), "is not an index"),
        (lambda: foveal.Index(tmp_path / "new").search(QUERY), "There is no index"),
        (lambda: foveal.Index(tmp_path / "new", compiled).update([documents], max_pixels=9), "at least"),
        (lambda: foveal.Index(tmp_path / "new", qwen("qwen2_vl")).update([documents]), "gives no vectors"),
    ]:
        with pytest.raises(foveal.FovealError, match=words):
            call()
    assert stored(place) == before
    # The checkpoint is the same model as its folder, and a query can have another precision.
    assert foveal.Index(place, retriever()).search(QUERY) == index.search(QUERY)
    assert len(foveal.Index(place, retriever(), precision="int8").search(QUERY)) == 5

    shutil.rmtree(place / "pages.lance" / "data")
    with pytest.raises(foveal.FovealError, match="Cannot use the index"):
        foveal.Index(place).search(QUERY)
    edit_json(place / "index.json", format=99)
    with pytest.raises(foveal.FovealError, match="Upgrade Foveal"):
        index.search(QUERY)


def test_an_index_keeps_the_prompts_that_it_recorded(index, retriever, documents, tmp_path, caplog):
    """The new page prompt moves the picture's tokens, which a heat map must find."""
    page = "Describe the image.<|vision_start|><|image_pad|><|vision_end|>"
    checkpoint = copy(retriever(), tmp_path / "reworded")
    edit_json(checkpoint / "processor_config.json", query_prefix="", visual_prompt_prefix=page)
    reworded = foveal.load(checkpoint, precision="f32")
    same = foveal.Index(copy(tmp_path / "index", tmp_path / "same"), reworded)
    noise(64, 64, 8).save(documents / "new.png")
    assert same.update([documents]) == index.update([documents]) == foveal.IndexReport(5, 8, 1, 0, [])
    assert caplog.text.count("The index keeps using the old ones") == 1
    assert stored(tmp_path / "same") == stored(tmp_path / "index")
    hits = index.search(QUERY, 8)
    assert same.search(QUERY, 8) == hits
    assert same.html(QUERY, hits) == index.html(QUERY, hits)

    (fresh := foveal.Index(tmp_path / "fresh", reworded)).update([documents])
    assert {hit.score for hit in fresh.search(QUERY, 8)}.isdisjoint(hit.score for hit in hits)


def test_a_page_that_is_now_drawn_at_another_size_gets_no_heat_map(index, monkeypatch):
    """As when a later release corrects the shape of a fax's pixels."""
    hits = index.search(QUERY, 1)
    monkeypatch.setattr(Document, "page", lambda *_: read_medium(noise(200, 200)))
    assert "rendered at another size" in Parsed(index.html(QUERY, hits)).text


def test_a_models_video_settings_do_not_bind_an_index(index, tmp_path):
    hits, path = index.search(QUERY), tmp_path / "index" / "index.json"
    inputs = json.loads(path.read_text())["inputs"]
    inputs["video"]["max_pixels"] += 1
    edit_json(path, inputs=inputs)
    assert index.search(QUERY) == hits


KILLED_AT_THE_FOURTH_PAGE = """
import os, signal, sys, foveal
from foveal.retrieval import store, update
update._COMMIT_EVERY_PAGES, add, left = 1, store.Store.add, iter([1] * 3)
store.Store.add = lambda *given: add(*given) if next(left, 0) else os.kill(os.getpid(), signal.SIGKILL)
foveal.Index(sys.argv[1], sys.argv[2]).update(sys.argv[3:])
"""


def test_a_killed_update_goes_on_where_it_was(index, col, compiled, documents, tmp_path, caplog):
    command = [sys.executable, "-c", KILLED_AT_THE_FOURTH_PAGE, tmp_path / "killed", compiled, documents]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    killed = foveal.Index(tmp_path / "killed", col)
    assert len(killed.search(QUERY, 9)) == 3
    assert "may lack some pages" in caplog.text
    assert killed.update([documents / "photo.jpg"]).added == 4
    assert stored(tmp_path / "killed") == stored(tmp_path / "index")


def test_two_commands_at_once_then_a_search(index, compiled, folder, documents, tmp_path):
    both = tmp_path / HOSTILE
    commands = [
        subprocess.Popen([*FOVEAL, "index", both, *paths, "-m", compiled, "--json"], stdout=subprocess.PIPE)
        for paths in ([documents], [documents / "deep", documents / "report.PDF"])
    ]
    assert sum(json.loads(each.communicate()[0])["added"] for each in commands) == 7
    assert stored(both) == stored(tmp_path / "index")

    result = cli_process("search", both, QUERY, "-k", 3, "--json", "--html", tmp_path / "out.html")
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout) == [vars(hit) for hit in index.search(QUERY, 3)]
    assert (tmp_path / "out.html").read_text() == index.html(QUERY, index.search(QUERY, 3))

    result = cli("search", both, QUERY, "--answer-model", folder, "--answer-pages", 2, "--max-tokens", 5)
    hits = index.search(QUERY, 2)
    answer = index.answer(QUERY, hits, foveal.load(folder), max_tokens=5)
    sources = "".join(f"[{number}] {hit.path}, page {hit.page}\n" for number, hit in enumerate(hits, 1))
    assert result.stdout == f"{answer.text}\n\n{sources}"
    assert_refused(cli("search", tmp_path / "absent", QUERY), "There is no index")


def test_the_answering_model_sees_the_pages_that_are_cited(index, model, documents):
    hits = [hit for hit in index.search(QUERY, 9) if Path(hit.path).name in ("scan", "photo.jpg")]
    seen = []
    model.generate = lambda messages, **options: seen.extend(messages[0]["content"])
    index.answer(QUERY, hits, model)
    pictures = [part["image"].digest for part in seen if "image" in part]
    assert pictures == [read_medium(hit.path).digest for hit in hits]
    assert seen[-1]["text"].endswith(QUERY)
    noise(70, 70, 9).save(documents / "deep" / "scan", "PNG")
    with pytest.raises(foveal.MediaError, match="has changed since"):
        index.answer(QUERY, hits, model)


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("compact", [False, True])
def test_names_and_queries_stay_text(compact, col, documents, tmp_path):
    names = [f"{HOSTILE}.png", os.fsdecode(b"caf\xe9\n.png")]
    for seed, name in enumerate(names):
        noise(60, 60, 10 + seed).save(documents / name)
    index = foveal.Index(tmp_path / "index", col)
    assert index.update([documents], compact=compact).pages == 9
    hits = index.search(query := f"</title></h1><script>{HOSTILE}", 9)
    assert {name for name, _ in places(hits)} >= set(names)
    page = Parsed(index.html(query, hits, answer=query).encode().decode())
    assert page.text.count(query) == 3 and names[0] in page.text
    assert [tag for tag, _ in page.tags if tag in ("img", "script")] == ["img"] * 18
    assert all(each["src"].startswith("data:image/") for tag, each in page.tags if tag == "img")
    (documents / names[0]).unlink()
    assert index.update([documents]) == foveal.IndexReport(5, 8, 0, 1, [])


@pytest.mark.parametrize("kind", ["qwen2_vl", "idefics3"])
def test_the_heat_lies_over_the_part_that_matched(kind, retriever, tmp_path, monkeypatch):
    """The query is made to be the vector of the token whose features a mark on the page changes most."""
    model, plain = foveal.load(retriever(kind), precision="f32"), Image.new("RGB", (224, 112), "grey")
    (marked := plain.copy()).paste(noise(20, 20), (144, 60))
    marked.save(tmp_path / "page.png")
    before, after = (model.encode(each).embeddings for each in (plain, marked))
    (span,) = model._embedder.page_prompt(read_medium(marked), Framing()).spans
    tiles = model._embedder.inputs.token_map(span.layout.outline).size
    row = span.rows[np.linalg.norm(after - before, axis=1)[:tiles].argmax()]
    (index := foveal.Index(tmp_path / "index", model)).update([tmp_path / "page.png"])
    heat, vector = index_pages.heat, model.embed_pages([marked])[0][[row]]
    monkeypatch.setattr(index_pages, "heat", lambda query, places: heat(vector, places))
    tags = Parsed(index.html(QUERY, index.search(QUERY))).tags
    (url,) = [each["src"] for _, each in tags if each.get("class") == "heat"]
    glow = np.asarray(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))))[..., 3]
    place = np.unravel_index(glow.argmax(), glow.shape)
    assert place == (int(70 / 112 * glow.shape[0]), int(154 / 224 * glow.shape[1]))

    prompt = model._embedder.query_prompt(QUERY)
    typed = prompt.token_ids[model._embedder.typed_part(prompt)]
    assert model._prompts.tokenizer.decode(typed, controls=True).strip() == QUERY
