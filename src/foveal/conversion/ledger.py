"""What an output directory remembers between runs: each page that was read, and each output's source."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple

from foveal.conversion.names import Owner
from foveal.conversion.results import PageResult
from foveal.errors import FovealError
from foveal.home import locked
from foveal.manifest import check_format
from foveal.progress import log

FORMAT = 1
FOLDER = ".foveal"

# `settings` is a hash of the model, and of the options that a page was read with.
# `source` is relative to the directory, so that the two can be moved or copied together.
_TABLES = f"""
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS pages (
    source_digest TEXT, settings TEXT, number INT, is_final INT, result TEXT,
    PRIMARY KEY (source_digest, settings, number)
);
CREATE TABLE IF NOT EXISTS outputs (
    name BLOB PRIMARY KEY, source BLOB, source_digest TEXT,
    fingerprint TEXT, digest TEXT, pages INT DEFAULT 0, figures TEXT DEFAULT '[]'
);
PRAGMA user_version = {FORMAT};
"""


class OutputRecord(NamedTuple):
    """An output as it was last written."""

    fingerprint: str | None  # a hash of all that shaped it
    digest: str | None  # of its content
    pages: int
    figures: list[str]  # relative to the output directory


class Ledger:
    """It gives and takes the pages that were read with these `settings`, and keeps the others."""

    def __init__(self, database: sqlite3.Connection, directory: Path, settings: str) -> None:
        self._database, self._directory, self.settings = database, directory.resolve(), settings

    def owners(self) -> dict[PurePath, Owner]:
        rows = self._database.execute("SELECT name, source, source_digest FROM outputs")
        return {
            PurePath(os.fsdecode(name)): Owner(
                Path(os.path.normpath(self._directory / os.fsdecode(source))), digest
            )
            for name, source, digest in rows
        }

    def assign(self, outputs: Iterable[tuple[PurePath, Owner]]) -> None:
        """Record each output's source, and forget the pages of files that have changed."""
        rows = (
            (os.fsencode(name), os.fsencode(self._relative(each.path)), each.digest) for name, each in outputs
        )
        # The output of another document is not this source's to overwrite, so its digest is forgotten.
        is_same = "source = excluded.source OR source_digest = excluded.source_digest"
        with self._database as database:
            database.executemany(
                "INSERT INTO outputs (name, source, source_digest) VALUES (?, ?, ?) ON CONFLICT (name) "
                f"DO UPDATE SET digest = CASE WHEN {is_same} THEN digest END, "
                "source = excluded.source, source_digest = excluded.source_digest",
                rows,
            )
            database.execute(
                "DELETE FROM pages WHERE source_digest NOT IN (SELECT source_digest FROM outputs)"
            )

    def output(self, name: PurePath) -> OutputRecord:
        query = "SELECT fingerprint, digest, pages, figures FROM outputs WHERE name = ?"
        fingerprint, digest, pages, figures = self._database.execute(query, [os.fsencode(name)]).fetchone()
        return OutputRecord(fingerprint, digest, pages, json.loads(figures))

    def set_output(self, name: PurePath, record: OutputRecord) -> None:
        with self._database as database:
            database.execute(
                "UPDATE outputs SET fingerprint = ?, digest = ?, pages = ?, figures = ? WHERE name = ?",
                [
                    record.fingerprint,
                    record.digest,
                    record.pages,
                    json.dumps(record.figures),
                    os.fsencode(name),
                ],
            )

    def is_linked(self, figure: str) -> bool:
        query = "SELECT 1 FROM outputs WHERE instr(figures, ?)"
        return self._database.execute(query, [json.dumps(figure)]).fetchone() is not None

    def finished_pages(self, source_digest: str) -> set[int]:
        query = "SELECT number FROM pages WHERE source_digest = ? AND settings = ? AND is_final"
        return {number for (number,) in self._database.execute(query, [source_digest, self.settings])}

    def page(self, source_digest: str, number: int) -> PageResult:
        query = "SELECT result FROM pages WHERE source_digest = ? AND settings = ? AND number = ?"
        (text,) = self._database.execute(query, [source_digest, self.settings, number]).fetchone()
        return PageResult.from_json(text)

    def add(self, result: PageResult) -> None:
        with self._database as database:
            row = [result.source_digest, self.settings, result.number, result.is_final, result.to_json()]
            database.execute("INSERT OR REPLACE INTO pages VALUES (?, ?, ?, ?, ?)", row)

    def _relative(self, path: Path) -> str:
        """On Windows, no relative path leads to another drive."""
        return os.path.relpath(path, self._directory) if path.anchor == self._directory.anchor else str(path)


@contextmanager
def open_ledger(directory: Path, settings: str) -> Iterator[Ledger]:
    """Only one process at a time has a directory's ledger open. Another waits for it."""
    path = directory / FOLDER / "conversions.sqlite"
    log_waiting = partial(log.info, "Waiting for another process that is converting into %s", directory)
    with locked(path.with_name("lock"), when_busy=log_waiting, place=directory):
        try:
            with closing(sqlite3.connect(path)) as database:
                check_format(path, database.execute("PRAGMA user_version").fetchone()[0], FORMAT, FovealError)
                database.executescript(_TABLES)
                yield Ledger(database, directory, settings)
        except sqlite3.Error as error:
            raise FovealError(
                f"Cannot use {path}: {error}. Check its disk. If it is damaged, delete it, and every page "
                "will be read again."
            ) from error
