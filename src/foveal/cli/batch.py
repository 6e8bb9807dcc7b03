"""`foveal run --batch`: JSON lines in, JSON lines out."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from foveal.api.cluster import Cluster, connected
from foveal.api.loading import load
from foveal.api.model import Model
from foveal.cli.answers import answer_fields
from foveal.cli.batch_input import Line, Request, Task, read_lines, tasks_of
from foveal.cli.fingerprints import Fingerprinter
from foveal.cli.results import Outcome, Result, ResultsFile, open_results, outcome_of
from foveal.cli.resuming import resume
from foveal.errors import FovealError, RequestError
from foveal.progress import log

_REPORT_EVERY_S = 5


def run_batch(
    source: Path, output: Path | None, loading: Mapping[str, Any], options: Mapping[str, Any], ray: str | None
) -> None:
    lines = read_lines(source)
    if output is not None and output.exists() and output.samefile(source):
        raise FovealError(f"{output} is the batch itself. Give another file for the answers.")
    with open_results(output) as results, ExitStack() as stack:
        cluster = None if ray is None else stack.enter_context(connected(ray, loading))
        settled: dict[int, Outcome] = {}
        if isinstance(results, ResultsFile):
            settled = resume(results, lines, source.parent, loading, options, cluster)
        outcomes, reported = Counter(settled.values()), time.monotonic()
        if answered := outcomes["done"] + outcomes["cut"]:
            log.info("%s already answers %d of %d lines.", output, answered, len(lines))
        todo = [line for line in lines if line.number not in settled]
        for line, result in _results(todo, source.parent, loading, options, cluster):
            results.add(line.number, result)
            outcomes[outcome_of(result)] += 1
            if time.monotonic() > reported + _REPORT_EVERY_S and outcomes.total() < len(lines):
                _report(outcomes, len(lines))
                reported = time.monotonic()
        _report(outcomes, len(lines))


def _report(outcomes: Counter[Outcome], lines: int) -> None:
    counts = (outcomes.total(), lines, outcomes["done"], outcomes["cut"], outcomes["error"])
    log.info("%d of %d lines: %d done, %d cut by --max-tokens or the context, %d with an error.", *counts)


def _results(
    lines: Sequence[Line],
    directory: Path,
    loading: Mapping[str, Any],
    options: Mapping[str, Any],
    cluster: Cluster | None,
) -> Iterator[tuple[Line, Result]]:
    tasks, errors = tasks_of(lines, directory)
    yield from ((line, line.failed(error)) for line, error in errors)
    work = partial(_answers, loading=loading, options=options)
    if tasks and cluster:
        yield from cluster.map(work, tasks, group=2 * loading["max_batch"])
    elif tasks:
        with load(**loading) as model:
            yield from work(model, tasks)


def _answers(
    model: Model, tasks: Sequence[Task], loading: Mapping[str, Any], options: Mapping[str, Any]
) -> Iterator[tuple[Line, Result]]:
    fingerprinter, fingerprints = Fingerprinter(model._manifest, loading, options), dict[int, str | None]()

    def requests() -> Iterator[Request]:
        # A medium is hashed before it is read. If it changes in between, the next run answers it again.
        for index, (_, request) in enumerate(tasks):
            with suppress(RequestError):  # the model reports it as the line's error
                fingerprints[index] = fingerprinter.of(request)
            yield request

    for index, outcome in model.batch(requests(), **options):
        line, fingerprint = tasks[index][0], fingerprints.pop(index, None)
        if isinstance(outcome, FovealError):
            yield line, line.failed(outcome)
        else:
            yield line, {"id": line.id, **answer_fields(outcome), "fingerprint": fingerprint}
