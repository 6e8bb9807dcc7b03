"""Builds the output items of a response from an answer's deltas, and the events that stream them."""

import secrets
from collections.abc import Iterator
from typing import Any

from foveal.frontend.answers import CUT, Delta, ToolCall
from foveal.server.chat import logprob_entries

Fields = dict[str, Any]


class OutputItems:
    """Each event must be written out before the next is taken, since it refers to items that still grow."""

    def __init__(self) -> None:
        self.items: list[Fields] = []
        self._part: Fields | None = None  # the text of the last item, while that is open
        self._logprobs: list[Fields] = []  # those that wait for the next text of a message

    @property
    def reasoning(self) -> str:
        return "".join(each["content"][0]["text"] for each in self.items if each["type"] == "reasoning")

    def add(self, delta: Delta) -> Iterator[Fields]:
        self._logprobs += logprob_entries(delta)
        if delta.reasoning:
            yield from self._write("reasoning_text", delta.reasoning)
        if delta.content:
            yield from self._write("output_text", delta.content)
        for call in delta.tool_calls:
            yield from self._call(call)
        if delta.finish_reason:
            if not self.items:
                yield from self._open("output_text")
            yield from self._close("incomplete" if delta.finish_reason in CUT else "completed")

    def _write(self, kind: str, text: str) -> Iterator[Fields]:
        if self._part is None or self._part["type"] != kind:
            yield from self._close()
            yield from self._open(kind)
        assert self._part is not None
        self._part["text"] += text
        logprobs = {"logprobs": self._move_logprobs(self._part)} if kind == "output_text" else {}
        yield self._part_event(f"{kind}.delta", delta=text, **logprobs)

    def _open(self, kind: str) -> Iterator[Fields]:
        part: Fields = {"type": kind, "text": ""}
        if kind == "output_text":
            yield self._added("msg", type="message", role="assistant", content=[])
            part |= {"annotations": [], "logprobs": []}
        else:
            yield self._added("rs", type="reasoning", summary=[], content=[])
        self._part = part
        self.items[-1]["content"].append(part)
        yield self._part_event("content_part.added", part=part)

    def _close(self, status: str = "completed") -> Iterator[Fields]:
        part, self._part = self._part, None
        if part is None:
            return
        if part["type"] == "output_text":
            self._move_logprobs(part)
            yield self._part_event("output_text.done", text=part["text"], logprobs=part["logprobs"])
        else:
            yield self._part_event("reasoning_text.done", text=part["text"])
        yield self._part_event("content_part.done", part=part)
        yield self._done(status)

    def _call(self, call: ToolCall) -> Iterator[Fields]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield from self._close()
        yield self._added("fc", type="function_call", call_id=call["id"], name=name, arguments="")
        item = self.items[-1]
        item["arguments"] = arguments
        yield self._event("function_call_arguments.delta", item_id=item["id"], delta=arguments)
        yield self._event("function_call_arguments.done", item_id=item["id"], name=name, arguments=arguments)
        yield self._done("completed")

    def _move_logprobs(self, part: Fields) -> list[Fields]:
        moved, self._logprobs = self._logprobs, []
        part["logprobs"] += moved
        return moved

    def _added(self, prefix: str, **fields: Any) -> Fields:
        self.items.append({"id": f"{prefix}_{secrets.token_hex(16)}", "status": "in_progress", **fields})
        return self._event("output_item.added", item=self.items[-1])

    def _done(self, status: str) -> Fields:
        self.items[-1]["status"] = status
        return self._event("output_item.done", item=self.items[-1])

    def _part_event(self, kind: str, **fields: Any) -> Fields:
        return self._event(kind, item_id=self.items[-1]["id"], content_index=0, **fields)

    def _event(self, kind: str, **fields: Any) -> Fields:
        return {"type": f"response.{kind}", "output_index": len(self.items) - 1, **fields}
