"""The page at / as a user drives it."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextmanager
def chromium():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[_ONLY_LOOPBACK])


class Tab:
    def __init__(self, page):
        self.page, self.requests, self.faults = page, [], []
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda fault: self.faults.append(fault))
        page.on("console", self._note_violation)
        self.box, self.alert = page.get_by_label("Message", exact=True), page.get_by_role("alert")
        self.answer, self.chips = page.locator(".answer").last, page.locator("#pending .chip")

    def _note_violation(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    @property
    def chats(self):
        """The requests for an answer."""
        return [each for each in self.requests if each.url.endswith("/v1/chat/completions")]

    def open(self, url):
        self.url = url
        self.page.goto(url)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def attach(self, *files):
        self.page.locator("#files").set_input_files(files)

    def send(self, text):
        self.box.fill(text)
        self.button("Send").click()

    def answered(self, count=1):
        expect(self.page.locator(".assistant small", has_text="first token")).to_have_count(count)
        expect(self.button("Send")).to_be_enabled()
