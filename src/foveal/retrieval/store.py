"""An index on disk: its record, and its LanceDB tables.

`pages` has the vectors, and `texts` the text, if the index holds that. Both are keyed by a file's content and
a page's number, so a copy or a renamed file costs nothing.
`files` says which content each path has. A search never returns a page whose file has no path there.
"""

import os
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal.errors import FovealError, extra, writing
from foveal.home import locked
from foveal.progress import log
from foveal.retrieval.codes import Bytes, Floats, encode
from foveal.retrieval.record import DRAFT, RECORD, IndexRecord, read_record
from foveal.retrieval.words import folded, phrases, weighted_words

_LOCK, _UNFINISHED = ".lock", ".unfinished"
_OWN_NAMES = {_LOCK, _UNFINISHED, DRAFT, RECORD, "files.lance", "pages.lance", "texts.lance", "__manifest"}
_BATCH = 128
_COMMITS_BETWEEN_TIDYING = 100
_COMPACTION = {
    # A fragment is one data file. Only smaller ones are merged, so a new page rewrites at most this many.
    "target_rows_per_fragment": 64,
    # Deleting a row only marks it. Its bytes stay until its fragment is rewritten.
    "materialize_deletions_threshold": 0.0,
    # These two bound the memory.
    "batch_size": 32,
    "num_threads": 1,
}

_FULL_TEXT = {
    "base_tokenizer": "icu/split",  # it also finds the words of scripts that have no spaces, such as Chinese
    "with_position": True,  # for phrases
    "max_token_length": 256,  # bytes. A longer word is not indexed.
    "remove_stop_words": False,  # they are English, and can be part of a phrase or of a code such as A-12
}

Blobs = tuple[Bytes, NDArray[np.int64]]  # the bytes of several pages, and the offsets that delimit each


class Page(NamedTuple):
    digest: str  # of its file
    number: int  # from 1
    tokens: int
    codes: bytes  # empty for a page with one vector
    vectors: bytes | None  # in f16; None in a compact index

    @classmethod
    def of(cls, digest: str, number: int, vectors: Floats, compact: bool) -> "Page":
        return cls(
            digest,
            number,
            len(vectors),
            encode(vectors),
            None if compact else vectors.astype("<f2").tobytes(),
        )

    @classmethod
    def without_codes(cls, digest: str, number: int, vectors: Floats) -> "Page":
        return cls(digest, number, len(vectors), b"", vectors.astype("<f2").tobytes())


