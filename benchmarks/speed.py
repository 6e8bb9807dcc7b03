"""Time to first token, decode rate and peak memory, beside transformers on the same cores and tiles."""

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

from tqdm import tqdm

import foveal
from benchmarks.contestant import Task
from benchmarks.machine import describe_machine
from benchmarks.measured import measured
from foveal.options import DEFAULT_MODEL
from foveal.runtime.host import usable_cores

Figures = dict[str, float]
COLUMNS = {
    "first_token_s": "First token, s",
    "decode_tokens_per_s": "Decode, tokens/s",
    "peak_mb": "Peak RAM, MB",
}
SIGN = Path(__file__).parent.parent / "examples" / "sign.png"


def measure(task: Task) -> Figures:
    run = measured("benchmarks.contestant", json.dumps(asdict(task)))
    return json.loads(run.output.splitlines()[-1]) | {"process_s": run.seconds, "peak_mb": run.peak_mb}


def summary(values: Sequence[float]) -> str:
    def short(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    return f"{short(statistics.median(values))} ({short(min(values))} to {short(max(values))})"


def row(label: str, runs: Sequence[Figures]) -> str:
    return " | ".join(["", label, *(summary([run[name] for run in runs]) for name in COLUMNS), ""]).strip()


def ratios(ours: Figures, theirs: Figures) -> Figures:
    return {name: ours[name] / theirs[name] for name in COLUMNS} | {
        "first_token_s": theirs["first_token_s"] / ours["first_token_s"]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--picture", default=str(SIGN))
    parser.add_argument("--precisions", nargs="+", default=["int8"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()

    exact = "f32" if given.device == "cpu" else "f16"
    peer = Task("transformers", exact, given.model, given.picture, given.tokens, given.device, given.threads)
    ours = [replace(peer, side="foveal", precision=precision) for precision in given.precisions]
    for task in ours:  # downloads and compiles, outside the timed processes
        foveal.load(task.model, precision=task.precision, device=task.device).close()
    export = replace(ours[0], side="export")
    runs: dict[Task, list[Figures]] = {task: [] for task in (peer, *ours, export)}
    for task in tqdm([*runs] * given.rounds, disable=None):  # in turns, so that a slow spell hits all sides
        runs[task].append(measure(task))

    work = {(run["prompt_tokens"], run["tokens"]) for task in (peer, *ours) for run in runs[task]}
    if len(work) > 1:
        sys.exit(f"The sides did different work (prompt tokens, answer tokens): {work}. Lower --tokens.")
    print(f"{describe_machine(given.device)}; {given.threads} threads")
    print(f"transformers {version('transformers')}, torch {version('torch')}")
    print(
        "{} prompt tokens, {} answer tokens;".format(*work.pop()),
        f"median and range of {given.rounds} rounds\n",
    )
    print(f"| Runtime | {' | '.join(COLUMNS.values())} |\n|---|---|---|---|")
    print(row(f"transformers, {exact}", runs[peer]))
    for task in ours:
        print(row(f"Foveal, {task.precision}", runs[task]))
        print(row("Times sooner, times faster, share", list(map(ratios, runs[task], runs[peer]))))
    seconds, memory = ([run[name] for run in runs[export]] for name in ("process_s", "peak_mb"))
    print(f"\nExport to {export.precision}: {summary(seconds)} s, {summary(memory)} MB")
    print(f"foveal --help: {summary([measured('foveal', '--help').seconds for _ in range(given.rounds)])} s")


if __name__ == "__main__":
    main()
