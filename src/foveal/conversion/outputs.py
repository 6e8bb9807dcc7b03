"""Converts sources into a directory, where a killed run can be resumed, or one source into a stream."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePath

from foveal.conversion.elements import Element
from foveal.conversion.figures import FigureFolder
from foveal.conversion.ledger import Ledger, Written
from foveal.conversion.names import output_names
from foveal.conversion.readings import EDITION, Reading
from foveal.conversion.report import ConversionReport, note_page
from foveal.conversion.sources import Source
from foveal.conversion.whole_files import replacing
from foveal.conversion.writers import WRITERS
from foveal.errors import FovealError
from foveal.media.documents import PageOfFile
from foveal.media.files import digest_of
from foveal.media.folders import resolved
from foveal.options import OutputFormat
from foveal.paths import is_file
from foveal.progress import counted, log

Read = Callable[[Iterable[PageOfFile]], Iterable[Reading]]  # in any order

_SUFFIXES: dict[OutputFormat, str] = {"markdown": ".md", "html": ".html", "json": ".json", "text": ".txt"}


@dataclass(frozen=True)
class OutputDirectory:
    path: Path
    ledger: Ledger
    format: OutputFormat
    fingerprint: str  # of the model, and of the settings that pages are read with
    password: str | None
    report: ConversionReport

    def convert(self, sources: Sequence[Source], read: Read) -> None:
        names = output_names(sources, _SUFFIXES[self.format], self.ledger.owners())
        outputs = list(zip(sources, names, strict=True))
        self.ledger.assign([(name, resolved(each.path), self._key(each.digest)) for each, name in outputs])

        copies = defaultdict(list)  # files with the same content are read once
        for source, name in outputs:
            copies[source.digest].append((source, name))
        left = {digest: len(self._unread(each[0][0])) for digest, each in copies.items()}
        for source, name in outputs:
            if not left[source.digest]:
                self._finish(source, name)
        unfinished = [each[0][0] for digest, each in copies.items() if left[digest]]
        pages = (page for source in unfinished for page in self._unread(source))
        for reading in counted(read(pages) if unfinished else (), "Converting", sum(left.values())):
            self.ledger.add(self._key(reading.digest), reading)
            self.report.read += 1
            left[reading.digest] -= 1
            for source, name in () if left[reading.digest] else copies[reading.digest]:
                self._finish(source, name)

    def _key(self, digest: str) -> str:
        return _hash(digest, self.fingerprint, EDITION)

    def _unread(self, source: Source) -> list[PageOfFile]:
        finished = self.ledger.finished_pages(self._key(source.digest))
        return [
            PageOfFile(str(source.path), source.digest, each)
            for each in source.numbers
            if each not in finished
        ]

    def _readings(self, source: Source) -> Iterator[Reading]:
        return (self.ledger.reading(self._key(source.digest), number) for number in source.numbers)

    def _finish(self, source: Source, name: PurePath) -> None:
        """Write the output unless it is up to date, and report on its pages."""
        # An output that marks a page as failed has another recipe than one in which that page was read.
        failed = [each.number for each in self._unread(source)]
        recipe = _hash(self._key(source.digest), self.format, source.numbers, failed)
        try:
            if self.ledger.written(name).recipe != recipe or not is_file(self.path / name):
                self._write(source, name, recipe)
        except FovealError as error:
            self.report.errors.append(str(error))
            return
        self.report.outputs[str(source.path)] = str(self.path / name)
        for reading in self._readings(source):
            note_page(self.report, str(source.path), reading)

    def _write(self, source: Source, name: PurePath, recipe: str) -> None:
        output, earlier = self.path / name, self.ledger.written(name)
        if output.stem != source.relative.stem:
            log.info("%s goes to %s, because its usual name is taken.", source.path, output)
        with replacing(output) as unfinished, closing(FigureFolder(source, output, self.password)) as figures:
            with unfinished.open("w", encoding="utf-8", newline="\n") as file:
                file.writelines(WRITERS[self.format](_title(source), self._readings(source), figures))
            digest = digest_of(unfinished)
            is_foreign = is_file(output) and digest_of(output) not in (digest, earlier.digest)
            if is_foreign:
                _set_aside(output)
        saved = [each.relative_to(self.path).as_posix() for each in figures.saved]
        self.ledger.set_written(name, Written(recipe, digest, saved))
        for figure in () if is_foreign else set(earlier.figures) - set(saved):
            if not self.ledger.is_linked(figure):
                with suppress(OSError):
                    (self.path / figure).unlink()
                    (self.path / figure).parent.rmdir()  # if that was its last


def convert_to_stream(
    source: Source, read: Read, output_format: OutputFormat, report: ConversionReport
) -> Generator[str]:
    """The converted document, piece by piece. Its figures are not saved."""
    pictures = 0

    def count_picture(reading: Reading, element: Element) -> None:
        nonlocal pictures
        pictures += element.label == "picture"

    def in_order() -> Iterator[Reading]:
        pages = (PageOfFile(str(source.path), source.digest, number) for number in source.numbers)
        readings, early = counted(read(pages), "Converting", len(source.numbers)), dict[int, Reading]()
        with closing(readings):
            for number in source.numbers:
                while number not in early:
                    reading = next(readings)
                    early[reading.number] = reading
                report.read += 1
                note_page(report, str(source.path), early[number])
                yield early.pop(number)

    yield from WRITERS[output_format](_title(source), in_order(), count_picture)
    if pictures:
        log.warning(
            "Figures that were not saved: %d. Give an output directory with -o to keep them.", pictures
        )


def _title(source: Source) -> str:
    return os.fsencode(source.relative.stem).decode(errors="replace")


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _set_aside(output: Path) -> None:
    """Keep a file that a user wrote or edited, or that holds another document."""
    names = (f"{output.name}.previous{f'.{number}' * (number > 1)}" for number in count(1))
    kept = next(each for each in map(output.with_name, names) if not os.path.lexists(each))
    output.rename(kept)
    log.warning("%s was edited, or holds something else, so it is kept as %s.", output, kept.name)
