"""The KV memory and the time of a step, with one request of 8,000 tokens beside seven of 100."""

import argparse
import statistics
import time
from collections.abc import Sequence

import psutil

import foveal
from benchmarks.figures import short, table
from benchmarks.machine import describe_machine
from foveal.engine.job import Job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG, SHORT = 8000, 100
STEPS = 15


def start(model: foveal.Model, lengths: Sequence[int]) -> list[Job]:
    """Requests of about those lengths, which have all begun to decode."""
    prompts = [f"{index}{' cat' * (length - 32)}" for index, length in enumerate(lengths)]
    jobs = [model._job(prompt, [], {"max_tokens": 4000}, lambda _: 50) for prompt in prompts]
    for job in jobs:  # one by one, since the short ones would otherwise grow while the long one is read
        model._engine.submit(job)
        model._engine.run_until(lambda job=job: job.token_ids)
    return jobs


def end(model: foveal.Model, jobs: Sequence[Job]) -> None:
    for job in jobs:
        job.cancelled = True
    model._engine.run_until(lambda: all(job.outcome for job in jobs))


def step_ms(model: foveal.Model) -> float:
    times = []
    for _ in range(STEPS):
        before = time.perf_counter()
        model._engine.step()
        times.append(1000 * (time.perf_counter() - before))
    return statistics.median(times)


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = foveal.load(parser.parse_args().model, cache_mb=0, prompt_lookup=False)
    end(model, start(model, [600]))  # so that ONNX Runtime has its working memory
    idle = resident_mb()

    jobs = start(model, [LONG, *[SHORT] * 7])
    needed = sum(job.computed for job in jobs) * model._engine.graphs.state.token_bytes / 1e6
    rows = [
        ("KV cache that the tokens need, MB", needed),
        ("Resident memory added, MB", resident_mb() - idle),
    ]
    rows.append(("A step with all eight, ms", step_ms(model)))
    end(model, jobs[1:])
    rows.append(("A step with the long request alone, ms", step_ms(model)))
    end(model, jobs[:1])
    rows.insert(2, ("Resident memory added, after all have ended, MB", resident_mb() - idle))

    jobs = start(model, [SHORT] * 8)
    rows.append(("A step with eight short requests, ms", step_ms(model)))
    end(model, jobs[1:-1])
    rows.append(("A step with only the first and the last of them, ms", step_ms(model)))
    print(f"{describe_machine()}\n\n{table(['', 'Foveal, int8'], [(name, short(x)) for name, x in rows])}")


if __name__ == "__main__":
    main()
