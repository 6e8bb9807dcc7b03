"""/v1/chat/completions"""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from foveal.errors import RequestError
from foveal.frontend.answers import Delta, Logprob
from foveal.frontend.generation import Generation
from foveal.prompt.messages import Turn, turn_of
from foveal.server import protocol
from foveal.server.answering import Choice, respond
from foveal.server.capacity import Held
from foveal.server.contents import Contents
from foveal.server.errors import Refusal
from foveal.server.request_settings import chat_settings
from foveal.server.service import Service


class _ChatChoice(Choice):
    def __init__(self, job: Generation) -> None:
        super().__init__(job)
        self._calls_sent, self._begun = 0, False

    def chunks(self, delta: Delta) -> Iterator[dict[str, Any]]:
        parts: list[dict[str, Any]] = [] if self._begun else [{"role": "assistant", "content": ""}]
        self._begun = True
        if delta.reasoning:
            parts.append(_reasoning(delta))
        if delta.content:
            parts.append({"content": delta.content})
        for call in delta.tool_calls:
            parts.append({"tool_calls": [{"index": self._calls_sent, **call}]})
            self._calls_sent += 1
        if delta.logprobs and not parts:
            parts.append({})
        for part in parts:
            yield {
                "delta": part,
                "logprobs": _logprobs(delta) if part is parts[-1] else None,
                "finish_reason": None,
            }
        if delta.finish_reason:
            yield {"delta": {}, "logprobs": None, "finish_reason": delta.finish_reason}

    def whole(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": delta.content, **_reasoning(delta)}
        if delta.tool_calls:
            message |= {"content": delta.content or None, "tool_calls": delta.tool_calls}
        return {"message": message, "logprobs": _logprobs(delta), "finish_reason": delta.finish_reason}


def _reasoning(delta: Delta) -> dict[str, str]:
    """Clients look for it under either name."""
    return {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning} if delta.reasoning else {}


def _logprobs(delta: Delta) -> dict[str, Any] | None:
    return {"content": logprob_entries(delta)} if delta.logprobs else None


def logprob_entries(delta: Delta) -> list[dict[str, Any]]:
    def entry(each: Logprob) -> dict[str, Any]:
        return {"token": each.token, "logprob": each.logprob, "bytes": list(each.bytes)}

    return [entry(each) | {"top_logprobs": list(map(entry, each.top_logprobs))} for each in delta.logprobs]


async def chat(service: Service, request: protocol.Chat, held: Held) -> Response:
    choices = [_ChatChoice(job) for job in await chat_jobs(service, request, held)]
    return await respond(service, request, choices, held)


async def chat_jobs(service: Service, request: protocol.Chat, held: Held) -> list[Generation]:
    """A job for each of the request's choices, ready to run."""
    service.frontend.check_generates()
    started = time.perf_counter()
    contents = Contents(service.settings, service.frontend.prompts.vision, held)
    turns = await read_messages(request.messages, contents)
    jobs = await run_in_threadpool(_jobs, service, request, turns, started)
    await contents.check_pages()
    return jobs


async def read_messages(messages: Sequence[protocol.Message], contents: Contents) -> list[Turn]:
    turns = []
    for message in messages:
        parts = await contents.read(message.content)
        try:
            turns.append(turn_of(message.model_dump(exclude={"content"}), parts))
        except RequestError as error:
            raise Refusal(str(error), param="messages") from error
    return turns


def _jobs(
    service: Service, request: protocol.Chat, turns: Sequence[Turn], started: float
) -> list[Generation]:
    settings = chat_settings(request, service.framing(request), service.plan.context)
    return service.jobs(service.frontend.chat_request(turns, settings), started)
