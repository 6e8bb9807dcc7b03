"""`foveal index` and `foveal search`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from foveal.api.index import Index
from foveal.api.loading import load
from foveal.cli.output import emit, printable
from foveal.errors import FovealError, writing
from foveal.paths import is_directory
from foveal.progress import log

_FOR_EITHER_MODEL = ("device", "threads", "token", "offline")


def update_index(
    folder: str, paths: Sequence[str], loading: Mapping[str, Any], *, as_json: bool, **choices: Any
) -> None:
    with Index(folder, **loading) as index:
        report = index.update(paths, **choices)
    if as_json:
        emit(json.dumps(asdict(report)) + "\n")
    else:
        emit(
            f"Pages: {report.pages:,}. Files: {report.files:,}. Added: {report.added:,}. "
            f"Dropped: {report.dropped:,}. Unreadable: {len(report.errors):,}.\n"
        )


def search_index(
    folder: str,
    query: str,
    k: int,
    loading: Mapping[str, Any],
    *,
    as_json: bool,
    html: Path | None,
    answering: Mapping[str, Any] | None,
) -> None:
    if html and (is_directory(html) or not is_directory(html.parent)):
        raise FovealError(f"--html cannot write {html}. Name a file in a directory that exists.")
    with Index(folder, **loading) as index:
        hits, answer = index.search(query, k), None
        if answering:
            cited = hits[: answering["pages"]]
            index.close()  # one model at a time
            with load(answering["model"], **{name: loading[name] for name in _FOR_EITHER_MODEL}) as model:
                answer = index.answer(query, cited, model, **answering["options"])
            if answer.finish_reason == "length":
                log.warning("The answer was cut at %d tokens.", len(answer.token_ids))
        if html:
            page = index.html(query, hits, answer.text if answer else None)
            with writing(html):
                html.write_text(page, encoding="utf-8")
    if as_json:
        found = [asdict(hit) for hit in hits]
        whole = {"answer": answer.text, "cited": found[: len(cited)], "hits": found} if answer else found
        emit(json.dumps(whole) + "\n")
    elif answer:
        sources = (f"[{n}] {printable(hit.path)}, page {hit.page}\n" for n, hit in enumerate(cited, 1))
        emit(f"{answer.text}\n\n{''.join(sources)}")
    else:
        emit("".join(f"{hit.score:7.3f}  {printable(hit.path)}, page {hit.page}\n" for hit in hits))
