"""A batch's output file. Each answer is written as it finishes, so a stopped batch can resume."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from foveal.cli.output import emit
from foveal.errors import FovealError, writing
from foveal.home import home, locked
from foveal.progress import log

Id = str | int

_LINE_START = b'{"id": '


class Question(NamedTuple):
    place: int  # its line in the batch
    digest: str  # of the line, the model and the options


class Results:
    def __init__(self, file: BinaryIO | None) -> None:
        self.answered: set[Id | None] = set()
        self.lines: list[tuple[float, bytes]] = []  # each with its place in the finished file
        self._file = file

    def add(self, place: int, result: Mapping[str, Any]) -> None:
        if self._file is None:
            emit(json.dumps(result) + "\n")
            return
        # A file name that is not valid Unicode leaves a lone surrogate, and its escape is valid JSON.
        line = json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        self._file.write(line)
        self._file.flush()
        self.lines.append((place, line))


@contextmanager
def open_results(path: Path | None, questions: Mapping[Id | None, Question]) -> Iterator[Results]:
    """Keeps the answers that the file holds, and at the end puts it in the order of the batch."""
    if path is None:
        yield Results(None)
        return
    with writing(path):
        if path.exists() and not path.is_file():  # a pipe or a device
            with path.open("wb") as file:
                yield Results(file)
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with _claimed(path) as record:
            kept = _resume(path, record, questions)
            with path.open("ab") as file:
                results = Results(file)
                results.answered.update(kept)
                # Answers to other ids stay, at the end.
                places = {id_: question.place for id_, question in questions.items()}
                results.lines += [(places.get(id_, math.inf), line) for id_, line in kept.items()]
                yield results
            _replace(path, (line for _, line in sorted(results.lines, key=itemgetter(0))))


@contextmanager
def _claimed(path: Path) -> Iterator[Path]:
    """Keep other batches off `path`. Gives the file that records what each of its ids asked."""
    record = home() / "batches" / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]

    def refuse() -> None:
        raise FovealError(f"Another batch is writing {path}. Wait for it, or give another file.")

    with locked(record.with_suffix(".lock"), when_busy=refuse):
        yield record


def _resume(path: Path, record: Path, questions: Mapping[Id | None, Question]) -> dict[Id, bytes]:
    """Leave only answers that still hold. Errors, and answers to a changed question, are tried again."""
    answers = dict(_earlier_answers(path)) if path.exists() else {}
    try:
        asked = dict(json.loads(record.read_bytes())) if answers and record.exists() else {}
    except (ValueError, TypeError) as error:
        raise FovealError(
            f"{record}, which says what the answers in {path} were asked, is damaged. "
            "Delete it to keep those answers, or give another file."
        ) from error
    asking = asked | {id_: question.digest for id_, question in questions.items()}
    kept = {id_: line for id_, line in answers.items() if id_ not in asked or asked[id_] == asking[id_]}
    if len(kept) < len(answers):
        log.warning(
            "Answers to replace, as their line, model or options changed: %d.", len(answers) - len(kept)
        )
    _replace(path, kept.values())
    _replace(record, [json.dumps(list(asking.items())).encode()])
    return kept


def _replace(path: Path, lines: Iterable[bytes]) -> None:
    draft = path.with_name(f".{path.name}.partial")
    try:
        draft.write_bytes(b"".join(lines))
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _earlier_answers(path: Path) -> Iterable[tuple[Id, bytes]]:
    lines = path.read_bytes().splitlines(keepends=True)
    for number, line in enumerate(lines, 1):
        try:
            result = json.loads(line)
        except (ValueError, RecursionError):
            result = None
        match result:
            case {"id": str(id_) | int(id_), "text": _, "finish_reason": _}:
                yield id_, line.rstrip() + b"\n"
            case {"id": _, "error": _}:
                pass
            case None if not line.strip() or (number == len(lines) and _LINE_START.startswith(line[:7])):
                pass  # blank, or cut short by a kill
            case _:
                raise FovealError(
                    f"{path} is not the output of a batch (see its line {number}). Give another file."
                )
