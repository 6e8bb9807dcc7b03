"""Updates an index to match its files. If the process is killed, the next update resumes the work."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from foveal.media.documents import PageOfFile
from foveal.progress.bars import Bar
from foveal.retrieval.record import IndexRecord
from foveal.retrieval.store import Page, PageText, Store
from foveal.retrieval.survey import Survey, survey

_COMMIT_EVERY_S = 2
_COMMIT_EVERY_PAGES = 128
_LABELS = {"texts": "Reading text", "pages": "Embedding"}

# Gives the rows of these pages, in any order. A string says why a page failed.
Fill = Callable[[Sequence[PageOfFile]], Iterable[Page | PageText | str]]


@dataclass(frozen=True)
class IndexReport:
    """What `Index.update` changed, and what the index holds now."""

    files: int  # in the index now
    pages: int
    added: int  # pages that were embedded, or whose text was read
    dropped: int  # pages of files that were deleted or changed
    errors: list[str]  # for each file or page that could not be read


def update(
    store: Store, roots: Sequence[Path], fills: Mapping[str, Fill], record: IndexRecord, drop_missing: bool
) -> IndexReport:
    """Add the new pages and drop the outdated ones. The caller must hold the store's write lock.

    `fills` has the function for each table of pages that the index uses.
    """
    resuming, held = store.unfinished, store.record()
    with store.changing(record):
        store.versions()
        # A run that was stopped may have had other paths, and a new table needs the files from all paths.
        needs_all = resuming or (held is not None and held.id != record.id)
        begun = [Path(name) for name in store.files() if os.path.lexists(name)] if needs_all else []
        return _update(store, [*roots, *begun], fills, drop_missing, resuming)


def _update(
    store: Store, roots: Sequence[Path], fills: Mapping[str, Fill], drop_missing: bool, resuming: bool
) -> IndexReport:
    held = store.files()
    found = survey(roots, held, drop_missing)
    if found.files != held:
        store.set_files(found.files)  # done first, so that no search returns a deleted file

    stored = {table: store.keys(table) for table in fills}
    before = set[tuple[str, int]]().union(*stored.values())
    unused = {digest for digest, _ in before} - set(found.files.values())
    if unused or resuming:
        # Erase them before embedding, which can take hours, fail or be stopped.
        store.remove(unused)
        store.index_texts()
        store.tidy()

    added = set[tuple[str, int]]()
    for table, fill in fills.items():
        added |= _add_pages(store, found, stored[table], fill, _LABELS[table])

    counts = Counter(digest for digest, _ in before | added)
    files = {path: digest for path, digest in found.files.items() if counts[digest]}
    if files != found.files:
        store.set_files(files)
    store.tidy()
    return IndexReport(
        files=len(files),
        pages=sum(counts[digest] for digest in files.values()),
        added=len(added),
        dropped=sum(counts[digest] for digest in unused),
        errors=found.errors,
    )


def _add_pages(
    store: Store, found: Survey, stored: set[tuple[str, int]], fill: Fill, label: str
) -> set[tuple[str, int]]:
    """Fill one table with the pages that it lacks, and return their keys."""
    wanted = [
        PageOfFile(path, digest, number)
        for digest, (path, count) in found.documents.items()
        for number in range(1, count + 1)
        if (digest, number) not in stored
    ]
    added, pending, committed = set[tuple[str, int]](), list[Page | PageText](), time.monotonic()
    try:
        for result in Bar(fill(wanted) if wanted else (), desc=label, total=len(wanted), unit="page"):
            if isinstance(result, str):
                found.fail(result)
            elif (key := (result.digest, result.number)) not in added:  # a worker's task can run twice
                added.add(key)
                pending.append(result)
            if len(pending) >= _COMMIT_EVERY_PAGES or (
                pending and time.monotonic() > committed + _COMMIT_EVERY_S
            ):
                ready, pending, committed = pending, [], time.monotonic()
                store.add(ready)
    finally:
        if pending:
            store.add(pending)
    return added
