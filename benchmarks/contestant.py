"""One side of the speed benchmark, in a process of its own. Prints what it found as JSON."""

import json
import sys
import time
from collections.abc import Sequence
from importlib import import_module

from benchmarks.runners import Reply, Runner, Setup

DESCRIBE = "Describe this image in detail."
PROMPTS = (
    DESCRIBE,
    "Write a short story about this picture.",
    "Explain this picture to a child, step by step.",
)
SECOND = "What colours does it have?"
REQUESTS = 8
_LONG_ANSWER = 128  # so that all eight are decoding for most of it, whichever prompt was read first


def race(runner: Runner, launched: float, first: str, timed: str, tokens: int) -> dict[str, float]:
    """The first picture's answer is the cold one, and warms up for the other."""
    launched = runner.launched or launched
    figures = {"cold_start_s": time.time() - launched}
    figures["first_answer_s"] = runner.answer(DESCRIBE, first, tokens).times[-1] - launched
    asked, reply = time.time(), runner.answer(DESCRIBE, timed, tokens)
    figures |= {"first_token_s": reply.times[0] - asked, "decode": decode_rate([reply])}
    figures |= {
        "prompt_tokens": reply.prompt_tokens,
        "tokens": len(reply.tokens),
        "peak_mb": runner.peak_mb(),
    }
    asked, second = time.time(), runner.answer(SECOND, timed, 1)
    figures["second_question_s"] = second.times[0] - asked
    # Text as long as the picture's prompt costs a decode step as much, and spares eight runs of each tower.
    prompts = [f"{index}{' cat' * (reply.prompt_tokens - 10)}" for index in range(REQUESTS)]
    return figures | {"decode_together": decode_rate(runner.together(prompts, _LONG_ANSWER))}


def decode_rate(replies: Sequence[Reply]) -> float:
    """Tokens a second in total, over the time in which every request is decoding."""
    start, end = max(reply.times[0] for reply in replies), min(reply.times[-1] for reply in replies)
    spans = [[moment for moment in reply.times if start <= moment <= end] for reply in replies]
    return sum((len(span) - 1) / (span[-1] - span[0]) for span in spans)


def answers(runner: Runner, cases: Sequence[tuple[str, str]], tokens: int) -> list[list[int]]:
    return [runner.answer(prompt, picture, tokens).tokens for prompt, picture in cases]


if __name__ == "__main__":
    setup, work, arguments = json.loads(sys.argv[1])
    loaded = import_module(f"benchmarks.runners.{setup['runner']}").Loaded(Setup(**setup))
    try:
        print("", json.dumps({"race": race, "answers": answers}[work](loaded, **arguments)), sep="\n")
    finally:
        loaded.close()
