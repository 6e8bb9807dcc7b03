"""The page at /, in headless Chromium."""

import io
import re
import threading
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import pillow_heif
import pypdf
import pytest
from playwright.sync_api import expect
from transformers import AutoTokenizer

import foveal
from foveal.frontend import generation
from foveal.server import contents, protocol
from tests.support.browsing import CHROMIUM, Tab, chromium
from tests.support.checkpoints import noise
from tests.support.dictation import dictate
from tests.support.films import write_film
from tests.support.picture_files import saved
from tests.support.serving import data_url, in_thread, server_process, serving
from tests.support.stand_in_proxy import proxy_to

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

DROP = """data => {
    const dataTransfer = new DataTransfer(), bytes = Uint8Array.from(atob(data), each => each.charCodeAt(0));
    dataTransfer.items.add(new File([bytes], "<b>a.png", {type: "image/png"}));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""
PNG = saved(noise(60, 40))


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def served(folder):
    with foveal.load(folder) as model, serving(model) as server:
        yield server


@pytest.fixture
def blank_tab(browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        yield (tab := Tab(context.new_page()))
    assert tab.faults == []
    assert [each.url for each in tab.requests if not each.url.removeprefix("blob:").startswith(tab.url)] == []


@pytest.fixture
def tab(blank_tab, served):
    blank_tab.open(served.url)
    return blank_tab


@pytest.fixture
def say(monkeypatch, vlm):
    """Sets the model's answer. With `pause_at`, the model waits before that token for the returned event."""
    tokenizer, go_on = AutoTokenizer.from_pretrained(vlm), threading.Event()

    def say(text, pause_at=None):
        dictate(monkeypatch, tokenizer, text)
        dictated = generation.Sampler

        def sampler(*arguments):
            choose, places = dictated(*arguments), iter(range(10_000))

            def after_the_pause(logits):
                if next(places) == pause_at:
                    go_on.wait(60)
                return choose(logits)

            return after_the_pause

        monkeypatch.setattr(generation, "Sampler", sampler)
        return go_on

    yield say
    go_on.set()


@pytest.fixture
def received(monkeypatch):
    """The messages of each chat request that reaches the server."""
    chats, parse = [], protocol.parse

    def noting(kind, body):
        chats.append((request := parse(kind, body)).messages)
        return request

    monkeypatch.setattr(protocol, "parse", noting)
    return chats


def texts(messages):
    return [getattr(part, "text", "FILE") for message in messages for part in message.content]


def file(name, data=PNG, kind="image/png"):
    return {"name": name, "mimeType": kind, "buffer": data}


def pdf_of(count, side=40):
    pages = [noise(side, side, seed) for seed in range(count)]
    return saved(pages[0], "PDF", save_all=True, append_images=pages[1:])


def test_a_wrong_key_then_a_dropped_picture_and_the_timings(blank_tab, folder):
    tab, page, picture, question = blank_tab, blank_tab.page, noise(60, 40), "<img src=x> What is it?"
    with foveal.load(folder, context=256) as model, ExitStack() as stack:
        expected = model.generate(question, [picture], max_tokens=256)
        url = stack.enter_context(in_thread(foveal.create_app(model, api_key="sésame")))
        tab.open(url)
        key = page.get_by_label("API key")
        key.fill("wrong ключ")
        key.press("Enter")
        expect(key).to_have_accessible_description("This key is wrong.")
        expect(key).to_have_attribute("aria-invalid", "true")
        key.fill("sésame")
        key.press("Tab")
        expect(key).to_have_accessible_description("The key is accepted.")
        expect(page.locator("#model")).to_have_text(model._manifest.source)

        page.evaluate(DROP, data_url(picture).split(",")[1])
        tab.box.fill(question)
        tab.box.press("Enter")
        tab.answered()
        timings = page.locator(".assistant small")
        expect(timings).to_contain_text(f"{expected.prompt_tokens} prompt tokens")
        expect(timings).to_contain_text(f"{len(expected.token_ids)} tokens at")
        assert page.locator(".user p").text_content() == question
        expect(page.locator(".user img")).to_have_js_property("naturalWidth", 60)
        tab.button("Copy").click()
        expect(tab.button("Copied")).to_be_visible()
        assert page.evaluate("navigator.clipboard.readText()") == expected.text


