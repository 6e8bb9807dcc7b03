"""Where a request's time goes, operator by operator, beside the most that this machine can do."""

import argparse
import json
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import foveal
from benchmarks.contestant import DESCRIBE
from benchmarks.figures import short, table
from benchmarks.limits import describe_limits, measure_limits, prefill_operations, tower_operations
from benchmarks.machine import describe_machine
from benchmarks.speed import SIGN
from foveal.manifest import DECODER
from foveal.options import DEFAULT_MODEL
from foveal.runtime.devices.sessions import ort
from foveal.runtime.host import usable_cores

_GROUPS = {"RowProduct": "products", "BlockProduct": "products"}
_GROUPS |= {"Attention": "attention", "PagedAttention": "attention"}


def profiled(model: str, scratch: Path) -> foveal.Model:
    plain = ort.SessionOptions

    def options() -> Any:
        chosen = plain()
        chosen.enable_profiling, chosen.profile_file_prefix = True, tempfile.mkdtemp(dir=scratch) + "/"
        return chosen

    with patch.object(ort, "SessionOptions", options):
        return foveal.load(model, prompt_lookup=False)


def runs(session: Any) -> Iterator[Counter[str]]:
    """The seconds of each group of operators, for each run."""
    seconds = Counter[str]()
    for event in json.loads(Path(session.end_profiling()).read_bytes()):
        if event["name"] == "model_run":  # it follows its nodes
            yield seconds
            seconds = Counter()
        elif event["name"].endswith("_kernel_time"):
            seconds[_GROUPS.get(event["args"]["op_name"], "other operators")] += event["dur"] / 1e6


def row(label: str, seconds: float, work: tuple[str, float] | None, limits: Mapping[str, float]) -> list[str]:
    if work is None:
        return [label, short(1e3 * seconds), "", ""]
    kind, rate = work[0], work[1] / seconds
    unit = "GB/s" if kind == "bytes" else f"GOP/s in {kind}"
    return [label, short(1e3 * seconds), f"{rate / 1e9:,.0f} {unit}", f"{rate / limits[kind]:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--picture", default=str(SIGN))
    given = parser.parse_args()

    limits = measure_limits(usable_cores())
    request = {"prompt": DESCRIBE, "media": [given.picture], "max_tokens": 64, "temperature": 0}
    with tempfile.TemporaryDirectory() as scratch:
        with foveal.load(given.model, prompt_lookup=False) as model:  # the profiler slows a step down
            step = 1 / model.generate(**request).timings.decode_tokens_per_s
        time.sleep(1)  # its threads stop spinning
        model = profiled(given.model, Path(scratch))
        answer, manifest, graphs = model.generate(**request), model._manifest, model._engine.graphs
        tower, decoder = list(runs(graphs.tower._session)), list(runs(graphs.stages[0]._session))

    steps, prompt = len(answer.token_ids) - 1, answer.prompt_tokens
    patches = model._job(DESCRIBE, [given.picture], {}).prompt.spans[0].layout.patches
    seeing, reading = tower_operations(manifest.tower, patches), prefill_operations(manifest.decoder, prompt)
    weights, cache = manifest.files[f"{DECODER}.data"], (prompt + steps / 2) * graphs.state.token_bytes
    phases = [
        ("Tower", tower, 1, [(kind, count * len(tower)) for kind, count in seeing.items()]),
        ("Prefill", decoder[:-steps], 1, list(reading.items())),
        ("Decode step", decoder[-steps:], steps, [("bytes", weights), ("bytes", cache)]),
    ]
    rows = [
        row(f"{phase}: {group}", sum(run[group] for run in each) / count, work, limits)
        for phase, each, count, works in phases
        for group, work in zip(("products", "attention", "other operators"), [*works, None], strict=True)
    ]
    inside = sum(run.total() for run in [*tower, *decoder[:-steps]])
    rows.insert(6, row("First token: outside operators", answer.timings.first_token_s - inside, None, limits))
    rows.append(row("Decode step: whole, not profiled", step, ("bytes", weights + cache), limits))
    print(f"{describe_machine()}\n{describe_limits(limits)}\n")
    print(table(["Part", "ms", "Rate", "Share of the limit"], rows))


if __name__ == "__main__":
    main()
