"""What the server does for the page at /: its files, Markdown, progress and the names of files."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from html import escape

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import foveal
from foveal.server import media_work
from foveal.server.page_markdown import markdown_tree
from tests.support.checkpoints import noise
from tests.support.helpers import ROOT
from tests.support.serving import image, pdf, serving, until

PAGE = ROOT / "src" / "foveal" / "server" / "page"
TAGS = re.search(r'TAGS = new Set\("(.*?)"', (PAGE / "markdown.js").read_text("utf-8"))[1].split()
PIECES = [
    *("\n", "\n\n", " ", "*", "**", "`", "```", "~~", "# ", "> ", "- ", "1. ", "|", "|-|-|\n", "word"),
    *("[", "](", ")", "![", "<", ">", "<script>", "javascript:", "&lt;", "\\", "---", "    "),
]


@pytest.fixture(scope="module")
def served(folder):
    with foveal.load(folder, max_batch=1) as model, serving(model, api_key="key", max_queue=0) as server:
        yield server


def html_of(nodes):
    return "".join(
        escape(each)
        if isinstance(each, str)
        else f"<{each['tag']}>{html_of(each['children'])}</{each['tag']}>"
        for each in nodes
    )


def elements(nodes):
    for each in nodes:
        if not isinstance(each, str):
            yield each
            yield from elements(each["children"])


def test_only_the_pages_files_need_no_key(served):
    with httpx.Client(base_url=served.url, trust_env=False) as keyless:
        policy = keyless.get("/").headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        for each in PAGE.iterdir():
            assert keyless.get(f"/page/files/{each.name}").content == each.read_bytes()
        assert keyless.get("/page/files/..%2Fapp.py").status_code == 404
        assert {keyless.get(f"/page/{each}").status_code for each in ("server", "progress/1")} == {401}
        assert keyless.post("/page/markdown", content="a").status_code == 401
    assert served.http.post("/page/markdown", content="a" * 300_000).status_code == 413


def test_progress_and_markdown_are_served_while_the_queue_is_full(served, monkeypatch):
    turns = threading.Semaphore(1)
    monkeypatch.setattr(media_work, "_render", lambda page, name: turns.acquire(timeout=60))
    monkeypatch.setattr(media_work, "_rendered", {})

    def progress(name):
        return served.http.get(f"/page/progress/{name}").json()

    with ThreadPoolExecutor(1) as pool:
        document = pdf(noise(40, 40), noise(40, 40, 1))
        answer = pool.submit(served.chat, document, "What?", extra_headers={"X-Progress-Id": "mine"})
        until(lambda: progress("mine") == {"stage": "rendering", "file": "a.pdf", "share": 0.5})
        assert progress("another") == {"stage": None}
        assert served.http.post("/v1/chat/completions", json={}).status_code == 429
        assert html_of(served.http.post("/page/markdown", content="*é*").json()) == "<p><em>é</em></p>"
        turns.release()
        answer.result()
    until(lambda: progress("mine") == {"stage": None})


@pytest.mark.parametrize(
    ("part", "name"),
    [
        (image("data:image/png;base64,AAAA"), "Attachment 1 (image_url)"),
        (image("data:image/png;name=%C3%A9%2C1.png;base64,AAAA"), "é,1.png"),
        ({"type": "file", "file": {"filename": "a\nb\x1b.pdf", "file_data": "AAAA"}}, "a b .pdf"),
    ],
)
def test_a_message_names_the_file(served, part, name):
    until(lambda: served.http.post("/v1/chat/completions", json={}).status_code == 400)  # the place is free
    with pytest.raises(openai.BadRequestError) as refusal:
        served.chat(part, "What?")
    assert refusal.value.body["message"].startswith(f"{name} is not an image")


def test_markdown_agrees_with_the_parsers_own_html():
    text = "# A\n\n*b* **c** `<d>` &amp;\n\n> e\n\n- f\n  - g\n\n| h | i |\n|-|-|\n| j \\| k | |"
    expected = MarkdownIt("commonmark").enable("table").render(text)
    assert html_of(markdown_tree(text)) == expected.replace("\n", "")


@pytest.mark.parametrize(
    "text",
    [
        "| a |\n|---|\n| b | kept |",
        "> " * 30 + "kept",
        "[1]: kept",
        "<kept>",
        "[a](kept)",
        "*" * 2000 + "kept" + "*" * 2000,
        "![" * 300 + "kept" + "](a)" * 300,
    ],
    ids=lambda text: text[:12],
)
def test_markdown_hides_no_text(text):
    assert "kept" in html_of(markdown_tree(text))


def test_a_list_keeps_the_models_numbers():
    items = [each for each in elements(markdown_tree("2020. a\n2024. b")) if each["tag"] == "li"]
    assert [each["number"] for each in items] == [2020, 2024]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), min_size=10, max_size=40).map("".join))
def test_any_markdown_gives_only_elements_that_the_page_builds(text):
    for each in elements(markdown_tree(text)):
        assert each["tag"] in TAGS and set(each) <= {"tag", "children", "align", "number"}
