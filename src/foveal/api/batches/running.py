"""Runs a batch: JSON lines in, JSON lines out."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from foveal.api.batches.fingerprints import Fingerprint, Fingerprinter
from foveal.api.batches.lines import Line, Request, Task, read_lines, tasks_of
from foveal.api.batches.old_outputs import OldRecord
from foveal.api.batches.parsed import has_schema
from foveal.api.batches.results import Outcome, Result, Results, ResultsFile, open_results, outcome_of
from foveal.api.batches.resuming import resume
from foveal.api.batches.rows import follow_files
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
    """How many lines of a batch were done, were cut short or failed, including those of earlier runs."""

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

    If `output` is a file that already has answers, those that are up to date are kept. If it is a
    function, it is called with each result as soon as that is ready.
    `model` is a loaded model, or a name that is loaded only if a line needs an answer.
    `options` are those of `Model.generate`, which a line can override, and those of `load`.
    `ray` is the address of a Ray cluster, or "local".
    """
    run = BatchRun.of(model, ray, options)
    lines = read_lines(source := user_path(batch))
    destination = output if callable(output) else user_path(output)
    if isinstance(destination, Path) and destination.exists() and destination.samefile(source):
        raise FovealError(
            f"{output} is the batch itself, and writing to it would destroy the input. Give another file "
            "for the answers."
        )
    with open_results(destination) as results:
        return run.answer(lines, source.parent, results)


@dataclass(frozen=True)
class BatchRun:
    """What all the lines of a batch share."""

    options: Mapping[str, Any]  # as they were given
    settings: RequestSettings
    loading: LoadSettings
    loaded: Model | None
    ray: str | None

    @classmethod
    def of(cls, model: Model | str | os.PathLike[str], ray: str | None, options: Mapping[str, Any]) -> Self:
        load_options = {
            name: value for name, value in stated(options).items() if name in LoadSettings.model_fields
        }
        settings = RequestSettings.from_options(
            {name: value for name, value in options.items() if name not in LoadSettings.model_fields}
        )
        loaded = model if isinstance(model, Model) else None
        return cls(options, settings, loading_of(model, load_options), loaded, ray)

    def answer(
        self,
        lines: Sequence[Line],
        directory: Path,
        results: Results | ResultsFile,
        *,
        of_files: bool = False,
    ) -> BatchReport:
        """Answer the lines that `results` lacks. `of_files` says that they are rows of --each."""
        noun = "rows" if of_files else "lines"
        with nullcontext(self.loaded) if self.ray is None else connected(self.ray, self.loading) as runner:
            settled: dict[int, Outcome] = {}
            if isinstance(results, ResultsFile):
                settled = self._resume(lines, directory, results, runner, of_files=of_files)
            outcomes, reported = Counter(settled.values()), time.monotonic()
            if isinstance(results, ResultsFile) and (answered := outcomes["done"] + outcomes["cut"]):
                log.info("%s already answers %d of %d %s.", results.path.name, answered, len(lines), noun)
            todo = [line for line in lines if line.number not in settled]
            for line, result in _results(todo, directory, self.settings, runner, self.loading):
                results.add(line.number, result)
                outcomes[outcome_of(result)] += 1
                if time.monotonic() > reported + _REPORT_EVERY_S and outcomes.total() < len(lines):
                    _report(outcomes, len(lines), noun)
                    reported = time.monotonic()
            _report(outcomes, len(lines), noun)
        return BatchReport(outcomes["done"], outcomes["cut"], outcomes["error"])

    def _resume(
        self, lines: Sequence[Line], directory: Path, results: ResultsFile, runner: Runner, *, of_files: bool
    ) -> dict[int, Outcome]:
        old_record = partial(OldRecord, results.path, self.loading, self.options, self.settings)
        fingerprints = partial(_fingerprints, settings=self.settings, runner=runner, loading=self.loading)
        if of_files:
            follow_files(results, lines, fingerprints)
        schema = has_schema(self.settings)
        return resume(
            results, lines, directory, fingerprints, old_record, has_schema=schema, of_files=of_files
        )


def _report(outcomes: Counter[Outcome], lines: int, noun: str) -> None:
    counts = (outcomes.total(), lines, noun, outcomes["done"], outcomes["cut"], outcomes["error"])
    log.info(
        "%d of %d %s: %d done, %d cut by --max-tokens, the context or a loop, %d with an error.", *counts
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
            fields = answer_fields(outcome) | {"fingerprint": fingerprint}
            yield line, line.answered(fields, has_schema=has_schema(settings))
