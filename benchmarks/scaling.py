"""Time and memory at ten times the pictures, the frames and the context, beside the growth of the work."""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

import foveal
from benchmarks.figures import short, table
from benchmarks.limits import describe_limits, measure_limits, prefill_operations, tower_operations
from benchmarks.machine import describe_machine
from benchmarks.measured import measured
from benchmarks.video import write_video
from foveal.runtime.host import peak_bytes, usable_cores

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SMALL = {"pictures": 6, "frames": 6, "context": 780}


def request(kind: str, count: int, video: Path) -> dict[str, Any]:
    if kind == "context":
        return {"prompt": " cat" * count}
    if kind == "frames":
        return {"prompt": "What happens?", "media": [video], "max_frames": count}
    pixels = np.random.default_rng(0).integers(0, 256, (count, 48, 64, 3), np.uint8)
    return {"prompt": "What differs?", "media": list(map(Image.fromarray, pixels)), "detail": "low"}


def trial(kind: str, count: int, video: Path) -> dict[str, Any]:
    model = foveal.load(MODEL, prompt_lookup=False)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    loaded, manifest, asked = psutil.Process().memory_info().rss, model._manifest, request(kind, count, video)
    job = model._job(asked.pop("prompt"), asked.pop("media", []), asked | {"max_tokens": 32}, lambda _: 1000)
    answer = foveal.Stream(model._engine, job, 0).answer
    work = Counter(prefill_operations(manifest.decoder, answer.prompt_tokens))
    for span in job.prompt.spans:
        for _ in range(span.layout.passes):
            work.update(tower_operations(manifest.tower, span.layout.patches))
    return {
        "tokens": answer.prompt_tokens,
        "seconds": answer.timings.first_token_s,
        "step_ms": 1e3 / answer.timings.decode_tokens_per_s,
        "added_mb": (peak_bytes() - loaded) / 1e6,
        "work": work,
    }


def growth(small: float, large: float) -> str:
    return f"{short(small)} to {short(large)} ({large / small:.1f}x)"


def cells(trials: list[dict[str, Any]], limits: Mapping[str, float]) -> list[str]:
    for each in trials:
        each["tera"] = sum(each["work"].values()) / 1e12
        each["least"] = sum(count / limits[kind] for kind, count in each["work"].items())
    names = ("tokens", "tera", "least", "seconds", "step_ms", "added_mb")
    return [growth(*(each[name] for each in trials)) for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trial", nargs=3, help=argparse.SUPPRESS)
    if given := parser.parse_args().trial:
        print(json.dumps(trial(given[0], int(given[1]), Path(given[2]))))
        return

    foveal.load(MODEL).close()  # compiles it, outside the trials
    limits, rows = measure_limits(usable_cores()), []
    with tempfile.TemporaryDirectory() as scratch:
        write_video(video := Path(scratch) / "video.mp4", minutes=2)
        for kind, count in SMALL.items():
            runs = [
                measured("benchmarks.scaling", "--trial", kind, each, video) for each in (count, 10 * count)
            ]
            rows.append(
                [f"{count} to {10 * count} {kind}", *cells([json.loads(run.output) for run in runs], limits)]
            )
    print(f"{describe_machine()}\n{describe_limits(limits)}\n")
    head = [
        "",
        "Tokens",
        "Tera-operations",
        "At the limit, s",
        "First token, s",
        "Decode step, ms",
        "Added MB",
    ]
    print(table(head, rows))


if __name__ == "__main__":
    main()
