"""A conversation on the terminal. Each turn sends the whole history, and the prefix cache skips the past."""

import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from foveal.api.loading import load
from foveal.api.model import Model
from foveal.api.settings import checked, stated
from foveal.cli.answers import print_stream
from foveal.errors import MediaError, RequestError
from foveal.media.opening import Opened
from foveal.media.pictures import Picture
from foveal.progress import log
from foveal.prompt.messages import Viewing, read_medium, read_shown


def run_chat(media: Sequence[str], loading: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    viewing = checked(Viewing, stated(options))
    attached = [each for path in media for each in _attach(path, viewing)]
    history: list[dict[str, Any]] = []
    with load(**loading, max_batch=1) as model:
        for line in _lines():
            try:
                match line.split(maxsplit=1):
                    case []:
                        pass
                    case ["/exit"] | ["/quit"]:
                        return
                    case ["/clear"]:
                        history, attached = [], []
                    case ["/file" | "/image" | "/video" as command, *path]:
                        attached += _attach(_unquoted("".join(path).strip()), viewing, command == "/video")
                    case ["/pages", *pages]:
                        viewing = checked(Viewing, stated({**options, "pages": "".join(pages) or None}))
                    case _:
                        history += _exchange(model, history, attached, line, options)
                        attached = []
            except MediaError as error:
                log.error("Error: %s", error)
            except RequestError as error:  # too long, or media for a text model: it would fail again
                log.error("Error: %s /clear starts afresh.", error)
            except KeyboardInterrupt:
                log.info("\nStopped. That turn is left out of the conversation.")


def _exchange(
    model: Model,
    history: list[dict[str, Any]],
    attached: list[Opened],
    line: str,
    options: Mapping[str, Any],
) -> list[dict[str, Any]]:
    parts = [{"type": "image", "image": medium} for medium in attached]
    question = {"role": "user", "content": [*parts, {"type": "text", "text": line}]}
    with model.stream([*history, question], **options) as stream:
        print_stream(stream)
        return [question, {"role": "assistant", "content": stream.answer.text}]


def _attach(path: str, viewing: Viewing, video: bool = False) -> Sequence[Opened]:
    if not path:
        raise MediaError("Give a path: /file report.pdf, /image photo.jpg or /video clip.mp4")
    shown = [read_medium(path, video=True)] if video else read_shown(path, viewing)
    if isinstance(shown[0], Picture):
        shown[0].decode()  # a damaged file is refused now, so that it does not fail every later turn
    return shown


def _unquoted(path: str) -> str:
    """A file that is dragged into a terminal arrives with the shell's quoting."""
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
    log.info("/file PATH adds a picture, a video or a PDF, /clear starts afresh and /exit leaves.")
    with suppress(EOFError):
        while True:
            if not sys.stdout.isatty():  # input() would put its prompt among the answers
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
