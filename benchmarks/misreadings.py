"""How many misread numbers the doubts of `foveal convert` catch, and how many right ones they list too."""

import argparse
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import foveal
from benchmarks.figures import table
from benchmarks.generated_pages import KnownPage, known_page
from benchmarks.machine import describe_machine
from foveal.conversion.confidence import NUMBER

# Rows, columns and the font's size in points. The print is small, since larger print is seldom misread.
TABLES = [(20, 6, 6), (16, 7, 5), (24, 5, 4.5)]
SCAN_DPI = 120
BORN_DIGITAL_SCALE = 0.7  # of the font, since a page that is drawn afresh is sharper than a scan


def tally(known: KnownPage, text: str, lists: dict[str, set[str]]) -> Counter[tuple[str, bool]]:
    """Counts the written numbers by the list that has them, and by whether they are misread."""
    cells = (cell for row in known.rows for cell in row)
    truth = Counter(NUMBER.findall(" ".join([known.heading, known.sentence, *cells])))
    written = Counter(NUMBER.findall(text))
    counts = Counter[tuple[str, bool]]()
    for is_misread, numbers in ((True, written - truth), (False, written & truth)):
        for number in numbers.elements():
            counts.update((name, is_misread) for name, listed in lists.items() if number in listed)
            counts["all", is_misread] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(11, 17))
    given = parser.parse_args()
    pages = {seed: known_page(seed, *TABLES[seed % len(TABLES)]) for seed in given.seeds}
    totals = {"Born-digital": Counter[tuple[str, bool]](), "Scanned": Counter[tuple[str, bool]]()}
    with tempfile.TemporaryDirectory() as folder:
        for seed, known in pages.items():
            Path(folder, f"Born-digital {seed}.pdf").write_bytes(
                replace(known, font_size=BORN_DIGITAL_SCALE * known.font_size).pdf()
            )
            known.scan(SCAN_DPI, seed).save(Path(folder, f"Scanned {seed}.png"))
        report = foveal.convert(folder, Path(folder, "out"), to="text")
        doubts = {each.path: each for each in report.doubts}
        for source, output in report.outputs.items():
            kind, seed = Path(source).stem.split()
            page = doubts.get(source)
            unsure, unmatched = (
                (set(page.unsure_numbers), set(page.unmatched_numbers)) if page else (set(), set())
            )
            if page and page.error:
                print(f"{kind} {seed} is marked as incomplete, and is left out.", file=sys.stderr)
                continue
            lists = {"Unsure": unsure, "Not in the text layer": unmatched}
            totals[kind] += tally(pages[int(seed)], Path(output).read_text("utf-8"), lists)

    rows = [
        [
            kind,
            name,
            *(f"{counts[name, misread]:,} of {counts['all', misread]:,}" for misread in (True, False)),
        ]
        for kind, counts in totals.items()
        for name in ("Unsure", "Not in the text layer")[: 1 + (kind == "Born-digital")]
    ]
    print(f"{describe_machine()}\n")
    print(table(["Pages", "List", "Misread numbers that it has", "Right numbers that it has"], rows))


if __name__ == "__main__":
    main()
