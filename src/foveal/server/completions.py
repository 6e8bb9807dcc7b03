"""/v1/completions: a prompt as it is, with no template."""

import time
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from foveal.frontend.answers import Delta, Logprob
from foveal.frontend.generation import Generation
from foveal.server import protocol
from foveal.server.answering import Choice, respond
from foveal.server.capacity import Held
from foveal.server.errors import Refusal
from foveal.server.request_settings import completion_settings
from foveal.server.service import Service


class _TextChoice(Choice):
    def __init__(self, job: Generation, echo: str) -> None:
        super().__init__(job)
        self._echo, self._offset = echo, 0

    def chunks(self, delta: Delta) -> Iterator[dict[str, Any]]:
        if self._echo or delta.content or delta.logprobs or delta.finish_reason:
            yield self.whole(delta)

    def whole(self, delta: Delta) -> dict[str, Any]:
        text, self._echo = self._echo + delta.content, ""
        logprobs = self._logprobs(delta.logprobs) if delta.logprobs else None
        return {"text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _logprobs(self, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        def spelling(each: Logprob) -> str:
            return each.bytes.decode(errors="backslashreplace")

        tokens = list(map(spelling, logprobs))
        *offsets, self._offset = accumulate(map(len, tokens), initial=self._offset)
        return {
            "tokens": tokens,
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": [
                {spelling(top): top.logprob for top in (*each.top_logprobs, each)} for each in logprobs
            ],
            "text_offset": offsets,
        }


async def complete(service: Service, request: protocol.Completion, held: Held) -> Response:
    return await respond(service, request, await run_in_threadpool(_choices, service, request), held)


def _choices(service: Service, request: protocol.Completion) -> list[Choice]:
    started, given, frontend = time.perf_counter(), request.prompt, service.frontend
    prompts: Sequence[Any] = (
        [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
    )
    if len(prompts) * request.n > protocol.MOST_ITEMS:
        raise Refusal(f"The limit is {protocol.MOST_ITEMS} answers per request. Send fewer.", param="prompt")
    if request.echo and request.logprobs is not None:
        raise Refusal(
            "This server gives no logprobs for the prompt's tokens. Leave echo or logprobs out.", param="echo"
        )
    settings, choices = completion_settings(request, service.plan.context), list[Choice]()
    for each in prompts:
        jobs = service.jobs(frontend.text_request(each, settings), started)
        echo = each if isinstance(each, str) else frontend.prompts.tokenizer.decode(each, controls=True)
        choices += [_TextChoice(job, echo * request.echo) for job in jobs]
    return choices
