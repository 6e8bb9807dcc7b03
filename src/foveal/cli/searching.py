"""`foveal index` and `foveal search`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from foveal.api.index import Index, question_about
from foveal.api.loading import load_model
from foveal.api.model import frontend_of
from foveal.api.settings import LoadSettings
from foveal.cli.output import emit, printable
from foveal.errors import FovealError, writing
from foveal.frontend.settings import RequestSettings
from foveal.options import SearchMode
from foveal.paths import is_directory
from foveal.progress import log
from foveal.retrieval.update import IndexReport


@dataclass(frozen=True)
class Answering:
    """How `foveal search --answer` answers from the best pages."""

    loading: LoadSettings
    settings: RequestSettings
    pages: int


def print_report(report: IndexReport, *, as_json: bool) -> None:
    if as_json:
        emit(json.dumps(asdict(report)) + "\n")
    else:
        emit(
            f"Pages: {report.pages:,}. Files: {report.files:,}. Added: {report.added:,}. "
            f"Dropped: {report.dropped:,}. Unreadable: {len(report.errors):,}.\n"
        )


def search_index(
    index: Index,
    query: str,
    k: int,
    *,
    mode: SearchMode | None,
    instruction: str | None = None,
    as_json: bool,
    html: Path | None,
    answering: Answering | None,
) -> None:
    if html and (is_directory(html) or not is_directory(html.parent)):
        raise FovealError(f"--html cannot write {html}. Name a file in a directory that exists.")
    hits, answer = index.search(query, k, mode=mode, instruction=instruction), None
    if not hits and not answering:
        log.info("No page was found.")
    if answering:
        cited = hits[: answering.pages]
        index.close()  # so that only one model is loaded at a time
        messages = question_about(index, query, cited)
        with load_model(answering.loading) as model:
            answer = frontend_of(model).stream(messages, (), answering.settings).answer
        if answer.finish_reason == "length":
            log.warning("The answer was cut at %d tokens.", len(answer.token_ids))
    if html:
        page = index.html(query, hits, answer.text if answer else None, mode=mode)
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
