"""One stream and eight, each with a picture of one tile, from `foveal serve` and from llama-server."""

import argparse
import json
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx

from benchmarks import sides
from benchmarks.figures import summary, table
from benchmarks.machine import describe_machine
from benchmarks.runners import Setup
from benchmarks.servers import started
from benchmarks.speed import checkpoint_of
from benchmarks.traffic import CHAT, picture_url
from foveal.options import DEFAULT_MODEL
from foveal.runtime.host import usable_cores

STREAMS = 8
MEASURES = (
    "One stream, tokens/s",
    "Eight streams, tokens/s",
    "Eight over one",
    "Prompt tokens",
)


def stream(http: httpx.Client, tokens: int, url: str) -> tuple[float, float, int]:
    """When its first and last chunks came, and its prompt's length."""
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Describe this."}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    with http.stream("POST", CHAT, json=body) as answer:
        events = [(time.perf_counter(), line) for line in answer.iter_lines() if line.startswith("data: {")]
    usage = json.loads(events[-1][1].removeprefix("data: "))["usage"]
    assert usage["completion_tokens"] == tokens
    return events[0][0], events[-1][0], usage["prompt_tokens"]


def one_round(http: httpx.Client, tokens: int, dice: random.Random) -> list[float]:
    def rate(urls: list[str]) -> float:
        firsts, lasts, _ = zip(*pool.map(partial(stream, http, tokens), urls), strict=True)
        return len(urls) * (tokens - 1) / (max(lasts) - min(firsts))

    alone, *urls = (picture_url(dice) for _ in range(STREAMS + 1))
    with ThreadPoolExecutor(STREAMS) as pool:
        *_, length = stream(http, 1, alone)
        one = rate([alone])
        rate(urls)
        eight = rate(urls)  # the prompts are cached, so all start at once
    return [one, eight, eight / one, length]


def one_tile_checkpoint(scratch: Path) -> Path:
    """llama-server has no `detail`, so the checkpoint is set to one tile. It still adds a whole view."""
    folder = Path(shutil.copytree(checkpoint_of(DEFAULT_MODEL, scratch), scratch / "SmolVLM"))
    settings = json.loads((path := folder / "preprocessor_config.json").read_bytes())
    path.write_text(json.dumps(settings | {"do_image_splitting": False, "size": settings["max_image_size"]}))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    given, threads = parser.parse_args(), usable_cores()
    with tempfile.TemporaryDirectory() as scratch:
        common = Setup("", str(one_tile_checkpoint(Path(scratch))), scratch, "", "cpu", threads)
        ours, peer = sides.ours(common, "int8"), sides.peer(common, "llama.cpp")
        files = Path(peer.setup.folder)
        commands = [
            # Prompt lookup would speed one stream up by chance, as these answers run past their end.
            (ours, [sys.executable, "-m", "foveal", "serve", "-m", ours.setup.folder, "--no-prompt-lookup"]),
            (
                peer,
                [
                    *(peer.python.with_name("llama-server"), "--offline", "--parallel", STREAMS),
                    *("--model", files / "model.gguf", "--mmproj", files / "mmproj-model.gguf"),
                    *("--ctx-size", 1024 * STREAMS),
                ],
            ),
        ]
        runs = {side.label: [] for side, _ in commands}
        for seed in range(given.rounds):
            for side, command in commands:
                if seed == 0:
                    side.convert()
                with started(*command, "--threads", threads) as (http, _):
                    runs[side.label].append(one_round(http, given.tokens, random.Random(seed)))
    columns = [map(summary, zip(*each, strict=True)) for each in runs.values()]
    print(f"{describe_machine()}\n\n{table(['', *runs], zip(MEASURES, *columns, strict=True))}")


if __name__ == "__main__":
    main()
