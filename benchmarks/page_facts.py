"""How many of olmOCR-Bench's facts `foveal convert`, transformers and the PDFs' text layers get right."""

import argparse
import json
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import foveal
from benchmarks import peers
from benchmarks.figures import table
from benchmarks.machine import describe_machine
from benchmarks.page_reference import Reference
from foveal.conversion.elements import Region
from foveal.conversion.results import PageResult, Part
from foveal.conversion.writers import WRITERS
from foveal.media.documents import open_document
from foveal.options import DEFAULT_PAGE_MODEL

OURS, THEIRS = "Foveal, int8", "transformers, f32"
KINDS = {
    "present": "A text is present",
    "absent": "A header or footer is absent",
    "order": "Two texts are in order",
    "table": "A cell has its neighbours",
    "math": "A formula is present",
    "baseline": "A blank page is blank",
}


def markdown_of(doctags: str) -> str:
    result = PageResult("", 1, "doctags", (1, 1), [Part(Region(), doctags)])
    return "".join(WRITERS["markdown"]("", [result], lambda result, element: None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a folder with pdfs/, and the facts as *.jsonl")
    parser.add_argument("--work", type=Path, required=True, help="keeps the pages, so that a run can resume")
    given = parser.parse_args()
    lines = (line for file in sorted(given.sample.glob("*.jsonl")) for line in file.read_text().splitlines())
    facts = [json.loads(line) for line in lines if line.strip()]

    report = foveal.convert(given.sample / "pdfs", given.work / "foveal")
    retried = {
        (each.path, each.page)
        for each in report.doubts
        if each.error or any("again" in text for text in each.warnings)
    }
    reference = cache(lambda: Reference(DEFAULT_PAGE_MODEL))
    sides: dict[str, dict[str, str]] = {OURS: {}, THEIRS: {}, "The text layer": {}}
    for name, number in sorted({(fact["pdf"], fact["page"]) for fact in facts}):
        path, key = given.sample / "pdfs" / name, f"{name} {number}"
        document = open_document(path, name)
        # The page is stored already, so this only writes it out by itself.
        (output,) = foveal.convert(path, given.work / "foveal", pages=number).outputs.values()
        sides[OURS][key] = Path(output).read_text("utf-8")
        sides["The text layer"][key] = document.text_layer(number - 1).text
        if not (stored := given.work / "reference" / f"{name.removesuffix('.pdf')}_pg{number}.txt").exists():
            stored.parent.mkdir(parents=True, exist_ok=True)
            stored.write_text(
                reference().answer(document.page(number - 1).decode(), sides[OURS][key]), "utf-8"
            )
        sides[THEIRS][key] = markdown_of(stored.read_text("utf-8"))

    command = [peers.olmocr_scorer() / "bin" / "python", peers.ROOT / "benchmarks" / "olmocr_scorer.py"]
    printed = subprocess.check_output(command, input=json.dumps([facts, sides]), text=True)
    passed = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    for fact, one, other in zip(facts, passed[OURS], passed[THEIRS], strict=True):
        if one != other:
            print(f"Only {OURS if one else THEIRS} has {fact['id']}.", file=sys.stderr)

    groups = {title: [fact["type"] == kind for fact in facts] for kind, title in KINDS.items()}
    groups["All"] = [True] * len(facts)
    groups["Of those, on pages where Foveal's first answer held"] = [
        (str(given.sample / "pdfs" / fact["pdf"]), fact["page"]) not in retried for fact in facts
    ]
    rows = [
        [
            title,
            sum(chosen),
            *(Counter(zip(chosen, each, strict=True))[True, True] for each in passed.values()),
        ]
        for title, chosen in groups.items()
    ]
    print(f"{describe_machine()}\n\n{table(['Fact', 'Facts', *passed], rows)}")


if __name__ == "__main__":
    main()
