"""Asks one question about every file, page or window of a video, as a batch."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Unpack

from foveal.api.batches.cells import choice_column, schema_columns
from foveal.api.batches.results import Result, Results, ResultsFile, open_results
from foveal.api.batches.rows import Unit, find_rows, place_columns, unit_of
from foveal.api.batches.running import BatchReport, BatchRun
from foveal.api.batches.tables import TableFile, record_of
from foveal.api.model import Model
from foveal.errors import FovealError, RequestError
from foveal.frontend.settings import RequestSettings
from foveal.frontend.validation import listed
from foveal.options import DEFAULT_MODEL, BatchOptions
from foveal.paths import is_directory, is_file, user_path
from foveal.prompt.messages import Messages, read_turns

_MAX_SCHEMA_COLUMNS = 4096  # a schema whose references nest can name millions of fields


def run_each(
    prompt: str | Messages,
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str] | Callable[[Result], object],
    model: Model | str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    each: Literal["file", "page"] | float | str = "file",
    ray: str | None = None,
    **options: Unpack[BatchOptions],
) -> BatchReport:
    """Ask `prompt` about everything under `paths`, as `foveal run --each` does.

    `each` is "file", "page", or a number of seconds, which splits each video into windows of that length.
    If `output` is a .csv or .jsonl file that already has answers, those that are up to date are kept. If it
    is a function, it is called with each row as soon as that is ready.
    The other arguments are those of `run_batch`.
    """
    unit, run = unit_of(each), BatchRun.of(model, ray, options)
    destination = output if callable(output) else _checked_output(user_path(output))
    _check_prompt(prompt)
    given = [paths] if isinstance(paths, str | os.PathLike) else list(listed(paths, "paths"))
    if not given:
        raise RequestError("--each needs files or folders to ask about. Give one or more after the prompt.")
    rows = find_rows(prompt, given, unit, run.settings)
    with _open_output(destination, _columns(unit, run.settings, options)) as results:
        return run.answer(rows, Path(), results, of_files=True)


def _check_prompt(prompt: str | Messages) -> None:
    """A wrong prompt is reported once, and not in every row."""
    read_turns(prompt, ())
    try:
        json.dumps(prompt)
    except TypeError as error:
        raise RequestError(f"The messages must be JSON ({error}). Give their media as paths.") from error


def _checked_output(path: Path) -> Path:
    is_device = path.exists() and not is_file(path) and not is_directory(path)
    if path.suffix.lower() not in (".csv", ".jsonl") and not is_device and path.parts[:2] != ("/", "dev"):
        raise FovealError(f"The output's name must end in .csv or .jsonl, but it is {path}. Rename it.")
    if path.suffix.lower() == ".csv" and path.exists() and not is_file(path):
        raise FovealError(
            f"{path} is not a regular file, so the table cannot be written there. Give another name."
        )
    return path


def _columns(unit: Unit, settings: RequestSettings, options: Mapping[str, Any]) -> list[str]:
    schema = settings.grammar and settings.grammar.schema
    fields = islice(schema_columns(json.loads(schema)), _MAX_SCHEMA_COLUMNS) if schema else ()
    return [*place_columns(unit), "status", "text", *fields, *map(choice_column, options.get("choice") or ())]


@contextmanager
def _open_output(
    output: Path | Callable[[Result], object], columns: Sequence[str]
) -> Iterator[Results | ResultsFile]:
    if not isinstance(output, Path) or output.suffix.lower() != ".csv":
        with open_results(output) as results:
            yield results
        return
    table = output.resolve()
    with open_results(record_of(table), partial(TableFile, table=table, columns=columns)) as results:
        try:
            yield results
        except BaseException:
            if isinstance(results, TableFile):
                results.catch_up()
            raise
