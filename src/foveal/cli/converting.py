"""What `foveal convert` prints."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict

from foveal.cli.output import emit, printable
from foveal.conversion.report import ConversionReport
from foveal.progress import log
from foveal.progress.bars import Bar

_MOST_NUMBERS = 30  # that are listed for one page. --json has them all.


def emit_beside_bar(text: str) -> None:
    with Bar.external_write_mode(sys.stdout):
        emit(text)


def print_report(report: ConversionReport, *, has_directory: bool, as_json: bool) -> None:
    """The errors come last, where they are seen even after a long list."""
    for path, pages in report.blank.items():
        log.info("%s", *_listed(f"Blank pages of {printable(path)}", list(map(str, pages))))
    for page in report.doubts:
        findings = [
            *map(printable, page.warnings),
            *_listed("Numbers that the model was unsure of", page.unsure_numbers),
            *_listed("Numbers that the PDF's own text lacks", page.unmatched_numbers),
            *_listed("Numbers of the PDF's own text that the model left out", page.missing_numbers),
        ]
        if findings:
            log.warning("Check page %d of %s:\n  %s", page.page, printable(page.path), "\n  ".join(findings))
    for error in report.errors:
        log.error("Failed: %s", printable(error))
    if as_json:
        emit(json.dumps({name: value for name, value in asdict(report).items() if name != "text"}) + "\n")
    elif has_directory:
        emit(
            f"Files: {len(report.outputs):,}. Pages: {report.pages:,}. Read in this run: {report.read:,}. "
            f"Pages to check: {len(report.doubts):,}. Failures: {len(report.errors):,}.\n"
        )


def _listed(title: str, numbers: Sequence[str]) -> list[str]:
    more = f" and {len(numbers) - _MOST_NUMBERS:,} more" if len(numbers) > _MOST_NUMBERS else ""
    return [f"{title}: {'  '.join(numbers[:_MOST_NUMBERS])}{more}"] if numbers else []
