"""Turns files and folders into the lines of a batch: one for each file, page or window of a video."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any, Literal

from foveal.api.batches.fingerprints import Fingerprint
from foveal.api.batches.lines import Line, Request
from foveal.api.batches.results import Result, ResultsFile, outcome_of
from foveal.conversion.sources import opened, roots_of
from foveal.errors import MediaError, RequestError
from foveal.media.excerpts import check_start, first_frame_from, seconds_of
from foveal.media.folders import report_left_out, seems_document, seems_video, walk_all
from foveal.media.opening import open_medium
from foveal.media.videos import Video
from foveal.paths import is_file
from foveal.progress import log
from foveal.progress.bars import Bar
from foveal.prompt.messages import Messages, Viewing

Unit = Literal["file", "page"] | float  # a number is the length of a window, in seconds
Place = dict[str, Any]  # a row's path, with its page or its start and end

STALE = "stale"  # the status of an answer that the command no longer asks for
_PLACE_KEYS = ("path", "page", "start", "end")
_SHORTEST_WINDOW_S = 0.01
_MAX_WINDOWS = 100_000  # of one video


@dataclass(frozen=True)
class Row(Line):
    """A line that Foveal made itself. Its results say where in which file the question was asked."""

    place: Place = field(default_factory=dict)

    def request(self, directory: Path) -> Request:
        if self.fault:
            raise MediaError(self.fault)
        return self.fields

    def failed(self, reason: object) -> Result:
        return {"id": self.id, **self.place, "status": "error", "error": str(reason)}

    def answered(self, answer: Result, *, has_schema: bool) -> Result:
        own = {name: value for name, value in answer.items() if name not in ("id", "status", *_PLACE_KEYS)}
        result = super().answered(own, has_schema=has_schema)
        is_invalid = has_schema and "parsed" not in result and result["finish_reason"] == "stop"
        return {"id": self.id, **self.place, "status": "invalid" if is_invalid else outcome_of(own)} | result


def unit_of(each: object) -> Unit:
    if each == "file" or each == "page":
        return "file" if each == "file" else "page"
    try:
        if (seconds := seconds_of(each)) >= _SHORTEST_WINDOW_S:
            return seconds
    except ValueError:
        pass
    raise RequestError(
        f"Wrong option: each is {each!r:.40}, but it must be file, page, or a number of seconds to split "
        f"videos by, from {_SHORTEST_WINDOW_S} up."
    )


def place_columns(unit: Unit) -> list[str]:
    return ["path"] if unit == "file" else ["path", "page"] if unit == "page" else ["path", "start", "end"]


def find_rows(
    prompt: str | Messages, paths: Sequence[str | os.PathLike[str]], unit: Unit, viewing: Viewing
) -> list[Row]:
    """A file or a folder that cannot be read gets one row, with its fault."""
    rows: list[Row] = []

    def fail(path: object, reason: object) -> None:
        rows.append(Row(len(rows) + 1, str(path), fault=str(reason), place={"path": str(path)}))

    wanted, suits = _kind_of_file(unit)
    roots, others, short = roots_of(paths), [], []
    named = set(roots)
    found = walk_all(roots, lambda e: fail(e.filename, f"Cannot read {e.filename}: {e.strerror}."))
    for path in Bar([path for _, path in found], desc="Reading files", unit="file"):
        if path not in named and not suits(path):
            others.append(path)
            continue
        try:
            parts = list(_parts(path, unit, viewing, is_alone=roots == [path]))
        except MediaError as error:
            fail(path, error)
            continue
        short += [] if parts else [path]
        for fragment, place, options in parts:
            request = {"prompt": prompt, "media": [_as_medium(path)], **options}
            rows.append(Row(len(rows) + 1, f"{path}{fragment}", request, place={"path": str(path)} | place))
    report_left_out(others, wanted)
    if short:
        log.warning(
            "Files that have none of the --pages, and were left out: %d, such as %s", len(short), short[0]
        )
    if not rows:
        raise MediaError(
            f"Found no {wanted} to ask about in {', '.join(map(str, roots)):.300}. Check the path and --each."
        )
    return rows


def _kind_of_file(unit: Unit) -> tuple[str, Callable[[Path], bool]]:
    if unit == "file":
        return "images, PDFs or videos", lambda path: seems_document(path) or seems_video(path)
    return ("PDFs or images", seems_document) if unit == "page" else ("videos", seems_video)


def _as_medium(path: Path) -> str:
    """A name that starts like a data URL or a home directory is still a file here."""
    return str(path.absolute() if str(path).startswith(("data:", "~")) else path)


def _parts(
    path: Path, unit: Unit, viewing: Viewing, *, is_alone: bool
) -> Iterator[tuple[str, Place, Request]]:
    """For each row of a file: the end of its id, its place in the file, and the options that choose that."""
    if not is_file(path):
        raise MediaError(
            f"{path} is a broken link, or not a regular file. Save its content to a regular file."
        )
    if unit == "page":
        for number in opened(path, PurePath(path.name), viewing, is_alone=is_alone).numbers:
            yield f"#page={number}", {"page": number}, {"pages": number}
    elif unit != "file":
        for start, end in _windows(path, unit, viewing):
            times = {"start": start, "end": end}
            yield f"#t={start},{end}", times, times
    elif not viewing.pages or not seems_document(path):
        yield "", {}, {}
    elif numbers := opened(path, PurePath(path.name), viewing, is_alone=is_alone).numbers:
        yield "", {}, {"pages": list(numbers)}


def _windows(path: Path, seconds: float, viewing: Viewing) -> list[tuple[float, float]]:
    """The last window can be shorter. An end in which no frame begins joins the window before it."""
    video = open_medium(_as_medium(path), video=True)
    if not isinstance(video, Video) or video.rate is None:
        raise MediaError(
            f"{path} is not a video, so it cannot be split by seconds. Use --each file or --each page."
        )
    first, duration = viewing.start or 0.0, round(video.count / video.rate, 3)
    check_start(first, duration, str(path))
    last = min(viewing.end or duration, duration)
    if (count := math.ceil(round((last - first) / seconds, 6))) > _MAX_WINDOWS:
        raise MediaError(
            f"{path} would be split into {count:,} windows, and the limit is {_MAX_WINDOWS:,}. "
            "Give --each more seconds, or choose a part with --start and --end."
        )
    starts = [round(first + index * seconds, 6) for index in range(max(count, 1))]
    frames = min(first_frame_from(last, video.rate), video.count)
    while len(starts) > 1 and first_frame_from(starts[-1], video.rate) >= frames:
        starts.pop()
    edges = [int(each) if each.is_integer() else each for each in (*starts, last)]
    return list(pairwise(edges))


def follow_files(
    results: ResultsFile,
    rows: Sequence[Line],
    fingerprints_of: Callable[[Sequence[Request]], list[Fingerprint]],
) -> None:
    """Give the earlier answers of files that were moved to their new rows, and mark the rest as stale."""
    ids = {row.id for row in rows}
    unasked = {id_: json.loads(answer) for id_, answer in results.earlier.items() if id_ not in ids}
    by_fingerprint = {each["fingerprint"]: id_ for id_, each in unasked.items() if each.get("fingerprint")}
    new = [row for row in rows if by_fingerprint and not row.fault and row.id not in results.earlier]
    moved = set()
    for row, fingerprint in zip(
        new, fingerprints_of([row.fields for row in new]) if new else (), strict=True
    ):
        if fingerprint in by_fingerprint:
            results.earlier[row.id] = results.earlier[by_fingerprint[fingerprint]]
            moved.add(unasked[by_fingerprint[fingerprint]]["fingerprint"])
    for id_, answer in unasked.items():
        if answer.get("fingerprint") in moved:
            del results.earlier[id_]
        else:
            results.earlier[id_] = json.dumps(answer | {"status": STALE}).encode()
