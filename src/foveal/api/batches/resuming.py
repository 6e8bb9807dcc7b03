"""Decides which answers of an earlier run still hold."""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from foveal.api.batches.fingerprints import Fingerprint
from foveal.api.batches.lines import Line, Request, tasks_of
from foveal.api.batches.old_outputs import OldRecord
from foveal.api.batches.results import PREVIOUS_ANSWER, Outcome, Result, ResultsFile, outcome_of
from foveal.errors import RequestError
from foveal.progress import log

_CHANGED = "Answers to replace, because their line, media, options or model changed: %d."
_UNKNOWN = "Answers to replace, because nothing records which line, media and model produced them: %d."
_OTHER_IDS = "Answers to ids that are not in the batch: %d. They stay at the end of the output, unchecked."
_ADOPTED = (
    "Answers kept from an earlier Foveal: %d. Their lines and options are the same, but that version "
    "recorded neither --context nor the content of the media and the model. It also left out content tags, "
    "such as DocTags, and some templates' later system messages. If any of that matters here, delete the "
    "output."
)
_UNCHECKED = (
    "Answers that cannot be checked, because their line now has an error: %d. Each is kept beside the "
    "error as "
    f'"{PREVIOUS_ANSWER}", and is restored once you fix the error, if it is still up to date.'
)
_FOR_FILES = {
    _CHANGED: "Answers to replace, because their file, the prompt, the options or the model changed: %d.",
    _OTHER_IDS: (
        "Answers about files, pages or windows that this run does not ask about: %d. They stay at the end "
        "of the "
        'JSON Lines file with the status "stale", and a CSV leaves them out.'
    ),
}


def resume(
    results: ResultsFile,
    lines: Sequence[Line],
    directory: Path,
    fingerprints_of: Callable[[Sequence[Request]], list[Fingerprint]],
    read_old_record: Callable[[], OldRecord],
    *,
    has_schema: bool,
    of_files: bool,
) -> dict[int, Outcome]:
    """Drop the answers that no longer hold. Gives the numbers of the lines that need no new result.

    With `of_files`, the lines are rows of --each, which all have one prompt. A slip in it would cost every
    answer, so the output is copied first if none holds.
    """
    # A line with a fault has no id of its own. A row with one has, and its file may be readable again later.
    tasks, errors = tasks_of(
        [line for line in lines if (of_files or not line.fault) and line.id in results.earlier], directory
    )
    checks: list[tuple[Line, Request, Fingerprint]] = [(line, {}, error) for line, error in errors]
    if tasks:
        found = fingerprints_of([request for _, request in tasks])
        checks += [(*task, fingerprint) for task, fingerprint in zip(tasks, found, strict=True)]

    old_record = cache(read_old_record)  # read only if it is needed
    settled, notes, unrecorded = {}, Counter[str | None](), False
    for line, request, fingerprint in checks:
        result, note = _judge(json.loads(results.earlier[line.id]), line, request, fingerprint, old_record)
        notes[note] += 1
        # Such an answer from an earlier Foveal may well be right, and may have taken hours.
        unrecorded |= note == _UNKNOWN and fingerprint is not None
        if result:
            result = result if "error" in result else line.answered(result, has_schema=has_schema)
            results.keep(line.number, result)
            settled[line.number] = outcome_of(result)
    ids = {line.id for line in lines}
    for id_, answer in results.earlier.items():
        if id_ not in ids:
            results.keep(math.inf, json.loads(answer))
            notes[_OTHER_IDS] += 1
    loses_all = of_files and notes[_CHANGED] > 0 and not notes[None]
    copy = results.back_up() if unrecorded or loses_all else None
    results.rewrite()
    for note in filter(None, notes):
        log.warning(_FOR_FILES.get(note, note) if of_files else note, notes[note])
    if copy:
        log.warning("The earlier output is kept as %s.", copy)
    return settled


def _judge(
    answer: Result,
    line: Line,
    request: Request,
    fingerprint: Fingerprint,
    old_record: Callable[[], OldRecord],
) -> tuple[Result | None, str | None]:
    """The line's result, or None if it must be answered again, and what the user is told."""
    if isinstance(fingerprint, RequestError):
        # Media can be missing for a moment, as on a disk that is not mounted. That must cost no answer.
        return line.failed(fingerprint) | {PREVIOUS_ANSWER: answer}, _UNCHECKED
    if fingerprint is None:
        return None, _UNKNOWN
    if "fingerprint" in answer:
        return (answer, None) if answer["fingerprint"] == fingerprint else (None, _CHANGED)
    if old_record().matches(line, request):
        return answer | {"fingerprint": fingerprint}, _ADOPTED
    return None, _CHANGED if old_record().has(line) else _UNKNOWN
