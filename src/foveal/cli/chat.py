"""A conversation on the terminal. Each turn sends the whole history, and the prefix cache skips the past."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from foveal.api.loading import load_model
from foveal.api.model import Model, frontend_of
from foveal.api.settings import LoadSettings
from foveal.cli.answers import print_stream
from foveal.errors import MediaError, RequestError
from foveal.frontend.settings import RequestSettings
from foveal.frontend.validation import checked
from foveal.media.documents import Document
from foveal.media.opening import Opened
from foveal.media.paging import Paging
from foveal.media.pictures import Picture
from foveal.progress import log
from foveal.prompt.messages import read_medium, read_pages, shown_of


class _Chat:
    def __init__(self, settings: RequestSettings) -> None:
        self._settings = settings
        self.clear()

    def clear(self) -> None:
        self._history: list[dict[str, Any]] = []
        self._start_turn()

    def attach(self, path: str, *, video: bool = False) -> None:
        if not path:
            raise MediaError("Give a path: /file report.pdf, /image photo.jpg or /video clip.mp4")
        opened = read_medium(path, video=True) if video else read_pages(path, self._turn_settings)
        if isinstance(first := shown_of(opened, self._turn_settings)[0], Picture):
            first.decode()  # a damaged file is refused now
        self._attached.append(opened)

    def choose(self, pages: str) -> None:
        self._turn_settings = self._settings.model_copy(
            update={"pages": checked(Paging, {"pages": pages or None}).pages}
        )

    def ask(self, model: Model, line: str) -> None:
        shown = [each for opened in self._attached for each in shown_of(opened, self._turn_settings)]
        parts = [{"type": "image", "image": each} for each in shown]
        question = {"role": "user", "content": [*parts, {"type": "text", "text": line}]}
        try:
            with frontend_of(model).stream([*self._history, question], (), self._settings) as stream:
                print_stream(stream)
                self._history += [question, stream.answer.message]
        except MediaError as error:  # it would fail every later turn
            self._start_turn()
            raise MediaError(f"{error} That turn and its media are left out.") from error
        self._start_turn()

    def _start_turn(self) -> None:
        self._attached: list[Opened | Document] = []
        self._turn_settings = self._settings


def run_chat(media: Sequence[str], loading: LoadSettings, settings: RequestSettings) -> None:
    chat = _Chat(settings)
    for medium in media:
        chat.attach(medium)
    with load_model(loading.model_copy(update={"max_batch": 1})) as model:
        for line in _lines():
            try:
                match line.split(maxsplit=1):
                    case []:
                        pass
                    case ["/exit"] | ["/quit"]:
                        return
                    case ["/clear"]:
                        chat.clear()
                    case ["/file" | "/image" | "/video" as command, *path]:
                        chat.attach(_unquoted("".join(path).strip()), video=command == "/video")
                    case ["/pages", *pages]:
                        chat.choose("".join(pages))
                    case _:
                        chat.ask(model, line)
            except MediaError as error:
                log.error("Error: %s", error)
            except RequestError as error:  # too long, or media for a text model: it would fail again
                log.error("Error: %s Type /clear to start a new chat.", error)
            except KeyboardInterrupt:
                log.info("\nStopped. That turn is left out of the conversation.")


def _unquoted(path: str) -> str:
    """A file that is dragged into a terminal arrives with the shell's quoting."""
    if sys.platform == "win32":  # a backslash is no escape there, and no name has a quotation mark
        return path.strip('"')
    with suppress(ValueError, OSError):
        if not Path(path).exists() and len(words := shlex.split(path)) == 1:
            return words[0]
    return path


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)
    log.info("/file PATH adds an image, a video or a PDF, /clear starts a new chat and /exit quits.")
    with suppress(EOFError):
        while True:
            if not sys.stdout.isatty():  # input() would put its prompt among the answers
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
