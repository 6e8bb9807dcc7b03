"""/v1/completions: a prompt as it is, with no template."""

import time
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from foveal.engine.constraints import Vocabulary
from foveal.engine.job import Job
from foveal.engine.sampling import Logprobs
from foveal.server import protocol
from foveal.server.answering import Choice, respond
from foveal.server.capacity import Held
from foveal.server.errors import Refusal
from foveal.server.service import Service, grammar_of


class _TextChoice(Choice):
    def __init__(self, job: Job, echo: str, vocabulary: Vocabulary | None) -> None:
        super().__init__(job)
        self._echo, self._vocabulary, self._offset = echo, vocabulary, 0

    def chunks(self, text: str, chances: list[Logprobs], reason: str | None) -> Iterator[dict[str, Any]]:
        text, self._echo = self._echo + text, ""
        if text or chances or reason:
            yield {
                "text": text,
                "logprobs": self._described(chances) if chances else None,
                "finish_reason": reason,
            }

    def whole(self, chunks: Sequence[dict[str, Any]]) -> dict[str, Any]:
        (chunk,) = chunks
        return chunk

    def _described(self, chances: list[Logprobs]) -> dict[str, Any]:
        def spelt(token: int) -> str:
            assert self._vocabulary is not None
            return self._vocabulary.bytes_of(token).decode(errors="backslashreplace")

        tokens = [spelt(each.token) for each in chances]
        *offsets, self._offset = accumulate(map(len, tokens), initial=self._offset)
        return {
            "tokens": tokens,
            "token_logprobs": [each.logprob for each in chances],
            "top_logprobs": [
                {spelt(token): logprob for token, logprob in [*each.likeliest, each[:2]]} for each in chances
            ],
            "text_offset": offsets,
        }


async def complete(service: Service, request: protocol.Completion, held: Held) -> Response:
    return await respond(service, request, await run_in_threadpool(_choices, service, request), held)


def _choices(service: Service, request: protocol.Completion) -> list[Choice]:
    started, given, grammar = time.perf_counter(), request.prompt, grammar_of(request)
    prompts: Sequence[Any] = (
        [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
    )
    if len(prompts) * request.n > protocol.MOST_ITEMS:
        raise Refusal(f"The limit is {protocol.MOST_ITEMS} answers to a request. Send fewer.", param="prompt")
    if request.echo and request.logprobs is not None:
        raise Refusal("There are no logprobs for the prompt. Leave echo or logprobs out.", param="echo")
    vocabulary, choices = None if request.logprobs is None else service.model._vocabulary, list[Choice]()
    for each in prompts:
        prompt = service.prompts.raw(each)
        jobs = service.jobs(
            prompt, request, started, grammar=grammar, usual_limit=16, logprobs=request.logprobs, raw=True
        )
        echo = each if isinstance(each, str) else service.prompts.tokenizer.decode(each, controls=True)
        choices += [_TextChoice(job, echo * request.echo, vocabulary) for job in jobs]
    return choices