def test_markdown_is_formatted_and_can_neither_run_nor_fetch(tab, say):
    here = tab.url
    hostile = f'<img src="{here}/a" onerror="document.title=1"><script>document.title=1</script>'
    say(f"| A | B |\n|---|--:|\n| **x** | 2 |\n\n{hostile}\n\n![i]({here}/b) [j](javascript:alert(1))")
    tab.attach(file('<img src=c onerror="document.title=1">.png'))
    tab.send("Go")
    tab.answered()
    expect(tab.answer.locator("p")).to_have_text([hostile, f"i ({here}/b) [j](javascript:alert(1))"])
    expect(tab.answer.get_by_role("cell")).to_have_text(["x", "2"])
    expect(tab.answer.get_by_role("cell").last).to_have_css("text-align", "right")
    expect(tab.answer.locator("td strong")).to_have_text("x")
    assert tab.answer.locator("a, img, script").count() == 0 and tab.page.title() == "Foveal"
    paths = [urlsplit(each.url).path for each in tab.requests if not each.url.startswith("blob:")]
    assert [each for each in paths if not re.match("/$|/page/|/v1/", each)] == []


@pytest.mark.proof
def test_a_stopped_server_and_sending_again(blank_tab, folder):
    tab = blank_tab
    with server_process("-m", folder) as server:
        tab.open(server.url)
        expect(tab.page.locator("#model")).not_to_be_empty()
    tab.send("Hello")
    expect(tab.alert).to_have_text("The server cannot be reached. Check that it is running.")
    with server_process("-m", folder, "--port", urlsplit(tab.url).port):
        tab.button("Send again").click()
        tab.answered()
    expect(tab.page.locator(".user p")).to_have_text(["Hello"])
    expect(tab.alert).to_have_count(0)


@pytest.mark.proof
def test_a_connection_that_ends_during_an_answer(blank_tab, served, say, received):
    tab, go_on = blank_tab, say("One two three four five six", pause_at=5)
    with proxy_to(served.url) as proxy:
        tab.open(proxy.url)
        tab.send("Count")
        expect(tab.answer).to_contain_text("One")
        proxy.cut()
        expect(tab.alert).to_contain_text("lost before the answer was complete")
        expect(tab.answer).to_contain_text("One")
        go_on.set()
        tab.button("Send again").click()
        tab.answered()
        expect(tab.page.locator(".answer")).to_have_text(["One two three four five six"])
    assert list(map(texts, received)) == [["Count"], ["Count"]]


@pytest.mark.proof
@pytest.mark.parametrize("failing", [(b"POST",), (b"GET", b"POST")])
def test_a_proxys_502(blank_tab, served, say, failing):
    tab, _ = blank_tab, say("Yes")
    with proxy_to(served.url) as proxy:
        tab.open(proxy.url)
        expect(tab.page.locator("#model")).not_to_be_empty()
        proxy.fails = failing
        tab.send("Hello")
        expect(tab.alert).to_contain_text("A proxy answered in place of the server, with status 502.")
        proxy.fails = ()
        tab.button("Send again").click()
        tab.answered()


@pytest.mark.proof
def test_low_detail_applies_to_a_pdf(blank_tab, served, folder, say):
    tab, _ = blank_tab, say("Noise")
    url = data_url(pdf := pdf_of(12))
    low = served.chat({"type": "image_url", "image_url": {"url": url, "detail": "low"}}, "What?")
    tokens = low.usage.prompt_tokens
    with foveal.load(folder, context=tokens + 20) as small, serving(small) as tight:
        tab.open(tight.url)
        tab.attach(file("twelve.pdf", pdf, "application/pdf"))
        tab.send("What?")
        expect(tab.alert).to_contain_text("set Detail to low")
        expect(tab.alert).not_to_contain_text("--")
        tab.page.get_by_label("Detail").select_option("low")
        tab.button("Send").click()
        tab.answered()
        expect(tab.page.locator(".assistant small")).to_contain_text(f"{tokens} prompt tokens")


@contextmanager
def held_back(monkeypatch, name):
    """A function that `contents` runs in a thread waits for the end of the block."""
    go_on, function = threading.Event(), getattr(contents, name)
    monkeypatch.setattr(contents, name, lambda *given, **more: go_on.wait(60) and function(*given, **more))
    try:
        yield
    finally:
        go_on.set()


