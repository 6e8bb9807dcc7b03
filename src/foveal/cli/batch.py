"""`foveal run --batch`: JSON lines in, JSON lines out."""

import hashlib
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from foveal.api.cluster import connected
from foveal.api.loading import load
from foveal.api.model import Model
from foveal.api.settings import stated
from foveal.cli.answers import answer_fields
from foveal.cli.results import Id, Question, open_results
from foveal.errors import FovealError, RequestError
from foveal.progress import log
from foveal.prompt.messages import change_paths

_REPORT_EVERY_S = 5
# A stored record may lack these options, and its answers must still count.
_IF_GIVEN = ("fps", "max_frames", "thinking", "schema", "pages")


@dataclass
class Line:
    number: int
    id: Id | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None

    def failed(self, reason: object) -> dict[str, Any]:
        return {"id": self.id, "error": f"Line {self.number}: {reason}"}


def run_batch(
    source: Path, output: Path | None, loading: Mapping[str, Any], options: Mapping[str, Any], ray: str | None
) -> None:
    lines = list(_read_lines(source))
    if output is not None and output.exists() and output.samefile(source):
        raise FovealError(f"{output} is the batch itself. Give another file for the answers.")
    recorded = {name: value for name, value in options.items() if value is not None or name not in _IF_GIVEN}
    recorded.pop("password", None)  # it changes no answer
    shared = [loading["model"], loading["precision"], loading["revision"], recorded]
    shared += [] if loading["hico"] is None else [{"hico": loading["hico"]}]
    questions = {
        line.id: Question(line.number, _digest([line.fields, shared])) for line in lines if not line.fault
    }
    with open_results(output, questions) as results:
        todo = [line for line in lines if line.fault or line.id not in results.answered]
        if len(todo) < len(lines):
            log.info("%s already answers %d of %d lines.", output, len(lines) - len(todo), len(lines))
        failures, reported = 0, time.monotonic()
        for count, (line, result) in enumerate(_results(todo, source.parent, loading, options, ray), 1):
            results.add(line.number, result)
            failures += "error" in result
            if count == len(todo) or time.monotonic() > reported + _REPORT_EVERY_S:
                log.info("%d of %d lines done, %d with an error.", count, len(todo), failures)
                reported = time.monotonic()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _results(
    lines: list[Line], base: Path, loading: Mapping[str, Any], options: Mapping[str, Any], ray: str | None
) -> Iterator[tuple[Line, dict[str, Any]]]:
    runnable = []
    for line in lines:
        try:
            runnable.append((line, _request(line, base)))
        except RequestError as error:
            yield line, line.failed(error)
    if runnable and ray is None:
        with load(**loading) as model:
            yield from _answers(model, runnable, options)
    elif runnable and ray is not None:
        with connected(ray, loading) as cluster:
            yield from cluster.map(
                partial(_answers, options=options), runnable, group=2 * loading["max_batch"]
            )


def _answers(
    model: Model, runnable: Sequence[tuple[Line, dict[str, Any]]], options: Mapping[str, Any]
) -> Iterator[tuple[Line, dict[str, Any]]]:
    for index, outcome in model.batch((request for _, request in runnable), **options):
        line = runnable[index][0]
        if isinstance(outcome, FovealError):
            yield line, line.failed(outcome)
        else:
            yield line, {"id": line.id, **answer_fields(outcome)}


def _read_lines(source: Path) -> Iterator[Line]:
    try:
        # A line with bytes that are not UTF-8 is refused on its own, when its text is checked.
        text = source.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise FovealError(f"Cannot read {source}: {error.strerror}. Check the path.") from error
    if "\0" in text[:4]:
        raise FovealError(f"{source} is not UTF-8 text; it may be UTF-16. Save it as UTF-8.")
    first_use: dict[Id, int] = {}
    for number, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError) as error:
            yield Line(
                number, fault=f"This is not JSON: {getattr(error, 'msg', error)}. Write one object a line."
            )
            continue
        if not isinstance(fields, dict) or type(id_ := fields.pop("id", None)) not in (str, int):
            yield Line(number, fault='A line is an object with an "id": a string or a whole number.')
        elif first_use.setdefault(id_, number) != number:
            yield Line(number, id_, fault=f"Line {first_use[id_]} has the same id. Give each line its own.")
        else:
            yield Line(number, id_, fields)


def _request(line: Line, base: Path) -> dict[str, Any]:
    if line.fault:
        raise RequestError(line.fault)
    fields = stated(line.fields)
    if ("prompt" in fields) == ("messages" in fields):
        raise RequestError('A line has either a "prompt" or "messages".')
    prompt = fields.pop("messages") if "messages" in fields else fields["prompt"]
    media = fields.get("media", [])
    if not isinstance(media, list) or not all(isinstance(path, str) for path in media):
        raise RequestError('"media" is a list of paths, such as ["photo.jpg"].')
    change_paths(prompt, lambda path: _locate(path, base))
    return fields | {"prompt": prompt, "media": [_locate(path, base) for path in media]}


def _locate(path: str, base: Path) -> str:
    """A relative path can start from the batch file's directory or from the current one."""
    beside = base / path
    if not os.path.exists(beside):  # noqa: PTH110  (Path.exists raises on a long data URL)
        return path
    if Path(path).exists() and not beside.samefile(path):
        raise RequestError(
            f"{path} could be {beside.resolve()} or {Path(path).resolve()}. Give its full path."
        )
    return str(beside)
