"""A CSV output. It is written from a JSON Lines record beside it, and a run resumes from that record.

A spreadsheet rounds numbers and rewrites dates when it saves, so no answer is ever read back from the CSV.
"""

import codecs
import csv
import io
import json
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from foveal.api.batches.cells import TRAILING, cells_of, says_the_same
from foveal.api.batches.results import Result, ResultsFile, back_up, replace_file
from foveal.api.batches.rows import STALE
from foveal.errors import FovealError, writing
from foveal.media.files import Version, version_of
from foveal.progress import log

_MAX_EXTRA_COLUMNS = 100  # for keys that the model made up
_SHORTEST_PAUSE_S = 1  # between two writes of the table while answers come in
_PAUSE_FOR_EACH_WRITING_S = 50  # so that writing a large table takes a fiftieth of the run at most
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # some spreadsheets also split at semicolons and tabs


def record_of(table: Path) -> Path:
    return table.with_name(f"{table.name}.jsonl")


class TableFile(ResultsFile):
    """`path` is the record. The table has `columns`, and any others that a result has a value for."""

    def __init__(self, path: Path, table: Path, columns: Sequence[str]) -> None:
        if table.exists() and table.stat().st_size and not path.exists():
            raise FovealError(
                f"{table} already exists, but {path.name}, which records its answers, is not beside it. "
                "Put that file back to resume. To start again, delete the table or give another file."
            )
        super().__init__(path)
        self._table, self._columns = table, columns
        self._version = self._current_version()
        self._was_edited = self._version is not None and not _holds_only(table, _recorded(path))
        self._has_bom = self._version is not None and table.read_bytes().startswith(codecs.BOM_UTF8)
        self._is_behind, self._has_warned, self._next_write = False, False, 0.0

    def add(self, number: int, result: Result) -> None:
        super().add(number, result)
        self._is_behind = True
        if (started := time.monotonic()) >= self._next_write:
            self.catch_up()
            pause = _PAUSE_FOR_EACH_WRITING_S * (time.monotonic() - started)
            self._next_write = time.monotonic() + max(pause, _SHORTEST_PAUSE_S)

    def catch_up(self) -> None:
        """A table that cannot be written now, as when a spreadsheet has locked it, does not stop the run."""
        with suppress(FovealError):
            if self._is_behind:
                self._write_table()

    def back_up(self) -> Path:
        copy = super().back_up()
        if self._current_version() is None:
            return copy
        self._was_edited = False
        return back_up(self._table)

    def rewrite(self) -> None:
        super().rewrite()
        self._write_table()

    def _write_table(self) -> None:
        rows = [cells_of(result) for result in self if result.get("status") != STALE]
        header = self._header(rows)
        lines = [header, *([row.get(name, "") for name in header] for row in rows)]
        text = "".join(",".join(map(_quoted, cells)) + "\r\n" for cells in lines)
        with writing(self._table):
            self._keep_edits()
            replace_file(self._table, text.encode("utf-8-sig" if self._has_bom else "utf-8"))
        self._version, self._is_behind = self._current_version(), False

    def _header(self, rows: Sequence[dict[str, str]]) -> list[str]:
        used = dict.fromkeys(name for row in rows for name in row)
        header = dict.fromkeys(self._columns)
        extra = [name for name in used if name not in header and name not in TRAILING]
        if len(extra) > _MAX_EXTRA_COLUMNS and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The answers have over %d keys that the schema does not name. The keys past that limit are "
                "only in the "
                'column "text". Set "additionalProperties": false in the schema.',
                _MAX_EXTRA_COLUMNS,
            )
        trailing = [name for name in TRAILING if name in used or name == "error"]
        return [*header, *extra[:_MAX_EXTRA_COLUMNS], *trailing]

    def _keep_edits(self) -> None:
        if (version := self._current_version()) != self._version:  # it was saved during the run
            self._was_edited = version is not None and not _holds_only(self._table, self)
        if self._was_edited:
            log.warning(
                "%s has cells that Foveal did not write, perhaps from an edit in a spreadsheet. It is kept "
                "as %s, and the table is written again from the recorded answers.",
                self._table,
                back_up(self._table),
            )
        self._version, self._was_edited = version, False

    def _current_version(self) -> Version | None:
        return version_of(self._table) if self._table.exists() else None


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell


def _recorded(path: Path) -> Iterator[Result]:
    """All of a record's results, with the errors, which a run does not keep."""
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):  # a line that a kill cut short
            yield json.loads(line)


def _holds_only(table: Path, results: Iterable[Result]) -> bool:
    """Whether the results hold all that the table says, so that nothing is lost when it is replaced."""
    known = defaultdict(list)
    for cells in map(cells_of, results):
        known[_place(cells)].append(cells)
    try:
        return all(
            any(
                all(says_the_same(cell, written.get(name, "")) for name, cell in saved.items())
                for written in known[_place(saved)]
            )
            for saved in _saved_rows(table)
        )
    except (ValueError, csv.Error):  # another encoding, or rows longer than the header
        return False


def _place(cells: dict[str, str]) -> tuple[str, ...]:
    path, page, start = (cells.get(name, "") for name in ("path", "page", "start"))
    return path.removeprefix("'"), page, start.replace(",", ".")


def _saved_rows(table: Path) -> Iterator[dict[str, str]]:
    """The cells that are not empty, in each row that has any."""
    text = table.read_bytes().decode("utf-8-sig")
    if not (start := re.match(r'"?path"?([,;\t])', text)) and text.strip():
        raise ValueError("the header is not that of a table of answers")
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=start[1] if start else ",")
    header = next(rows, [])
    for row in rows:
        if len(cells := {name: cell for name, cell in zip(header, row, strict=False) if cell}) < sum(
            map(bool, row)
        ):
            raise ValueError("a cell has no column of its own")
        if cells:
            yield cells
