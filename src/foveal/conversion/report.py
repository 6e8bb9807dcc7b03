"""What a conversion did, and what its user should check."""

from dataclasses import dataclass, field

from foveal.conversion.readings import Reading
from foveal.media.documents import PageOfFile


@dataclass(frozen=True)
class PageReport:
    """A page that failed, or that has something to check."""

    path: str
    page: int  # from 1
    error: str | None  # why the page, or some of it, is missing. The output says so too.
    warnings: list[str]
    unsure_numbers: list[str]  # the model gave one of their digits a low probability
    unmatched_numbers: list[str]  # the PDF's own text lacks them, or has them less often


@dataclass
class ConversionReport:
    outputs: dict[str, str] = field(default_factory=dict)  # the file that holds each source, by its path
    pages: int = 0  # in those outputs
    read: int = 0  # of those pages, how many were read in this run, and not in an earlier one
    errors: list[str] = field(default_factory=list)  # one for each file or page that failed
    doubts: list[PageReport] = field(default_factory=list)
    text: str | None = None  # the converted document, if no `output` was given


def note_page(report: ConversionReport, path: str, reading: Reading) -> None:
    report.pages += 1
    findings = (reading.error, reading.warnings, reading.unsure_numbers, reading.unmatched_numbers)
    if any(findings):
        report.doubts.append(PageReport(path, reading.number, *findings))
    if reading.error:
        report.errors.append(PageOfFile(path, reading.digest, reading.number).failed(reading.error))
