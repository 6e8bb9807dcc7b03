"""Runs a request's jobs, and sends their answers whole or as server-sent events."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

from starlette.responses import Response, StreamingResponse

from foveal.engine.prompt_job import PromptJob
from foveal.frontend.answers import Delta
from foveal.frontend.generation import Generation
from foveal.server import protocol
from foveal.server.capacity import Held
from foveal.server.errors import as_json, body_of, refusal_of
from foveal.server.service import Service


class Choice(ABC):
    """One job's answer, in a route's form."""

    def __init__(self, job: Generation) -> None:
        self.job = job
        self._tokens_sent: int | None = None

    @abstractmethod
    def chunks(self, delta: Delta) -> Iterator[dict[str, Any]]:
        """The chunks that stream the next part of the answer."""

    @abstractmethod
    def whole(self, delta: Delta) -> dict[str, Any]:
        """The choice of a response that is not streamed. `delta` holds the whole answer."""

    def next_delta(self) -> Delta:
        return self.job.next_delta() or Delta(self.job.index)

    def new_token_ids(self) -> dict[str, list[int]]:
        """The fields of return_token_ids: the tokens since the last call, and at first the prompt's too."""
        prompt = {"prompt_token_ids": self.job.prompt.token_ids} if self._tokens_sent is None else {}
        sent = self._tokens_sent or 0
        new = self.job.token_ids[sent:]
        self._tokens_sent = sent + len(new)
        return {"token_ids": new, **prompt}


async def respond(
    service: Service, request: protocol.Generation, choices: Sequence[Choice], held: Held
) -> Response:
    jobs, chat = [each.job for each in choices], isinstance(request, protocol.Chat)
    head = {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(16)}",
        "object": "chat.completion" + ".chunk" * request.stream if chat else "text_completion",
        "created": int(time.time()),
        "model": service.name,
    }

    def with_choices(numbered: Iterable[tuple[int, dict[str, Any]]]) -> dict[str, Any]:
        """As in vLLM, the prompt's ids are beside the choices of a chat, and inside those of a completion."""
        body: dict[str, Any] = head | {"choices": []}
        for at, fields in numbered:
            ids = choices[at].new_token_ids() if request.return_token_ids else {}
            if chat and "prompt_token_ids" in ids:
                body["prompt_token_ids"] = ids.pop("prompt_token_ids")
            body["choices"].append({"index": at, **fields, **ids})
        return body

    steps = service.worker.run(jobs, held)
    await anext(steps)  # a medium is decoded on the way to the first token, and can still get its status
    if not request.stream:
        async for _ in steps:
            pass
        whole = with_choices(enumerate(each.whole(each.next_delta()) for each in choices))
        return as_json(whole | _totals(jobs, request.n) | warnings_of(jobs))

    def new_events() -> str:
        chunks = ((at, chunk) for at, each in enumerate(choices) for chunk in each.chunks(each.next_delta()))
        so_far = (
            {"usage": _totals(jobs, request.n)["usage"]}
            if request.stream_options.continuous_usage_stats
            else {}
        )
        return "".join(
            _event(with_choices([(at, chunk)]) | so_far | warnings_of(jobs if chunk["finish_reason"] else ()))
            for at, chunk in chunks
        )

    async def events() -> AsyncIterator[str]:
        try:
            yield new_events()
            async for _ in steps:
                if text := new_events():
                    yield text
            if request.stream_options.include_usage:
                yield _event(head | {"choices": [], **_totals(jobs, request.n)})
        except Exception as error:
            yield _event(body_of(refusal_of(error)))
        yield "data: [DONE]\n\n"

    return event_stream(events())


def event_stream(events: AsyncIterator[str]) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")


def warnings_of(jobs: Sequence[PromptJob]) -> dict[str, list[str]]:
    """The field of a response that warns about its media. It is left out if there is nothing to say."""
    warnings = list(dict.fromkeys(each for job in jobs for each in job.warnings))
    return {"warnings": warnings} if warnings else {}


def _event(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"


def _totals(jobs: Sequence[Generation], choices: int) -> dict[str, Any]:
    """OpenAI's usage, and llama-server's timings of the first choice."""
    prompts, first = jobs[::choices], jobs[0]
    read, cached = sum(len(job.prompt.token_ids) for job in prompts), sum(job.reused for job in prompts)
    written = sum(len(job.token_ids) for job in jobs)
    usage: dict[str, Any] = {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
    }
    if first.has_draft:
        usage["completion_tokens_details"] = {
            "accepted_prediction_tokens": sum(job.accepted_from_draft for job in jobs),
            "rejected_prediction_tokens": sum(job.rejected_from_draft for job in jobs),
        }
    return {
        "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}},
        "timings": {
            "cache_n": first.reused,
            "prompt_n": len(first.prompt.token_ids) - first.reused,
            "prompt_ms": 1000 * first.first_token_s,
            "predicted_n": len(first.token_ids),
            "predicted_ms": 1000 * first.decode_s,
            "predicted_per_second": first.decode_tokens_per_s,
        },
    }
