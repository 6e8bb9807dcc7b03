"""/v1/chat/completions"""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from foveal.engine.constraints import Vocabulary
from foveal.engine.job import Job
from foveal.engine.sampling import Logprobs
from foveal.prompt import grammars
from foveal.prompt.grammars import check_depth
from foveal.prompt.marks import MARKS, THOUGHT_END
from foveal.prompt.messages import Turn
from foveal.prompt.template import THINKING, TemplateOptions
from foveal.server import protocol
from foveal.server.answering import Choice, respond
from foveal.server.capacity import Held
from foveal.server.contents import Contents
from foveal.server.errors import Refusal
from foveal.server.replies import Sorter
from foveal.server.service import Service, grammar_of
from foveal.server.tools import form_of


class _ChatChoice(Choice):
    def __init__(self, job: Job, sorter: Sorter, vocabulary: Vocabulary | None, parallel: bool) -> None:
        super().__init__(job)
        self._sorter, self._vocabulary, self._parallel = sorter, vocabulary, parallel
        self._calls, self._begun = 0, False

    def chunks(self, text: str, chances: list[Logprobs], reason: str | None) -> Iterator[dict[str, Any]]:
        deltas: list[dict[str, Any]] = [] if self._begun else [{"role": "assistant", "content": ""}]
        self._begun = True
        for kind, piece in [*self._sorter.push(text), *(self._sorter.finish() if reason else ())]:
            if kind == "content":
                deltas.append({"content": piece})
            elif isinstance(piece, str):
                deltas.append({"reasoning": piece, "reasoning_content": piece})
            elif self._parallel or not self._calls:
                deltas.append({"tool_calls": [{"index": self._calls, **piece}]})
                self._calls += 1
        deltas += [{}] if chances and not deltas else []
        for delta in deltas:
            logprobs = (
                {"content": list(map(self._described, chances))} if chances and delta is deltas[-1] else None
            )
            yield {"delta": delta, "logprobs": logprobs, "finish_reason": None}
        if reason:
            yield {
                "delta": {},
                "logprobs": None,
                "finish_reason": "tool_calls" if self._calls and reason == "stop" else reason,
            }

    def whole(self, chunks: Sequence[dict[str, Any]]) -> dict[str, Any]:
        deltas = [chunk["delta"] for chunk in chunks]
        content, reasoning = (
            "".join(each.get(name, "") for each in deltas) for name in ("content", "reasoning")
        )
        calls = [
            {name: call[name] for name in call.keys() - {"index"}}
            for each in deltas
            for call in each.get("tool_calls", ())
        ]
        message: dict[str, Any] = {"role": "assistant", "content": content or (None if calls else "")}
        message |= {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {}
        return {
            "message": message | ({"tool_calls": calls} if calls else {}),
            "logprobs": next(filter(None, (chunk["logprobs"] for chunk in chunks)), None),
            "finish_reason": chunks[-1]["finish_reason"],
        }

    def _described(self, chances: Logprobs) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            assert self._vocabulary is not None
            data = self._vocabulary.bytes_of(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        return entry(chances.token, chances.logprob) | {
            "top_logprobs": [entry(*each) for each in chances.likeliest]
        }


async def chat(service: Service, request: protocol.Chat, held: Held) -> Response:
    service.model._check_generates()
    started, contents, turns = time.perf_counter(), Contents(service.settings, held), []
    uses_tools = any(each.tool_calls or each.role == "tool" for each in request.messages)
    if (uses_tools or (request.tools and request.tool_choice != "none")) and not form_of(
        service.prompts.template
    ):
        raise Refusal(
            f"The chat template of {service.name} has no tools, or writes calls in a form that Foveal does "
            "not know. Leave tools out.",
            param="tools",
        )
    for message in request.messages:
        parts = await contents.read(message.content)
        if not parts and message.role != "assistant":
            raise Refusal(f"A message of the role {message.role} has no content.", param="messages")
        role = "system" if message.role == "developer" else message.role
        turns.append(Turn(role, tuple(parts) or ("",), _fields(message)))
    choices = await run_in_threadpool(_choices, service, request, turns, started)
    await contents.check_pages()
    return await respond(service, request, choices, held)


def _choices(service: Service, request: protocol.Chat, turns: list[Turn], started: float) -> list[Choice]:
    prompts, template, grammar = service.prompts, service.prompts.template, grammar_of(request)
    tools = [] if request.tool_choice == "none" else request.tools
    functions = {
        each.function.name: each.function.parameters or {"type": "object", "additionalProperties": False}
        for each in tools
    }
    form = form_of(template) if tools and not grammar else None
    if request.tool_choice not in ("none", "auto"):
        if isinstance(request.tool_choice, protocol.Tool):
            functions = {
                name: each for name, each in functions.items() if name == request.tool_choice.function.name
            }
        if grammar or not functions:
            raise Refusal(
                "tool_choice needs its function in tools, and no response_format.", param="tool_choice"
            )
        grammar, form = grammars.of_calls(functions), "bare"
    elif grammar and tools:
        grammar, form = grammars.of_calls(functions, otherwise=grammar), "bare"

    offered = [each.model_dump(exclude_none=True) for each in tools] or None
    wish, switched = _thinking(request), template is not None and bool(template.switches)
    prompt = prompts.build(
        turns, service.framing(request), TemplateOptions(thinking=wish if switched else None, tools=offered)
    )
    logprobs = request.top_logprobs if request.logprobs else None
    thinking = prompts.opens_reasoning(prompt)
    if not switched and wish not in (None, thinking):
        raise Refusal(
            f"The model's chat template has no switch for thinking, "
            f"which is always {'on' if thinking else 'off'}."
        )
    may_think = template is not None and THOUGHT_END in template.source and not grammar
    shown = MARKS if form or thinking or may_think else ()
    jobs = service.jobs(
        prompt, request, started, grammar=grammar, usual_limit=-1, logprobs=logprobs, shown=shown
    )
    vocabulary = service.model._vocabulary if request.logprobs else None
    return [
        _ChatChoice(
            job,
            Sorter(thinking=thinking, may_think=may_think, form=form, functions=functions),
            vocabulary,
            request.parallel_tool_calls,
        )
        for job in jobs
    ]


def _thinking(request: protocol.Chat) -> bool | None:
    wishes = {request.reasoning_effort != "none"} if request.reasoning_effort else set()
    for name, value in request.chat_template_kwargs.items():
        if name not in THINKING or not isinstance(value, bool):
            raise Refusal(
                f"chat_template_kwargs cannot have {name:.40}={value!r:.40}. "
                f"It takes true or false for: {', '.join(THINKING)}.",
                param="chat_template_kwargs",
            )
        wishes.add(value == THINKING[name])
    if len(wishes) > 1:
        raise Refusal("The request turns thinking both on and off.", param="chat_template_kwargs")
    return wishes.pop() if wishes else None


def _fields(message: protocol.Message) -> dict[str, Any]:
    fields = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    if reasoning := message.reasoning or message.reasoning_content:
        fields["reasoning_content"] = reasoning
    for call in message.tool_calls:
        arguments = call.function.arguments
        try:  # templates write an object out themselves
            arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError) as error:
            raise Refusal(
                f"The arguments of {call.function.name:.40} are not JSON.", param="messages"
            ) from error
        check_depth(arguments, "A call's arguments")
        function = {"name": call.function.name, "arguments": arguments}
        fields.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return fields
