"""What an output directory remembers between runs: each page that was read, and each output's source."""

import json
import os
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple

from foveal.conversion.readings import Reading
from foveal.errors import FovealError
from foveal.home import locked
from foveal.manifest import check_format
from foveal.progress import log

FORMAT = 1
FOLDER = ".foveal"

# A `key` is a hash of a file's content, and of the model and the settings that its pages are read with.
_TABLES = f"""
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS pages (
    key TEXT, number INT, is_final INT, reading TEXT, PRIMARY KEY (key, number)
);
CREATE TABLE IF NOT EXISTS outputs (
    name BLOB PRIMARY KEY, source BLOB, key TEXT, recipe TEXT, digest TEXT, figures TEXT DEFAULT '[]'
);
PRAGMA user_version = {FORMAT};
"""


class Written(NamedTuple):
    """An output as it was last written."""

    recipe: str | None  # a hash of all that shaped it
    digest: str | None  # of the file
    figures: list[str]  # relative to the output directory


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def owners(self) -> dict[PurePath, Path]:
        rows = self._database.execute("SELECT name, source FROM outputs")
        return {PurePath(os.fsdecode(name)): Path(os.fsdecode(source)) for name, source in rows}

    def assign(self, outputs: Collection[tuple[PurePath, Path, str]]) -> None:
        """Record each output's source and key, and forget the pages that no output needs any more."""
        with self._database as database:
            # The output of another document is not this source's to overwrite, so its digest is forgotten.
            is_same = "source = excluded.source OR key = excluded.key"
            database.executemany(
                "INSERT INTO outputs (name, source, key) VALUES (?, ?, ?) ON CONFLICT (name) DO UPDATE SET "
                f"digest = CASE WHEN {is_same} THEN digest END, "
                f"figures = CASE WHEN {is_same} THEN figures ELSE '[]' END, "
                "source = excluded.source, key = excluded.key",
                ((os.fsencode(name), os.fsencode(source), key) for name, source, key in outputs),
            )
            database.execute("DELETE FROM pages WHERE key NOT IN (SELECT key FROM outputs)")

    def written(self, name: PurePath) -> Written:
        query = "SELECT recipe, digest, figures FROM outputs WHERE name = ?"
        recipe, digest, figures = self._database.execute(query, [os.fsencode(name)]).fetchone()
        return Written(recipe, digest, json.loads(figures))

    def set_written(self, name: PurePath, written: Written) -> None:
        with self._database as database:
            database.execute(
                "UPDATE outputs SET recipe = ?, digest = ?, figures = ? WHERE name = ?",
                [written.recipe, written.digest, json.dumps(written.figures), os.fsencode(name)],
            )

    def is_linked(self, figure: str) -> bool:
        query = "SELECT 1 FROM outputs WHERE instr(figures, ?)"
        return self._database.execute(query, [json.dumps(figure)]).fetchone() is not None

    def finished_pages(self, key: str) -> set[int]:
        rows = self._database.execute("SELECT number FROM pages WHERE key = ? AND is_final", [key])
        return {number for (number,) in rows}

    def reading(self, key: str, number: int) -> Reading:
        query = "SELECT reading FROM pages WHERE key = ? AND number = ?"
        return Reading.from_json(self._database.execute(query, [key, number]).fetchone()[0])

    def add(self, key: str, reading: Reading) -> None:
        with self._database as database:
            row = [key, reading.number, reading.is_final, reading.to_json()]
            database.execute("INSERT OR REPLACE INTO pages VALUES (?, ?, ?, ?)", row)


@contextmanager
def open_ledger(directory: Path) -> Iterator[Ledger]:
    """Only one process at a time has a directory's ledger open. Another waits for it."""
    path = directory / FOLDER / "conversions.sqlite"
    log_waiting = partial(log.info, "Waiting for another process that is converting into %s", directory)
    with locked(path.with_name("lock"), when_busy=log_waiting, place=directory):
        try:
            with closing(sqlite3.connect(path)) as database:
                check_format(path, database.execute("PRAGMA user_version").fetchone()[0], FORMAT, FovealError)
                database.executescript(_TABLES)
                yield Ledger(database)
        except sqlite3.Error as error:
            raise FovealError(
                f"Cannot use {path}: {error}. Check its disk. If it is damaged, delete it, and every page "
                "will be read again."
            ) from error
