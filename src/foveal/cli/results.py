"""A batch's output file. Each answer is written as it finishes, so a stopped batch can resume."""

import json
import math
import shutil
from collections.abc import Iterable, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

from foveal.cli.output import emit
from foveal.errors import FovealError, writing

Id = str | int

_LINE_START = b'{"id": '


class Results:
    """Entering keeps the answers that the file holds. Its errors are dropped, to be tried again."""

    def __init__(self, path: Path | None, places: Mapping[Id | None, int]) -> None:
        self.answered: set[Id] = set()
        self._places = places  # each id's line in the batch
        self._path = path
        self._lines: list[tuple[float, bytes]] = []

    def __enter__(self) -> Self:
        if self._path is not None:
            with writing(self._path):
                if self._path.is_file():
                    for id_, line in _earlier_answers(self._path):
                        self.answered.add(id_)
                        self._lines.append((self._places.get(id_, math.inf), line))
                    self._rewrite(self._path)
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._path.open("ab")
        return self

    def __exit__(self, *exception: object) -> None:
        if self._path is not None:
            with writing(self._path):
                self._file.close()

    def add(self, place: int, result: Mapping[str, Any]) -> None:
        # A file name that is not valid Unicode leaves a lone surrogate, and its escape is valid JSON.
        line = json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        if self._path is None:
            emit(line.decode())
            return
        with writing(self._path):
            self._file.write(line)
            self._file.flush()
        self._lines.append((place, line))

    def sort(self) -> None:
        """Put the finished file in the order of the batch. Answers to other ids stay, at its end."""
        if self._path is None or not self._path.is_file():
            return
        self._lines.sort(key=itemgetter(0))
        with writing(self._path):
            self._file.close()
            self._rewrite(self._path)

    def _rewrite(self, path: Path) -> None:
        path = path.resolve()
        draft = path.with_name(f".{path.name}.partial")
        try:
            draft.write_bytes(b"".join(line for _, line in self._lines))
            shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _earlier_answers(path: Path) -> Iterable[tuple[Id, bytes]]:
    lines = path.read_bytes().splitlines(keepends=True)
    for number, line in enumerate(lines, 1):
        try:
            result = json.loads(line)
        except ValueError:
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
