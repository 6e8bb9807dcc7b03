"""A thousand mixed requests to `foveal serve`. It fails on a server error, a hang or growing memory."""

import argparse
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.figures import table
from benchmarks.machine import describe_machine
from benchmarks.servers import started
from benchmarks.traffic import mixed_request

CLIENTS, PARTS, MOST_GROWTH = 12, 10, 0.05
CACHE_MB = 16  # small, so that the caches are full within the first fifth
EXPECTED = {"malformed": {400}, "cancelled": {200, None}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    count, flags = parser.parse_args().requests, ("--detail", "low", "--cache-mb", CACHE_MB)
    with (
        started(sys.executable, "-m", "foveal", "serve", *flags) as (http, pid),
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        begun, memory = time.perf_counter(), psutil.Process(pid).memory_info

        def one(seed: int) -> tuple[tuple[str, int | None], int]:
            return mixed_request(http, random.Random(seed)), memory().rss

        outcomes, sizes = zip(*pool.map(one, range(count)), strict=True)
        seconds = time.perf_counter() - begun
        time.sleep(2)
        idle = all(
            f"foveal_{name} 0.0" in http.get("/metrics").text
            for name in ("requests_open", "sequences_running")
        )

    levels = [
        statistics.median(sizes[at * count // PARTS : (at + 1) * count // PARTS]) / 1e6 for at in range(PARTS)
    ]
    growth, counts = max(levels[2:]) / levels[2] - 1, sorted(Counter(outcomes).items(), key=str)
    print(f"{describe_machine()}; {seconds:.0f} s\n")
    print(table(["Kind", "Status", "Requests"], [(*outcome, times) for outcome, times in counts]))
    print(f"\nResident MB, the median of each tenth: {', '.join(f'{each:.0f}' for each in levels)}")
    print(f"The most over the third tenth's: {growth:.1%}")
    wrong = [(kind, status) for kind, status in outcomes if status not in EXPECTED.get(kind, {200})]
    if wrong or not idle or growth > MOST_GROWTH:
        sys.exit(f"Failed. Wrong statuses: {Counter(wrong)}. Idle at the end: {idle}.")


if __name__ == "__main__":
    main()
