"""Short text requests to a server that is busy with another client's three pictures."""

import argparse
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from benchmarks.figures import summary, table
from benchmarks.machine import describe_machine
from benchmarks.servers import started
from benchmarks.traffic import CHAT, picture_url
from foveal.options import DEFAULT_MODEL

TOKENS = 16
MOMENTS = (0.05, 0.5, 0.9)  # of the long request's time. At the last, its prompt is in the decoder.
MEASURES = (
    "The long request alone, s",
    "The long request, with the short ones, over that",
    "A short request alone, s",
    "The slowest short request behind the long one, s",
    "The same, as a percentage of the long request's time",
)


def seconds(http: httpx.Client, *parts: dict[str, Any]) -> float:
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": TOKENS, "ignore_eos": True}
    start = time.perf_counter()
    http.post(CHAT, json=body).raise_for_status()
    return time.perf_counter() - start


def long_request(http: httpx.Client, dice: random.Random) -> float:
    """Its pictures are new to the caches, and all of one size."""
    urls = [picture_url(dice, size=(640, 420)) for _ in range(3)]
    pictures = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return seconds(http, *pictures, {"type": "text", "text": "Compare these."})


def short_request(http: httpx.Client, dice: random.Random) -> float:
    return seconds(http, {"type": "text", "text": f"What comes after {dice.randrange(10**6)}?"})


def one_round(http: httpx.Client, dice: random.Random) -> list[float]:
    alone, short_alone, behind = long_request(http, dice), short_request(http, dice), []
    with ThreadPoolExecutor(1) as pool:
        start, long = time.perf_counter(), pool.submit(long_request, http, random.Random(dice.random()))
        for moment in MOMENTS:
            time.sleep(max(0, start + moment * alone - time.perf_counter()))
            behind.append(short_request(http, dice))
    print(f"{alone=:.1f} {long.result()=:.1f} {behind=}", file=sys.stderr)
    return [alone, long.result() / alone, short_alone, max(behind), 100 * max(behind) / long.result()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with started(sys.executable, "-m", "foveal", "serve", "-m", given.model) as (http, _):
        short_request(http, dice := random.Random(0))
        rounds = [one_round(http, dice) for _ in range(given.rounds)]
    rows = zip(MEASURES, map(summary, zip(*rounds, strict=True)), strict=True)
    print(f"{describe_machine()}\n\n{table(['', 'Foveal, int8'], rows)}")


if __name__ == "__main__":
    main()
