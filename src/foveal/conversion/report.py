"""What a conversion did, and what its user should check."""

from dataclasses import dataclass, field

from foveal.conversion.results import PageResult
from foveal.conversion.sources import Source
from foveal.media.documents import PageOfFile


@dataclass(frozen=True)
class PageReport:
    """A page that failed, or that has something to check."""

    path: str
    page: int  # from 1
    error: str | None  # why the page, or some of it, is missing. The output says so too.
    warnings: list[str]
    unsure_numbers: list[str]  # the model gave one of their digits a low probability
    unmatched_numbers: list[str]  # the model wrote them, but the PDF's own text lacks them
    missing_numbers: list[str]  # the PDF's own text has them, but the model did not write them


@dataclass
class ConversionReport:
    """What `foveal.convert` wrote, what failed, and which pages to check."""

    outputs: dict[str, str] = field(default_factory=dict)  # the file that holds each source, by its path
    pages: int = 0  # in those outputs
    read: int = 0  # of those pages, how many were read in this run, and not in an earlier one
    blank: dict[str, list[int]] = field(default_factory=dict)  # each source's pages that were taken as blank
    errors: list[str] = field(default_factory=list)  # one for each file or page that failed
    doubts: list[PageReport] = field(default_factory=list)
    text: str | None = None  # the converted document, if no `output` was given


def note_page(report: ConversionReport, source: Source, result: PageResult) -> None:
    """Warnings about the whole file go with its first page."""
    path, report.pages = str(source.path), report.pages + 1
    of_file = source.warnings if result.number == source.numbers[0] else ()
    warnings = list(dict.fromkeys([*of_file, *result.warnings]))
    numbers = (result.unsure_numbers, result.unmatched_numbers, result.missing_numbers)
    if result.error or warnings or any(numbers):
        report.doubts.append(PageReport(path, result.number, result.error, warnings, *numbers))
    if result.error:
        report.errors.append(PageOfFile(path, source.digest, result.number).failed(result.error))
    elif not result.parts:
        report.blank.setdefault(path, []).append(result.number)
