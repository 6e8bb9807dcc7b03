"""/v1/responses: a chat in the form of OpenAI's Responses API. Nothing is stored."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import count

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from foveal.frontend.answers import CUT
from foveal.frontend.generation import Generation
from foveal.server import protocol
from foveal.server.answering import event_stream, warnings_of
from foveal.server.capacity import Held
from foveal.server.chat import chat_jobs
from foveal.server.errors import as_json, body_of, refusal_of
from foveal.server.response_items import Fields, OutputItems
from foveal.server.responses_protocol import Responses
from foveal.server.service import Service


class _Progress:
    """The response object of one job. Its methods bring it up to date, and yield the events that say so."""

    def __init__(self, service: Service, request: Responses, chat: protocol.Chat, job: Generation) -> None:
        self._job, self._tokenizer, self._output = job, service.frontend.prompts.tokenizer, OutputItems()
        self.response: Fields = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name,
            "status": "in_progress",
            "output": self._output.items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **_echoed(request, chat),
        }

    def start(self) -> Iterator[Fields]:
        yield {"type": "response.created", "response": self.response}
        yield {"type": "response.in_progress", "response": self.response}

    def advance(self) -> Iterator[Fields]:
        if (delta := self._job.next_delta()) is None:
            return
        yield from self._output.add(delta)
        if delta.finish_reason in CUT:
            reason = "max_output_tokens" if delta.finish_reason == "length" else None
            yield self._end("incomplete", incomplete_details={"reason": reason})
        elif delta.finish_reason:
            yield self._end("completed", completed_at=int(time.time()))

    def fail(self, error: Exception) -> Iterator[Fields]:
        refusal = refusal_of(error)
        # The event's type has these fields at the top, but OpenAI's clients raise only if it has `error`.
        body = body_of(refusal)
        yield body["error"] | body | {"type": "error"}
        code = "invalid_prompt" if refusal.status < 500 else "server_error"
        yield self._end("failed", error={"code": code, "message": str(refusal)})

    def _end(self, status: str, **fields: object) -> Fields:
        self.response |= {"status": status, "usage": self._usage(), **fields, **warnings_of([self._job])}
        return {"type": f"response.{status}", "response": self.response}

    def _usage(self) -> Fields:
        read, written = len(self._job.prompt.token_ids), len(self._job.token_ids)
        reasoned = len(self._tokenizer.encode(self._output.reasoning))
        return {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": self._job.reused, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": min(reasoned, written)},
            "total_tokens": read + written,
        }


def _echoed(request: Responses, chat: protocol.Chat) -> Fields:
    """The settings that a response repeats."""
    repeated = {"instructions", "max_output_tokens", "metadata", "tools", "top_logprobs"}
    form, choice = request.text.format, request.tool_choice
    described = form.model_dump(by_alias=True, exclude_none=True)
    return {
        **request.model_dump(include=repeated),
        **chat.model_dump(include={"temperature", "top_p", "parallel_tool_calls"}),
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
        "text": {"format": described if form.type == "json_schema" else {"type": form.type}},
        "reasoning": {"effort": request.reasoning.effort, "summary": None},
        "previous_response_id": None,
        "store": False,
        "truncation": "disabled",
    }


async def create_response(service: Service, request: Responses, held: Held) -> Response:
    chat = await run_in_threadpool(request.as_chat)
    (job,) = await chat_jobs(service, chat, held)
    progress, numbers = _Progress(service, request, chat, job), count()
    steps = service.worker.run([job], held)
    await anext(steps)  # a medium is decoded on the way to the first token, and can still get its status
    if not chat.stream:
        async for _ in steps:
            pass
        *_, last = progress.advance()
        return as_json(last["response"])

    def written(events: Iterable[Fields]) -> str:
        numbered = (each | {"sequence_number": next(numbers)} for each in events)
        return "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in numbered)

    async def events() -> AsyncIterator[str]:
        yield written(progress.start())
        try:
            yield written(progress.advance())
            async for _ in steps:
                if text := written(progress.advance()):
                    yield text
        except Exception as error:
            yield written(progress.fail(error))

    return event_stream(events())
