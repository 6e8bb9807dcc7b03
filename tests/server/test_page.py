"""The page at /, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.checkpoints import noise
from tests.support.serving import data_url, serving

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
DROP = """data => {
    const dataTransfer = new DataTransfer(), bytes = Uint8Array.from(atob(data), each => each.charCodeAt(0));
    dataTransfer.items.add(new File([bytes], "<b>a.png", {type: "image/png"}));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_drop_chat_and_see_the_timings(model, film):
    picture, question = noise(60, 40), "<img src=x> What is it?"
    expected = model.generate(question, [picture], max_tokens=2048)
    with serving(model, api_key="secret") as served, sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=[only_loopback]).new_page()
        requests, faults = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda fault: faults.append(fault))
        page.goto(served.url)
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Tab")
        expect(page.locator("#model")).to_have_text(model._manifest.source)

        page.evaluate(DROP, data_url(picture).split(",")[1])
        page.get_by_label("Message").fill(question)
        page.keyboard.press("Enter")
        timings = page.locator(".assistant small")
        expect(timings).to_contain_text(f"{expected.prompt_tokens} prompt tokens", timeout=60_000)
        expect(timings).to_contain_text(f"{len(expected.token_ids)} tokens at")
        assert page.locator(".assistant > p").text_content() == expected.text
        assert page.locator(".user p").text_content() == question
        assert page.locator(".user img").evaluate("image => image.naturalWidth") == 60

        page.get_by_role("button", name="New chat").click()
        page.locator("#files").set_input_files(
            [
                {"name": "a.png", "mimeType": "image/png", "buffer": b"no"},
            ]
        )
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("alert")).to_contain_text("is not a picture")
        page.get_by_role("button", name="a.png").click()
        page.locator("#files").set_input_files(film)
        page.get_by_role("button", name="Send").click()
        expect(timings).to_contain_text("first token in", timeout=60_000)
        expect(page.locator(".user video")).to_have_count(1)
    assert faults == []
    assert all(url.removeprefix("blob:").startswith(served.url) for url in requests)
