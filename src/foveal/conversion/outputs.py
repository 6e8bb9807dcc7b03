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
from foveal.conversion.ledger import Ledger, OutputRecord
from foveal.conversion.names import Owner, output_names
from foveal.conversion.report import ConversionReport, note_page
from foveal.conversion.results import PageResult
from foveal.conversion.sources import Source
from foveal.conversion.whole_files import replacing
from foveal.conversion.writers import WRITERS
from foveal.errors import FovealError
from foveal.media.documents import PageOfFile
from foveal.media.files import digest_of
from foveal.media.folders import resolved
from foveal.options import OutputFormat
from foveal.paths import is_file
from foveal.progress import log
from foveal.progress.bars import counted

ReadPages = Callable[[Iterable[PageOfFile]], Iterable[PageResult]]  # the results come in any order

_SUFFIXES: dict[OutputFormat, str] = {"markdown": ".md", "html": ".html", "json": ".json", "text": ".txt"}


@dataclass(frozen=True)
class OutputDirectory:
    path: Path
    ledger: Ledger
    format: OutputFormat
    password: str | None
    report: ConversionReport

    def convert(self, sources: Sequence[Source], read: ReadPages) -> None:
        owners = {name: each for name, each in self.ledger.owners().items() if self._is_held(name, each)}
        outputs = list(zip(sources, output_names(sources, _SUFFIXES[self.format], owners), strict=True))
        self.ledger.assign((name, Owner(resolved(source.path), source.digest)) for source, name in outputs)

        copies = defaultdict(list)  # files with the same content are read once
        for source, name in outputs:
            copies[source.digest].append((source, name))
        left = {digest: len(self._unread(each[0][0])) for digest, each in copies.items()}
        for source, name in outputs:
            if not left[source.digest]:
                self._finish(source, name)
        unfinished = [each[0][0] for digest, each in copies.items() if left[digest]]
        pages = (page for source in unfinished for page in self._unread(source))
        for result in counted(read(pages) if unfinished else (), "Converting", sum(left.values())):
            self.ledger.add(result)
            self.report.read += 1
            left[result.source_digest] -= 1
            for source, name in () if left[result.source_digest] else copies[result.source_digest]:
                self._finish(source, name)

    def _is_held(self, name: PurePath, owner: Owner) -> bool:
        """A name is free again once both its output and its source are gone."""
        return os.path.lexists(self.path / name) or os.path.lexists(owner.path)

    def _unread(self, source: Source) -> list[PageOfFile]:
        finished = self.ledger.finished_pages(source.digest)
        return [page for page in source.pages() if page.number not in finished]

    def _results(self, source: Source) -> Iterator[PageResult]:
        return (self.ledger.page(source.digest, number) for number in source.numbers)

    def _finish(self, source: Source, name: PurePath) -> None:
        """Write the output unless it is up to date, and report on its pages."""
        failed = [each.number for each in self._unread(source)]  # so it is written again once they are read
        inputs = (source.digest, self.ledger.settings, self.format, source.numbers, failed)
        fingerprint, earlier = hashlib.sha256(repr(inputs).encode()).hexdigest(), self.ledger.output(name)
        files = [self.path / name, *(self.path / each for each in earlier.figures)]
        try:
            if earlier.fingerprint != fingerprint or not all(map(is_file, files)):
                self._write(source, name, fingerprint, earlier)
        except FovealError as error:
            self.report.errors.append(str(error))
            return
        self.report.outputs[str(source.path)] = str(self.path / name)
        for result in self._results(source):
            note_page(self.report, source, result)

    def _write(self, source: Source, name: PurePath, fingerprint: str, earlier: OutputRecord) -> None:
        output, pages = self.path / name, len(source.numbers)
        if output.stem != source.relative.stem:
            log.info("%s goes to %s, because its usual name is taken.", source.path, output)
        with replacing(output) as unfinished, closing(FigureFolder(source, output, self.password)) as figures:
            with unfinished.open("w", encoding="utf-8", newline="\n") as file:
                file.writelines(WRITERS[self.format](_title(source), self._results(source), figures))
            digest = digest_of(unfinished)
            if is_foreign := is_file(output) and digest_of(output) not in (digest, earlier.digest):
                _set_aside(output)
        if pages < earlier.pages and not isinstance(source.numbers, range):
            log.warning("%s had %d pages, and now has only the %d of --pages.", output, earlier.pages, pages)
        saved = [each.relative_to(self.path).as_posix() for each in figures.saved]
        self.ledger.set_output(name, OutputRecord(fingerprint, digest, pages, saved))
        for figure in () if is_foreign else set(earlier.figures) - set(saved):
            if not self.ledger.is_linked(figure):
                with suppress(OSError):
                    (self.path / figure).unlink()
                    (self.path / figure).parent.rmdir()  # if that was its last


def convert_to_stream(
    source: Source, read: ReadPages, output_format: OutputFormat, report: ConversionReport
) -> Generator[str]:
    """The converted document, piece by piece. Its figures are not saved."""
    figures = 0

    def count_figure(result: PageResult, element: Element) -> None:
        nonlocal figures
        figures += element.label == "picture"

    def in_order() -> Iterator[PageResult]:
        early: dict[int, PageResult] = {}
        with closing(counted(read(source.pages()), "Converting", len(source.numbers))) as results:
            for number in source.numbers:
                while number not in early:
                    result = next(results)
                    early[result.number] = result
                report.read += 1
                note_page(report, source, early[number])
                yield early.pop(number)

    yield from WRITERS[output_format](_title(source), in_order(), count_figure)
    if figures:
        log.warning("Figures that were not saved: %d. Add -o DIR to keep them.", figures)


def _title(source: Source) -> str:
    return os.fsencode(source.relative.stem).decode(errors="replace")


def _set_aside(output: Path) -> None:
    """Keep a file that a user wrote or edited, or that holds another document."""
    names = (f"{output.name}.previous{f'.{number}' * (number > 1)}" for number in count(1))
    kept = next(each for each in map(output.with_name, names) if not os.path.lexists(each))
    output.rename(kept)
    log.warning("%s was edited, or is not this conversion's output, so it is kept as %s.", output, kept.name)
