"""A batch's output file. Each answer is written as it finishes, so a stopped batch can resume."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, Literal

from foveal.api.batches.lines import Id
from foveal.errors import FovealError, writing
from foveal.frontend.answers import CUT
from foveal.home import locked

Result = dict[str, Any]  # one line of the output: an answer or an error
Outcome = Literal["done", "cut", "error"]

PREVIOUS_ANSWER = "previous_answer"  # in an error, an earlier answer that could not be checked
_LINE_START = b'{"id": '


class Results:
    """Results that go to a function, a pipe or a device. They cannot be resumed."""

    def __init__(self, write: Callable[[Result], object]) -> None:
        self._write = write

    def add(self, number: int, result: Result) -> None:
        self._write(result)


class ResultsFile:
    """The file stays as it is until `rewrite`, which leaves only the results that were kept or added."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # As JSON, since a large batch's token ids would take many times more memory as objects.
        self.earlier: dict[Id | None, bytes] = dict(_earlier_answers(path)) if path.exists() else {}
        self._lines: list[tuple[float, bytes]] = []  # each with its place in the finished file

    def keep(self, place: float, result: Result) -> None:
        self._lines.append((place, _encoded(result)))

    def add(self, number: int, result: Result) -> None:
        self.keep(number, result)
        with self.path.open("ab") as file:
            file.write(self._lines[-1][1])

    def back_up(self) -> Path:
        """Copy the file, as it still is, to a name beside it that nothing else has."""
        return back_up(self.path)

    def __iter__(self) -> Iterator[Result]:
        """The results that were kept or added, in the order of the batch."""
        return map(json.loads, self._ordered())

    def rewrite(self) -> None:
        """Write the results in the order of the batch, in one step, so that a kill loses nothing."""
        replace_file(self.path, b"".join(self._ordered()))

    def _ordered(self) -> Iterator[bytes]:
        return (line for _, line in sorted(self._lines, key=itemgetter(0)))


def back_up(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.previous{number or ''}") for number in count())
    return Path(shutil.copy2(path, next(name for name in names if not os.path.lexists(name))))


def replace_file(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.partial")
    try:
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def outcome_of(result: Result) -> Outcome:
    if "error" in result or result.get("status") == "invalid":
        return "error"
    return "cut" if result["finish_reason"] in CUT else "done"


@contextmanager
def open_results(
    path: Path | Callable[[Result], object], open_file: Callable[[Path], ResultsFile] = ResultsFile
) -> Iterator[Results | ResultsFile]:
    """At the end, a file is put in the order of the batch."""
    if not isinstance(path, Path):
        yield Results(path)
        return
    with writing(path):
        if path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield Results(partial(_write_now, file))
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with _claimed(path):
            yield (results := open_file(path))
            results.rewrite()


@contextmanager
def _claimed(path: Path) -> Iterator[None]:
    """Keep other batches off `path`. The lock lies beside it, where every user and machine looks."""
    lock = path.with_name(f".{path.name}.lock")

    def refuse() -> None:
        raise FovealError(f"Another batch is writing {path}. Wait for it, or give another file.")

    with locked(lock, when_busy=refuse, place=path):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete a file that is open
                lock.unlink()


def _write_now(file: BinaryIO, result: Result) -> None:
    file.write(_encoded(result))
    file.flush()


def _encoded(result: Result) -> bytes:
    # A file name that is not valid Unicode leaves a lone surrogate, and its escape is valid JSON.
    return json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _earlier_answers(path: Path) -> Iterator[tuple[Id, bytes]]:
    lines = path.read_bytes().splitlines(keepends=True)
    for number, line in enumerate(lines, 1):
        try:
            result = json.loads(line)
        except (ValueError, RecursionError):
            result = None
        match result.get(PREVIOUS_ANSWER, result) if isinstance(result, dict) else result:
            case {"id": str(id_) | int(id_), "text": _, "finish_reason": _} as answer:
                yield id_, _encoded(answer)
            case {"id": _, "error": _}:
                pass
            case None if not line.strip() or (number == len(lines) and _LINE_START.startswith(line[:7])):
                pass  # blank, or cut short by a kill
            case _:
                raise FovealError(
                    f"{path} is not the output of a batch (see its line {number}). Give another file."
                )
