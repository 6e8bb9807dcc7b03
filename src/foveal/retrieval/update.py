"""Updates an index to match its files. If the process is killed, the next update resumes the work."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from foveal.progress import Bar
from foveal.retrieval.record import Record
from foveal.retrieval.store import Page, Store
from foveal.retrieval.survey import survey

_COMMIT_EVERY_S = 2
_COMMIT_EVERY_PAGES = 128


class Wanted(NamedTuple):
    path: str
    digest: str
    number: int  # from 1


Embed = Callable[[Sequence[Wanted]], Iterable[Page | str]]  # in any order; a string says why a page failed


@dataclass(frozen=True)
class IndexReport:
    files: int  # in the index now
    pages: int
    added: int  # pages that were embedded
    dropped: int  # pages of files that were deleted or changed
    errors: list[str]  # for each file or page that could not be read


def update(
    store: Store, roots: Sequence[Path], embed: Embed, record: Record, drop_missing: bool
) -> IndexReport:
    """Add the new pages and drop the outdated ones. The caller must hold the store's write lock."""
    resuming = store.unfinished
    with store.changing(record):
        store.versions()
        # A run that was stopped may have had other paths.
        begun = [Path(name) for name in store.files() if os.path.lexists(name)] if resuming else []
        return _update(store, [*roots, *begun], embed, drop_missing)


def _update(store: Store, roots: Sequence[Path], embed: Embed, drop_missing: bool) -> IndexReport:
    held = store.files()
    found = survey(roots, held, drop_missing)
    if found.files != held:
        store.set_files(found.files)  # done first, so that no search returns a deleted file

    keys = store.columns("digest", "number").to_pydict()
    stored, counts = set(zip(keys["digest"], keys["number"], strict=True)), Counter(keys["digest"])
    if unused := counts.keys() - found.files.values():
        # Erase them before embedding, which can take hours, fail or be stopped.
        store.remove(unused)
        store.tidy()

    wanted = [
        Wanted(path, digest, number)
        for digest, (path, count) in found.documents.items()
        for number in range(1, count + 1)
        if (digest, number) not in stored
    ]
    before, pending, committed = len(stored), list[Page](), time.monotonic()
    try:
        for result in Bar(embed(wanted) if wanted else (), desc="Embedding", total=len(wanted), unit="page"):
            if isinstance(result, str):
                found.fail(result)
            elif (key := (result.digest, result.number)) not in stored:  # a worker's task can run twice
                stored.add(key)
                counts[result.digest] += 1
                pending.append(result)
            if len(pending) >= _COMMIT_EVERY_PAGES or (
                pending and time.monotonic() > committed + _COMMIT_EVERY_S
            ):
                ready, pending, committed = pending, [], time.monotonic()
                store.add(ready)
    finally:
        if pending:
            store.add(pending)

    files = {path: digest for path, digest in found.files.items() if counts[digest]}
    if files != found.files:
        store.set_files(files)
    store.tidy()
    return IndexReport(
        files=len(files),
        pages=sum(counts[digest] for digest in files.values()),
        added=len(stored) - before,
        dropped=sum(counts[digest] for digest in unused),
        errors=found.errors,
    )
