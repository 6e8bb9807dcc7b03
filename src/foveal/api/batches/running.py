"""Runs a batch: JSON lines in, JSON lines out."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Unpack

from foveal.api.batches.fingerprints import Fingerprint, Fingerprinter
from foveal.api.batches.lines import Line, Request, Task, read_lines, tasks_of
from foveal.api.batches.old_outputs import OldRecord
from foveal.api.batches.results import Outcome, Result, ResultsFile, open_results, outcome_of
from foveal.api.batches.resuming import resume
from foveal.api.cluster import Cluster, connected
from foveal.api.loading import load_model
from foveal.api.model import Model, frontend_of
from foveal.api.runners import Runner, call_with_manifest, loading_of
from foveal.api.settings import LoadSettings
from foveal.errors import FovealError, RequestError
from foveal.frontend.answers import answer_fields
from foveal.frontend.settings import RequestSettings
from foveal.frontend.validation import stated
from foveal.manifest import Manifest
from foveal.options import DEFAULT_MODEL, BatchOptions
from foveal.paths import user_path
from foveal.progress import log

_REPORT_EVERY_S = 5


@dataclass(frozen=True)
class BatchReport:
    """How the lines of a batch ended, including those that an earlier run answered."""

    done: int
    cut: int  # by max_tokens, the context or repetition_detection
    failed: int


def run_batch(
    batch: str | os.PathLike[str],
    output: str | os.PathLike[str] | Callable[[Result], object],
    model: Model | str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    ray: str | None = None,
    **options: Unpack[BatchOptions],
) -> BatchReport:
    """Answer each line of the JSON Lines file `batch`, as `foveal run --batch` does.

    If `output` is a file that already holds answers, those that still hold are kept. If it is a function,
    it is called with each result as that finishes.
    `model` is a loaded model, or a name that is loaded only if a line needs an answer.
    `options` are those of `Model.generate`, which a line can override, and those of `load`.
    `ray` is the address of a Ray cluster, or "local".
    """
    load_options = {
        name: value for name, value in stated(options).items() if name in LoadSettings.model_fields
    }
    settings = RequestSettings.from_options(
        {name: value for name, value in options.items() if name not in LoadSettings.model_fields}
    )
    loading = loading_of(model, load_options)
    loaded = model if isinstance(model, Model) else None

    lines = read_lines(source := user_path(batch))
    destination = output if callable(output) else user_path(output)
    if isinstance(destination, Path) and destination.exists() and destination.samefile(source):
        raise FovealError(f"{output} is the batch itself. Give another file for the answers.")
    with open_results(destination) as results, ExitStack() as stack:
        cluster = None if ray is None else stack.enter_context(connected(ray, loading))
        settled: dict[int, Outcome] = {}
        if isinstance(results, ResultsFile):
            old_record = partial(OldRecord, results.path, loading, options, settings)
            fingerprints = partial(
                _fingerprints, settings=settings, runner=cluster or loaded, loading=loading
            )
            settled = resume(results, lines, source.parent, fingerprints, old_record)
        outcomes, reported = Counter(settled.values()), time.monotonic()
        if answered := outcomes["done"] + outcomes["cut"]:
            log.info("%s already answers %d of %d lines.", output, answered, len(lines))
        todo = [line for line in lines if line.number not in settled]
        for line, result in _results(todo, source.parent, settings, cluster or loaded, loading):
            results.add(line.number, result)
            outcomes[outcome_of(result)] += 1
            if time.monotonic() > reported + _REPORT_EVERY_S and outcomes.total() < len(lines):
                _report(outcomes, len(lines))
                reported = time.monotonic()
        _report(outcomes, len(lines))
    return BatchReport(outcomes["done"], outcomes["cut"], outcomes["error"])


def _report(outcomes: Counter[Outcome], lines: int) -> None:
    counts = (outcomes.total(), lines, outcomes["done"], outcomes["cut"], outcomes["error"])
    log.info(
        "%d of %d lines: %d done, %d cut by --max-tokens, the context or a loop, %d with an error.", *counts
    )


def _fingerprints(
    requests: Sequence[Request], settings: RequestSettings, runner: Runner, loading: LoadSettings
) -> list[Fingerprint]:
    def work(manifest: Manifest, loading: LoadSettings) -> list[Fingerprint]:
        return Fingerprinter(manifest, loading, settings).of_each(requests)

    return call_with_manifest(runner, loading, work)


def _results(
    lines: Sequence[Line],
    directory: Path,
    settings: RequestSettings,
    runner: Runner,
    loading: LoadSettings,
) -> Iterator[tuple[Line, Result]]:
    tasks, errors = tasks_of(lines, directory)
    yield from ((line, line.failed(error)) for line, error in errors)
    if not tasks:
        return
    work = partial(_answers, loading=loading, settings=settings)
    if isinstance(runner, Cluster):
        yield from runner.map(work, tasks, group=2 * loading.max_batch)
    elif runner:
        yield from work(runner, tasks)
    else:
        with load_model(loading) as model:
            yield from work(model, tasks)


def _answers(
    model: Model, tasks: Sequence[Task], loading: LoadSettings, settings: RequestSettings
) -> Iterator[tuple[Line, Result]]:
    frontend = frontend_of(model)
    fingerprinter, fingerprints = Fingerprinter(frontend.manifest, loading, settings), dict[int, str | None]()

    def requests() -> Iterator[Request]:
        # A medium is hashed before it is read. If it changes in between, the next run answers it again.
        for index, (_, request) in enumerate(tasks):
            with suppress(RequestError):  # the model reports it as the line's error
                fingerprints[index] = fingerprinter.of(request)
            yield request

    for index, outcome in frontend.batch(requests(), settings):
        line, fingerprint = tasks[index][0], fingerprints.pop(index, None)
        if isinstance(outcome, FovealError):
            yield line, line.failed(outcome)
        else:
            yield line, {"id": line.id, **answer_fields(outcome), "fingerprint": fingerprint}
