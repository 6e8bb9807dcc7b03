"""`foveal list` and `foveal remove`."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from foveal.cli.output import emit, printable
from foveal.compiler.inventory import Entry, entries, named
from foveal.compiler.staging import discard
from foveal.errors import FovealError
from foveal.home import home
from foveal.options import Precision
from foveal.packed_folders import discard_orphans
from foveal.progress import log

_HEAD = ("MODEL", "REVISION", "PRECISION", "TARGET", "SIZE")


def print_entries(*, as_json: bool) -> None:
    held = list(entries())
    if as_json:
        facts = [asdict(each) | {"bytes": each.size(), "packed_bytes": each.packed_size()} for each in held]
        emit(json.dumps(facts, default=str) + "\n")
    elif held:
        rows = [_HEAD, *map(_cells, held)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        emit("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows))
    else:
        log.info("There is no compiled model under %s.", home())


def remove_entries(names: Sequence[str], precision: Precision | None) -> None:
    """Delete these compiled models, or all if none is named. If a name is unknown, nothing is deleted."""
    held = list(entries())
    chosen = [] if names else held
    for name in names:
        found = named(held, name)
        if not any(precision in (None, each.precision) for each in found):
            raise FovealError(
                f"{home()} has no compiled form of {name}{f' in {precision}' if precision else ''}. "
                "foveal list shows what it has."
            )
        chosen += found
    for entry in dict.fromkeys(each for each in chosen if precision in (None, each.precision)):
        line = " ".join(_cells(entry))
        discard(entry.path)
        emit(f"Removed {line}\n")
    discard_orphans(and_the_rest=not names and precision is None)


def _cells(entry: Entry) -> tuple[str, ...]:
    precision = f"{entry.precision}, calibrated" if entry.calibrated else entry.precision
    facts = (entry.model, (entry.revision or "")[:8], precision, entry.target)
    return *(
        printable(each or "-") for each in facts
    ), f"{(entry.size() + entry.packed_size()) / 1e6:,.1f} MB"