@pytest.mark.proof
@pytest.mark.parametrize("ending", ["stopped", "refused"])
def test_both_texts_are_kept(tab, monkeypatch, ending):
    with held_back(monkeypatch, "open_named"):
        tab.attach(file("empty.png", b""))
        tab.send("First")
        expect(tab.page.get_by_role("status")).to_have_text("Opening empty.png…")
        tab.box.fill("Second")
        if ending == "stopped":
            tab.button("Stop").click()
    expect(tab.page.locator(".notes")).to_contain_text("Stopped." if ending == "stopped" else "is empty")
    expect(tab.page.locator(".user p")).to_have_text("First")
    expect(tab.box).to_have_value("Second")
    tab.button("Edit").click()
    expect(tab.box).to_have_value("First\n\nSecond")
    expect(tab.chips).to_have_count(1)


def locked_pdf():
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(pdf_of(1)))
    writer.encrypt("secret")
    writer.write(locked := io.BytesIO())
    return locked.getvalue()


@pytest.mark.proof
def test_a_bad_file_among_three_is_named(tab, say):
    say("Two pictures")
    tab.attach(file("a.png"), file("pages.pdf", pdf_of(3), "application/pdf"), file("été; 2.png", PNG[:900]))
    tab.send("What?")
    expect(tab.alert).to_have_text(re.compile(r"^été; 2\.png is damaged"))
    tab.button("Remove été; 2.png").click()
    tab.attach(file(name := "Dr. No --final, or not.pdf", locked_pdf(), "application/pdf"))
    tab.button("Send").click()
    expect(tab.alert).to_have_text(f"{name} needs a password. Save a copy without one.")
    tab.button(f"Remove {name}").click()
    tab.button("Send").click()
    tab.answered()
    expect(tab.page.locator(".user .name")).to_have_text(["a.png", "pages.pdf"])


@pytest.mark.proof
def test_a_file_that_is_too_large_is_refused_when_it_is_attached(tab, tmp_path):
    for name, megabytes in (("huge.mp4", 450), ("a.mp4", 30), ("b.mp4", 30)):
        with (tmp_path / name).open("wb") as sparse:
            sparse.truncate(megabytes << 20)
    tab.attach(tmp_path / "huge.mp4")
    expect(tab.alert).to_contain_text("huge.mp4 is too large: it is 450 MB, and this server takes 48 MB")
    tab.attach(tmp_path / "a.mp4", tmp_path / "b.mp4")
    expect(tab.alert).to_have_text(re.compile(r"^b\.mp4 is too large.* already take 30 MB"))
    expect(tab.chips.locator(".name")).to_have_text(["a.mp4"])
    assert tab.chats == []


@pytest.mark.proof
def test_a_full_context(blank_tab, folder, say):
    tab, _ = blank_tab, say("word " * 200)
    with foveal.load(folder, context=128) as model, serving(model) as served:
        tab.open(served.url)
        tab.send("Go on")
        expect(tab.page.locator(".notes")).to_have_text(
            "Cut short: this chat has filled the model's context of 128 tokens. Start a new chat to go on."
        )
        tab.send("More")
        expect(tab.alert).to_contain_text("start a new chat")
        tab.button("New chat").click()
        expect(tab.box).to_have_value("More")


@pytest.mark.proof
def test_new_chat_drops_the_attachment_and_the_open_request(tab, say, received):
    go_on = say("One two three four five six", pause_at=5)
    tab.send("Old")
    expect(tab.answer).to_contain_text("One")
    tab.attach(file("a.png"))
    expect(tab.chips).to_have_count(1)
    tab.button("New chat").click()
    go_on.set()
    expect(tab.page.locator(".chip, article")).to_have_count(0)
    tab.page.reload()
    tab.send("New")
    tab.answered()
    assert texts(received[-1]) == ["New"]


