"""Reads a batch file, and turns each of its lines into a request."""

import copy
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foveal.api.batches.parsed import with_parsed
from foveal.errors import FovealError, RequestError
from foveal.frontend.validation import stated
from foveal.prompt.messages import change_paths

Id = str | int
Request = dict[str, Any]  # the arguments of `Model.generate`

_FORMAT = (
    'A batch is JSON Lines: one object on each line, such as {"id": 1, "prompt": "What is this?", '
    '"media": ["photo.jpg"]}.'
)


@dataclass(frozen=True)
class Line:
    number: int
    id: Id | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # as they were written, without the id
    fault: str | None = None  # why the line has no id of its own

    def failed(self, reason: object) -> dict[str, Any]:
        return {"id": self.id, "error": f"Line {self.number}: {reason}"}

    def answered(self, answer: dict[str, Any], *, has_schema: bool) -> dict[str, Any]:
        """The line's result. `has_schema` says whether the options that all lines share have one."""
        result = {"id": self.id} | answer
        return with_parsed(result) if has_schema or self.fields.get("schema") is not None else result

    def request(self, directory: Path) -> Request:
        """The line's request. `directory` holds the batch file, and relative paths can start there."""
        if self.fault:
            raise RequestError(self.fault)
        fields: Request = copied(stated(self.fields))
        if ("prompt" in fields) == ("messages" in fields):
            raise RequestError('A line has either a "prompt" or "messages". Give exactly one of them.')
        prompt = fields.pop("messages") if "messages" in fields else fields["prompt"]
        media = fields.get("media", [])
        if not isinstance(media, list) or not all(isinstance(path, str) for path in media):
            raise RequestError('"media" must be a list of paths, such as ["photo.jpg"].')
        change_paths(prompt, lambda path: _locate(path, directory))
        return fields | {"prompt": prompt, "media": [_locate(path, directory) for path in media]}


Task = tuple[Line, Request]


def tasks_of(lines: Sequence[Line], directory: Path) -> tuple[list[Task], list[tuple[Line, RequestError]]]:
    """The lines that make a request, and those that do not."""
    tasks, errors = [], []
    for line in lines:
        try:
            tasks.append((line, line.request(directory)))
        except RequestError as error:
            errors.append((line, error))
    return tasks, errors


def copied(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except RecursionError as error:
        raise RequestError("The JSON is nested too deeply. Flatten it.") from error


def read_lines(source: Path) -> list[Line]:
    """Read a batch. A bad line is returned with its fault, but a file in another format is refused."""
    try:
        # A line with bytes that are not UTF-8 is refused on its own, when its text is checked.
        text = source.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise FovealError(f"Cannot read {source}: {error.strerror}. Check the path.") from error
    if "\0" in text[:4]:
        raise FovealError(f"{source} is not UTF-8 text; it may be UTF-16. Save it as UTF-8.")
    lines = list(_parse_lines(text))
    if lines and lines[0].fault and (problem := _wrong_format(text.strip(), lines)):
        raise FovealError(f"{source} {problem} {_FORMAT}")
    return lines


def _parse_lines(text: str) -> Iterator[Line]:
    first_use: dict[Id, int] = {}
    for number, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError) as error:
            yield Line(
                number,
                fault=f"This is not JSON: {getattr(error, 'msg', error)}. Write one object on each line.",
            )
            continue
        if not isinstance(fields, dict) or type(id_ := fields.pop("id", None)) not in (str, int):
            yield Line(
                number, fault='Each line must be an object with an "id" that is a string or a whole number.'
            )
        elif first_use.setdefault(id_, number) != number:
            yield Line(number, id_, fault=f"Line {first_use[id_]} has the same id. Give each line its own.")
        else:
            yield Line(number, id_, fields)


def _wrong_format(text: str, lines: Sequence[Line]) -> str | None:
    """What the file is instead of JSON Lines, or None if it only has bad lines."""
    first_line, all_bad = text.partition("\n")[0].rstrip(), all(line.fault for line in lines)
    # A line inside an array can be a good object, so the array is recognised by how it opens.
    if re.match(r"\[\s*\{", text) and (all_bad or not first_line.endswith("]")):
        return "is a JSON array. Convert it, for example with jq -c '.[]'."
    with suppress(ValueError, RecursionError):
        value, end = json.JSONDecoder().raw_decode(text)
        if isinstance(value, list) and end == len(text):
            return "is a JSON array."
        if end > len(first_line):
            return "is pretty-printed JSON, with an object spread over several lines. Convert it with jq -c."
    if not all_bad:
        return None
    if not text.startswith(("{", "[")) and re.search(r"\S[,;\t]", first_line):
        return "is not JSON, and looks like CSV or another table."
    return f"has no line that can be answered. Line {lines[0].number}: {lines[0].fault}"


def _locate(path: str, directory: Path) -> str:
    """A relative path can start from the batch file's directory or from the current one."""
    beside = directory / path
    if not os.path.exists(beside):  # noqa: PTH110  (Path.exists raises on a long data URL)
        return path
    if Path(path).exists() and not beside.samefile(path):
        raise RequestError(
            f"The path {path} is ambiguous: it could be {beside.resolve()} or {Path(path).resolve()}. Give "
            "its full path."
        )
    return str(beside)
