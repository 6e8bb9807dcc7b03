"""Gives each source an output of its own."""

import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path, PurePath

from foveal.conversion.sources import Source
from foveal.media.folders import resolved


def output_names(sources: Sequence[Source], suffix: str, owners: Mapping[PurePath, Path]) -> list[PurePath]:
    """Each source's output, relative to the output directory.

    `owners` has the source of each earlier output. A source keeps its output for as long as it exists.
    """
    taken = {_folded(name): owner for name, owner in owners.items() if os.path.lexists(owner)}
    folders = {_folded(each) for source in sources for each in source.relative.parents}
    names = []
    for source in sources:
        place = resolved(source.path)
        for name in _candidates(source.relative, suffix):
            if _folded(name) not in folders and taken.setdefault(_folded(name), place) == place:
                names.append(name)
                break
    return names


def _candidates(relative: PurePath, suffix: str) -> Iterator[PurePath]:
    yield relative.with_name(relative.stem + suffix)
    yield relative.with_name(relative.name + suffix)
    yield from (relative.with_name(f"{relative.name}.{number}{suffix}") for number in count(2))


def _folded(name: PurePath) -> str:
    """Some file systems take names for the same if they differ only in case or in how accents are coded."""
    return unicodedata.normalize("NFC", name.as_posix()).casefold()
