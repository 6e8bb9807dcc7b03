"""Foveal, without prompt lookup, whose gain depends on the answer."""

from collections.abc import Sequence

import foveal
from benchmarks.runners import Reply, Runner, Setup
from foveal.engine.job import Job


class Loaded(Runner):
    def __init__(self, setup: Setup) -> None:
        self._model = foveal.load(setup.folder, threads=setup.threads, prompt_lookup=False)

    def answer(self, prompt: str, picture: str, tokens: int) -> Reply:
        return self._run([prompt], [picture], tokens)[0]

    def together(self, prompts: Sequence[str], tokens: int) -> list[Reply]:
        return self._run(prompts, [], tokens)

    def _run(self, prompts: Sequence[str], media: Sequence[str], tokens: int) -> list[Reply]:
        jobs = [
            self._model._job(prompt, media, {"max_tokens": tokens, "temperature": 0}) for prompt in prompts
        ]
        replies = list(map(_watched, jobs))
        for job in jobs:
            self._model._engine.submit(job)
        self._model._engine.run_until(lambda: all(job.outcome for job in jobs))
        for job, reply in zip(jobs, replies, strict=True):
            reply.prompt_tokens = job.answer(0).prompt_tokens
        return replies


def _watched(job: Job) -> Reply:
    reply, choose = Reply(), job._choose
    job._detokenizer._stop_token_ids = ()
    job._choose = lambda logits: reply.add(token := choose(logits)) or token
    return reply
