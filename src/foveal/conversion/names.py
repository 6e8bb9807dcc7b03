"""Gives each source an output of its own."""

import os
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path, PurePath
from typing import NamedTuple

from foveal.conversion.sources import Source
from foveal.media.folders import resolved


class Owner(NamedTuple):
    """The source that an earlier run gave an output to."""

    path: Path
    digest: str


def output_names(sources: Sequence[Source], suffix: str, owners: Mapping[PurePath, Owner]) -> list[PurePath]:
    """Each source's output, relative to the output directory.

    A source keeps its output, even if it has moved. So does a source that was deleted.
    """
    earlier = {_folded(name): owner for name, owner in owners.items()}
    taken = {_folded(each) for source in sources for each in source.relative.parents}
    names: dict[int, PurePath] = {}

    def assign(suits: Callable[[Source, Owner | None], bool]) -> None:
        for index, source in enumerate(sources):
            for rank, name in () if index in names else enumerate(_candidates(source.relative, suffix)):
                key = _folded(name)
                if key not in taken and suits(source, earlier.get(key)):
                    names[index] = name
                    taken.add(key)
                    break
                if rank and key not in taken and key not in earlier:
                    break  # no later name can have an owner

    def has_moved(source: Source, owner: Owner | None) -> bool:
        return owner is not None and owner.path.name == source.path.name and not os.path.lexists(owner.path)

    assign(lambda source, owner: owner is not None and owner.path == resolved(source.path))
    assign(
        lambda source, owner: owner is not None and owner.digest == source.digest and has_moved(source, owner)
    )
    assign(lambda source, owner: owner is None or has_moved(source, owner))
    return [names[index] for index in range(len(sources))]


def _candidates(relative: PurePath, suffix: str) -> Iterator[PurePath]:
    yield relative.with_name(relative.stem + suffix)
    yield relative.with_name(relative.name + suffix)
    yield from (relative.with_name(f"{relative.name}.{number}{suffix}") for number in count(2))


def _folded(name: PurePath) -> str:
    """Some file systems take names for the same if they differ only in case or in how accents are coded."""
    return unicodedata.normalize("NFC", name.as_posix()).casefold()
