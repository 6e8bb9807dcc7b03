"""Recall, time and size of the index, against f32 brute force and fast-plaid."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.figures import short, table
from benchmarks.machine import describe_machine
from benchmarks.page_vectors import VECTORS, WIDTH, Corpus, Floats
from foveal.retrieval.record import VectorRecord
from foveal.retrieval.search import Searcher
from foveal.retrieval.store import Page, Store

K, SOURCES = 10, 100
OURS = ("Foveal", "Foveal --compact")
Search = Callable[[Floats], Sequence[int]]
Found = list[tuple[Sequence[int], float]]  # for each query: the pages, and the seconds


def brute_force(pages: Floats, at_once: int, query: Floats) -> list[int]:
    parts = (pages[at : at + at_once].reshape(-1, WIDTH) for at in range(0, len(pages), at_once))
    best = [(query @ part.T).reshape(len(query), -1, VECTORS).max(axis=2).sum(axis=0) for part in parts]
    return np.argsort(-np.concatenate(best))[:K].tolist()


def indexed(pages: Floats, folder: Path, compact: bool) -> Search:
    """Through the same store as `foveal index`, with a file for each page."""
    prompts = {"page": "", "before_query": "", "after_query": ""}
    names = {"model": "", "revision": None, "identity": "", "precision": "f32", "prompts": prompts}
    seen = {"inputs": {}, "position_axes": 1, "dpi": 1, "detail": "full", "max_pixels": None}
    record, store = VectorRecord(**names, **seen, width=WIDTH, compact=compact), Store(folder)
    with store.alone(), store.changing(record):
        store.set_files({str(at): f"{at:064x}" for at in range(len(pages))})
        for start in range(0, len(pages), 100):
            some = enumerate(pages[start : start + 100], start)
            store.add([Page.of(f"{at:064x}", 1, vectors, compact) for at, vectors in some])
        store.tidy()
    searcher = Searcher(Store(folder))
    return lambda query: [int(hit.path) for hit in searcher.search(record, query, K)]


def timed(searches: Sequence[Search], queries: Sequence[Floats]) -> list[Found]:
    """They take turns at each query, after one that loads the codes."""
    os.sync()
    found: list[Found] = [[] for _ in searches]
    for query in [queries[0], *queries]:
        for search, own in zip(searches, found, strict=True):
            time.sleep(0.15)  # for BLAS's threads to stop spinning
            started = time.perf_counter()
            own.append((search(query), time.perf_counter() - started))
    return [own[1:] for own in found]


def with_fast_plaid(pages: Floats, queries: Sequence[Floats], folder: Path) -> tuple[float, Found]:
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(arrays := Path(scratch, "arrays.npz"), pages.astype(np.float16), *queries)
        runner = Path(__file__).parent / "runners" / "plaid.py"
        output = subprocess.check_output(
            [peers.fast_plaid() / "bin" / "python", runner, arrays, folder, str(K)]
        )
    return tuple(json.loads(output.splitlines()[-1]))


def rows(corpus: Corpus, count: int, asked: int, plaid: bool, scratch: Path) -> list[list[object]]:
    pages = np.empty((count, VECTORS, WIDTH), np.float32)
    for number in range(count):
        pages[number] = corpus.page(number)
    queries = [*corpus.queries(asked, count), *corpus.texts[:asked]]
    kinds = slice(asked), slice(asked, None)
    # Brute force gets whichever size of product is fastest here.
    forms = [partial(brute_force, pages, at_once) for at_once in (1, 4, 16, 64)]
    searches, builds = [min(forms, key=lambda form: timed([form], queries[:1])[0][0][1])], []
    for name in OURS:
        started = time.perf_counter()
        searches.append(indexed(pages, scratch / name, compact="compact" in name))
        builds.append(time.perf_counter() - started)
    truth, *answers = timed(searches, queries)

    def row(name: str, found: Found, build_s: float | None = None) -> list[object]:
        cells: list[object] = [f"{count:,}", name]
        for kind in kinds:
            pairs = zip(found[kind], truth[kind], strict=True)
            recall = np.mean([len({*ours[0]} & {*exact[0]}) / K for ours, exact in pairs])
            ours, theirs = (
                statistics.median(seconds for _, seconds in each[kind]) for each in (found, truth)
            )
            cells += [f"{recall:.3f}", f"{short(1000 * ours)} ({short(theirs / ours)}x)"]
        size = sum(path.stat().st_size for path in (scratch / name).rglob("*") if path.is_file())
        return [*cells, short((size or pages.nbytes) / count / 1000), short(build_s) if build_s else ""]

    made = [row("f32 brute force", truth), *map(row, OURS, answers, builds)]
    if plaid:
        build_s, found = with_fast_plaid(pages, queries, scratch / "fast-plaid")
        made.append(row("fast-plaid", found, build_s))
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", nargs="+", type=int, default=[1000, 10_000])
    parser.add_argument("--queries", type=int, default=30, help="of each kind, up to 100")
    parser.add_argument("--no-fast-plaid", action="store_true", help="it is slow to build on a CPU")
    given, corpus = parser.parse_args(), Corpus.of(SOURCES)
    head = ["Pages", "", "Planted: recall@10", "ms", "Text: recall@10", "ms", "KB a page", "Build, s"]
    print(f"{describe_machine()}\n")
    for count in given.pages:
        with tempfile.TemporaryDirectory() as scratch:
            made = rows(corpus, count, given.queries, not given.no_fast_plaid, Path(scratch))
        print(table(head, made), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
