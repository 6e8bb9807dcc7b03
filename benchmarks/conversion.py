"""Pages a minute from `foveal convert`, llama-server and Docling, with the same model on the same pages."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pypdfium2

import foveal
from benchmarks import peers, sides
from benchmarks.figures import short, table
from benchmarks.machine import describe_machine
from benchmarks.page_jobs import recorded_jobs
from benchmarks.runners import Setup
from benchmarks.speed import checkpoint_of
from foveal.api.page_model import CACHE_MB
from foveal.frontend.generation import Generation
from foveal.media.documents import open_document
from foveal.options import DEFAULT_MAX_BATCH, DEFAULT_PAGE_MODEL
from foveal.runtime.host import usable_cores

PEERS = ("llama-server", "docling")


def joined(files: list[Path], output: Path) -> Path:
    """As one PDF, because Docling batches only the pages of one document."""
    whole = pypdfium2.PdfDocument.new()
    for file in files:
        whole.import_pages(pypdfium2.PdfDocument(file))
    whole.save(output)
    return output


def ours(pdf: Path, output: Path, *, drafts: bool) -> tuple[float, list[tuple[bool, Generation]]]:
    """The seconds, and each request with whether its page has a text layer."""
    with (
        foveal.load(DEFAULT_PAGE_MODEL, cache_mb=CACHE_MB, prompt_lookup=drafts) as model,
        recorded_jobs() as jobs,
    ):
        began = time.perf_counter()
        foveal.convert(pdf, output, model=model)
        return time.perf_counter() - began, [(bool(attempt.text_layer), job) for attempt, job in jobs]


def peer(name: str, pdf: Path, scratch: Path) -> tuple[float, list[str]]:
    threads = usable_cores()
    if name == "docling":
        python, task = peers.docling() / "bin" / "python", ["docling", {"pdf": str(pdf), "threads": threads}]
    else:
        checkpoint = str(checkpoint_of(DEFAULT_PAGE_MODEL, scratch))
        side = sides.peer(Setup("", checkpoint, str(scratch), "int8", "cpu", threads), "llama.cpp")
        side.convert()
        images = []
        for number, page in enumerate(open_document(pdf, str(pdf))):
            images.append(f"{scratch}/{number}.png")
            page.decode().save(images[-1], compress_level=1)
        arguments = {
            "folder": side.setup.folder,
            "images": images,
            "threads": threads,
            "slots": DEFAULT_MAX_BATCH,
        }
        python, task = side.python, ["llama_server", arguments]
    command = [python, "-m", "benchmarks.page_readers", json.dumps(task)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(peers.ROOT)}
    )
    if result.returncode:
        sys.exit(f"{name} failed:\n{result.stderr[-4000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with the PDFs")
    parser.add_argument(
        "--without", nargs="*", default=[], help="the starts of the names of files to leave out"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    given = parser.parse_args()
    files = [
        each for each in sorted(given.folder.rglob("*.pdf")) if not each.name.startswith(tuple(given.without))
    ]

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        pages = open_document(pdf := joined(files, scratch / "pages.pdf"), "pages.pdf").count
        results, runs = {}, []

        def note(label: str, seconds: float, answers: list[str]) -> None:
            results[label] = (seconds, sum(map(len, answers)))
            print(
                f"{label}: {seconds:.0f} s for {list(map(len, answers))} characters",
                file=sys.stderr,
                flush=True,
            )

        for label, drafts in (("Foveal", True), ("Foveal, no drafts", False)):
            seconds, jobs = ours(pdf, scratch / label, drafts=drafts)
            note(label, seconds, ["".join(job.pieces) for _, job in jobs])
            runs.append(jobs)
        if sorted(job.token_ids for _, job in runs[0]) != sorted(job.token_ids for _, job in runs[1]):
            sys.exit("The drafts changed an answer.")
        steps = []
        for kind, has_layer in (("With a text layer", True), ("Without one", False)):
            jobs = [job for layer, job in runs[0] if layer == has_layer and job.token_ids]
            tokens = sum(len(job.token_ids) - 1 for job in jobs)
            if drafted := tokens - sum(job.accepted_guesses for job in jobs):
                steps.append([kind, len(jobs), f"{tokens:,}", f"{drafted:,}", short(tokens / drafted)])
        print(f"{describe_machine()}; {pages} pages\n")
        print(table(["Pages", "Readings", "Decode steps", "With drafts", "Times fewer"], steps), flush=True)
        for name in given.peers:
            note(name, *peer(name, pdf, scratch))

    rows = [
        [label, short(60 * pages / seconds), short(seconds / results["Foveal"][0]), f"{characters:,}"]
        for label, (seconds, characters) in results.items()
    ]
    print("", table(["", "Pages a minute", "Foveal is faster by", "Characters written"], rows), sep="\n")


if __name__ == "__main__":
    main()