@pytest.mark.proof
def test_attachments_fit_a_phone_and_are_never_broken_icons(tab, say, tmp_path, film):
    say("| " + "heading | " * 12 + "\n" + "|-" * 12 + "|\n\n" + "x" * 80)
    tab.page.set_viewport_size({"width": 320, "height": 640})
    pillow_heif.from_pillow(noise(64, 64)).save(heic := io.BytesIO())
    mov = write_film(tmp_path / "phone.mov", codec="mpeg4")  # Chromium has no decoder for it
    tab.attach(
        file("photo.heic", heic.getvalue(), "image/heic"),
        file("scan.tif", saved(noise(40, 40), "TIFF"), "image/tiff"),
        file("phone.mov", mov.read_bytes(), "video/quicktime"),
        file("long" * 50 + ".png"),
        file("film.mp4", film.read_bytes(), "video/mp4"),
    )

    def check(place):
        expect(tab.page.locator(f"{place} img")).to_have_js_property("naturalWidth", 60)
        expect(tab.page.locator(f"{place} video")).to_have_js_property("videoWidth", 150)
        expect(tab.page.locator(f"{place} .kind")).to_have_text(["HEIC", "TIF", "MOV"])
        for each in tab.page.locator("html, #chat, #pending, .user").all():
            assert each.evaluate("element => element.scrollWidth - element.clientWidth") == 0

    check("#pending")
    tab.send("What?")
    tab.answered()
    expect(tab.answer.locator("th")).to_have_count(12)
    check(".user")


@pytest.mark.proof
@pytest.mark.parametrize("scrolls_up", [False, True])
def test_the_view_follows_an_answer_unless_the_reader_scrolls_up(tab, say, scrolls_up):
    go_on, chat = say("a\n\n" * 150 + "End", pause_at=150), tab.page.locator("#chat")
    tab.send("Go")
    expect(tab.answer.locator("p").nth(40)).to_be_attached()
    expect(tab.answer.locator("p").last).to_be_in_viewport()
    if scrolls_up:
        chat.hover()
        tab.page.mouse.wheel(0, -10_000)
        expect(chat).to_have_js_property("scrollTop", 0)
    go_on.set()
    tab.answered()
    expect(tab.answer.locator("p")).to_have_count(151)
    expect(tab.page.locator(".user") if scrolls_up else tab.button("Copy")).to_be_in_viewport()


@pytest.mark.proof
def test_a_double_click_sends_once(tab, say):
    go_on = say("One two three four five six", pause_at=5)
    tab.box.fill("Count")
    tab.button("Send").dblclick(delay=60)
    expect(tab.answer).to_contain_text("One")
    go_on.set()
    tab.answered()
    assert len(tab.chats) == 1


@pytest.mark.proof
def test_a_reload_keeps_the_chat_its_files_and_the_draft(tab, say, received):
    say("**Noise**")
    tab.attach(file("a.png"))
    tab.send("What?")
    tab.answered()
    go_on = say("One two three four five six", pause_at=5)
    tab.send("Count")
    expect(tab.answer).to_contain_text("One")
    tab.attach(file("b.png"))
    expect(tab.chips.locator("img")).to_be_visible()
    tab.box.fill("And this?")
    tab.page.reload()
    go_on.set()
    expect(tab.page.locator(".answer strong")).to_have_text("Noise")
    expect(tab.page.locator(".user img")).to_have_js_property("naturalWidth", 60)
    expect(tab.page.locator(".notes").last).to_contain_text("the page was reloaded")
    partial = tab.answer.text_content().strip()
    tab.button("Send").click()
    tab.answered(2)
    sent = [each.strip() for each in texts(received[-1])]
    assert sent == ["FILE", "What?", "**Noise**", "Count", partial, "FILE", "And this?"]
    assert received[-1][0] == received[0][0]


@pytest.mark.proof
def test_progress_and_a_warning_that_is_shown_once(tab, say):
    go_on = say("Noise", pause_at=0)
    gif = saved(noise(40, 40), "GIF", save_all=True, append_images=[noise(40, 40, 1)])
    tab.attach(file("moving.gif", gif, "image/gif"))
    tab.send("What?")
    expect(tab.page.get_by_role("status")).to_have_text(re.compile(r"Reading… \d+%"))
    go_on.set()
    tab.answered()
    tab.send("Sure?")
    tab.answered(2)
    warning = tab.page.locator(".warning")
    expect(warning).to_have_text([re.compile(r"^Warning: moving\.gif has several pages or frames\.")])
    expect(warning).not_to_contain_text("--")
    expect(tab.page.get_by_role("status")).to_have_count(0)