class PageText(NamedTuple):
    digest: str
    number: int
    text: str
    words: str  # the text in the form that is matched

    @classmethod
    def of(cls, digest: str, number: int, text: str, other_spellings: Sequence[str] = ()) -> "PageText":
        return cls(digest, number, text, folded("\n".join([text, *other_spellings])))


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tables: dict[str, Any] = {}
        self._commits = 0

    def record(self) -> IndexRecord | None:
        """The index's record, or None if the folder is absent or empty and so can become an index."""
        record = read_record(self.folder)
        with writing(self.folder):
            if record is None and self.folder.exists():
                if not self.folder.is_dir():
                    raise FovealError(
                        f"{self.folder} is a file, not an index. Give the index's directory as the first "
                        "argument."
                    )
                names = {path.name for path in self.folder.iterdir()}
                if foreign := names - _OWN_NAMES if _LOCK in names else names:
                    raise FovealError(
                        f"{self.folder} is not an index: it holds {min(foreign)} and no {RECORD}. "
                        "Name an index, or a new or empty directory."
                    )
        return record

    @cached_property
    def page_tables(self) -> tuple[str, ...]:
        return _page_tables(self.record())

    @property
    def unfinished(self) -> bool:
        return (self.folder / _UNFINISHED).exists()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Hold the write lock, which every change to the index needs. A search needs no lock."""
        self.record()
        log_waiting = partial(log.info, "Waiting for another process that is updating %s", self.folder)
        with locked(self.folder / _LOCK, when_busy=log_waiting, place=self.folder):
            yield

    @contextmanager
    def changing(self, record: IndexRecord) -> Iterator[None]:
        """Mark the index as unfinished during the block, and create it if needed.

        The record is written after the tables, so a folder with a record always has them.
        """
        with self._explained_errors(), writing(self.folder):
            (self.folder / _UNFINISHED).touch()
            if (held := self.record()) is None:
                self._create()
            if record.text and not (held and held.text):
                self._create_texts()
            self.page_tables = _page_tables(record)
            if held != record:
                record.write(self.folder)
        yield
        with writing(self.folder):
            (self.folder / _UNFINISHED).unlink()

    def versions(self) -> tuple[int, ...]:
        """Check out the latest version of each table for later reads, and return the version numbers."""
        with self._explained_errors():
            tables = [self._table(name) for name in ("files", *self.page_tables)]
            for table in tables:
                table.checkout_latest()
            return tuple(table.version for table in tables)

    def files(self) -> dict[str, str]:
        """The digest of each path."""
        rows = self._read("files", ["path", "digest"]).to_pydict()
        return dict(zip(map(os.fsdecode, rows["path"]), rows["digest"], strict=True))

    def has_vectors(self) -> bool:
        self.versions()
        with self._explained_errors():
            return bool(self._table("pages").count_rows())

    def keys(self, table: str) -> set[tuple[str, int]]:
        """The file's digest and the number of each page in one of the `page_tables`."""
        rows = self._read(table, ["digest", "number"]).to_pydict()
        return set(zip(rows["digest"], rows["number"], strict=True))

    def columns(self, *names: str) -> Any:
        """An Arrow table, with a row for each page."""
        return self._read("pages", names)

    def scan(self, column: str) -> Iterator[Blobs]:
        """Every page's codes or vectors, in row order and in batches."""
        with self._explained_errors():
            for batch in self._table("pages").search().select([column]).limit(None).to_batches(_BATCH):
                yield _as_numpy(batch.column(0))

    def take(self, rows: Sequence[int], column: str) -> list[tuple[NDArray[np.int64], Blobs]]:
        """One column of these rows, in batches of any order. Each batch comes with its row numbers."""
        with self._explained_errors():
            query = self._table("pages").take_offsets(sorted(rows)).select([column, "_rowoffset"])
            batches = query.to_arrow().to_batches()
        return [(each["_rowoffset"].to_numpy(), _as_numpy(each[column])) for each in batches]

    def find_text(self, query: str, limit: int) -> list[tuple[str, int, float]]:
        """The digest, number and BM25 score of the pages that match best. The query has no operators.

        A page scores for each word, and again for each of the query's `phrases` that it has.
        """
        from lancedb.query import BooleanQuery, MatchQuery, Occur, PhraseQuery

        parts = [MatchQuery(words, "words", boost=weight) for words, weight in weighted_words(query)]
        parts += [PhraseQuery(each, "words") for each in phrases(query)]
        asked = BooleanQuery([(Occur.SHOULD, each) for each in parts])
        with self._explained_errors():
            search = self._table("texts").search(asked).select(["digest", "number", "_score"])
            return [(row["digest"], row["number"], row["_score"]) for row in search.limit(limit).to_list()]

    def text_of(self, digest: str, number: int) -> str:
        with self._explained_errors():
            search = self._table("texts").search().where(f"digest = '{digest}' AND number = {number:d}")
            return "".join(row["text"] for row in search.select(["text"]).limit(1).to_list())

    def set_files(self, files: Mapping[str, str]) -> None:
        import pyarrow as pa

        with self._explained_errors():
            table = self._table("files")
            rows = pa.table([list(map(os.fsencode, files)), list(files.values())], schema=table.schema)
            table.add(rows, mode="overwrite")

    def add(self, pages: Sequence[Page | PageText]) -> None:
        """They are all of one kind."""
        import pyarrow as pa

        with self._explained_errors():
            table = self._table("pages" if isinstance(pages[0], Page) else "texts")
            table.add(pa.table(list(zip(*pages, strict=True)), schema=table.schema))
        self._commits += 1
        if self._commits % _COMMITS_BETWEEN_TIDYING == 0:
            self.tidy()

    def remove(self, digests: Collection[str]) -> None:
        """Marks their pages as deleted. `tidy` then erases them."""
        unwanted = set(digests)
        for name in self.page_tables:
            # LanceDB logs a deletion's condition, so this one names rows and not the files' hashes.
            pages = self._read(name, ["digest", "_rowid"]).to_pylist()
            if rows := [str(each["_rowid"]) for each in pages if each["digest"] in unwanted]:
                with self._explained_errors():
                    self._table(name).delete(f"_rowid IN ({', '.join(rows)})")

    def index_texts(self) -> None:
        """Builds the full-text index anew, which also rids it of the words of deleted pages."""
        from lancedb.index import FTS

        if "texts" in self.page_tables:
            with self._explained_errors():
                self._table("texts").create_index("words", config=FTS(**_FULL_TEXT), replace=True)

    def tidy(self) -> None:
        """Merges small commits, and erases deleted rows, old versions and what a killed writer left."""
        # LanceDB warns that this can fail a reader. A search then starts again, on the new version.
        with self._explained_errors(), warnings.catch_warnings(action="ignore", category=UserWarning):
            for name in ("files", *self.page_tables):
                self._table(name).optimize(
                    cleanup_older_than=timedelta(0), delete_unverified=True, compaction_options=_COMPACTION
                )

    def _read(self, name: str, columns: Sequence[str]) -> Any:
        with self._explained_errors():
            return self._table(name).search().select(list(columns)).limit(None).to_arrow()

    def _table(self, name: str) -> Any:
        if name not in self._tables:
            self._tables[name] = lancedb().connect(self.folder).open_table(name)
        return self._tables[name]

    def _create(self) -> None:
        import pyarrow as pa

        plain = {"lance-encoding:compression": "none"}  # codes and vectors do not shrink
        blobs = [pa.field(name, pa.large_binary(), metadata=plain) for name in Page._fields[3:]]
        database = lancedb().connect(self.folder)
        for name, fields in {
            "files": [("path", pa.large_binary()), ("digest", pa.string())],
            "pages": [("digest", pa.string()), ("number", pa.int32()), ("tokens", pa.int32()), *blobs],
        }.items():
            self._tables[name] = database.create_table(name, schema=pa.schema(fields), mode="overwrite")

    def _create_texts(self) -> None:
        import pyarrow as pa

        texts = [(name, pa.large_string()) for name in PageText._fields[2:]]
        schema = pa.schema([("digest", pa.string()), ("number", pa.int32()), *texts])
        self._tables["texts"] = (
            lancedb().connect(self.folder).create_table("texts", schema=schema, mode="overwrite")
        )
        self.page_tables = ("pages", "texts")
        self.index_texts()

    @contextmanager
    def _explained_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, ValueError) as error:  # LanceDB raises nothing narrower
            raise FovealError(
                f"Cannot use the index {self.folder}: {' '.join(str(error).split()):.300}. "
                "Check its disk and its permissions. If it is damaged, make a new one."
            ) from error


def _page_tables(record: IndexRecord | None) -> tuple[str, ...]:
    return ("pages", "texts") if record and record.text else ("pages",)


def _as_numpy(blobs: Any) -> Blobs:
    _, offsets, data = blobs.buffers()
    return np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64, len(blobs) + 1, 8 * blobs.offset)


def lancedb() -> Any:
    os.environ.setdefault("LANCEDB_LOG", "error")  # it would warn of each table that it makes
    with extra("index", "An index"):
        import lancedb
    return lancedb
