"""Decoding with fixed shapes beside decoding with dynamic ones, after the same 900 tokens."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from unittest.mock import patch

import foveal
from benchmarks.figures import table
from benchmarks.machine import describe_machine
from foveal.options import DEFAULT_MODEL

PROMPT, ANSWER, CONTEXT = 900, 64, 1024


def decode_rate(model: foveal.Model) -> float:
    frame = model.generate("cat", max_tokens=1).prompt_tokens - 1
    moments: list[float] = []
    job = model._job(
        " ".join(["cat"] * (PROMPT - frame)),
        [],
        {"max_tokens": ANSWER},
        lambda _: moments.append(time.perf_counter()) or 50,
    )
    assert len(job.prompt.token_ids) == PROMPT
    model._engine.submit(job)
    model._engine.run_until(lambda: job.outcome)
    return (ANSWER - 1) / (moments[-1] - moments[0])


def loaded(folder: Path, variables: Mapping[str, str], device: str = "cpu") -> foveal.Model:
    with patch.dict(os.environ, variables):
        return foveal.load(folder, device=device, prompt_lookup=False, max_batch=1)


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--openvino", action="store_true", help="also run the static folder there")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        dynamic = foveal.export(given.model, f"{scratch}/dynamic", precision=given.precision)
        static = foveal.export(
            given.model,
            f"{scratch}/static",
            precision=given.precision,
            target="static",
            context_buckets=CONTEXT,
        )
        stock = {"FOVEAL_KERNELS": "off"}
        pairs = {
            "CPU provider, with Foveal's kernels": (ours := loaded(dynamic, {}), loaded(static, {})),
            "CPU provider, stock operators": (loaded(dynamic, stock), loaded(static, stock)),
        }
        if given.openvino:
            pairs["Static on OpenVINO"] = (ours, loaded(static, {"FOVEAL_HOME": scratch}, "openvino"))
        rates: dict[str, list[list[float]]] = {label: [] for label in pairs}
        for _ in range(given.rounds):  # in turns, so that a slow spell of the machine hits every side
            for label, models in pairs.items():
                rates[label].append([time.sleep(0.5) or decode_rate(model) for model in models])

    rows = [
        [
            label,
            *(spread(list(side), ".1f") for side in zip(*runs, strict=True)),
            spread([fixed / free for free, fixed in runs], ".0%"),
        ]
        for label, runs in rates.items()
    ]
    print(f"{describe_machine()}\n")
    print(table(["", "Dynamic, tokens/s", "Static, tokens/s", "Share"], rows))


if __name__ == "__main__":
    main()
