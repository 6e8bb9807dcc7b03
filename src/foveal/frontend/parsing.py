"""Splits an answer's text, as it arrives, into reasoning, content and tool calls."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from foveal.frontend.tool_calls import UNTAGGED, Call, CallFormat, Functions, read_call
from foveal.prompt.marks import (
    AS_TOKEN,
    CALL_END,
    CALL_START,
    CHANNEL_END,
    CHANNEL_NAME,
    CHANNEL_START,
    DELIMITED_END,
    DELIMITED_START,
    THOUGHT_END,
    THOUGHT_START,
)

Kind = Literal["reasoning", "content"]
Piece = tuple[Kind, str] | Call
_State = Literal["start", "channel name", "reasoning", "content", "call"]


@dataclass(frozen=True, kw_only=True)
class AnswerFormat:
    """What an answer can hold besides its content."""

    starts_in_reasoning: bool = False  # the prompt has opened the reasoning
    may_reason: bool = False  # the answer may open it
    has_channel: bool = False  # the reasoning is in a channel, which can open anywhere in the answer
    continues_text: bool = False  # the answer goes on from a prefill, so white space at its start counts
    call_format: CallFormat | None = None
    functions: Functions = field(default_factory=dict)

    @property
    def has_tags(self) -> bool:
        return self.starts_in_reasoning or self.may_reason or self.call_format is not None


class AnswerParser:
    """However the text is cut, the pieces add up to the same. A call that cannot be read stays content.

    In the text, AS_TOKEN follows each tag that counts only as a token of its own.
    """

    def __init__(self, answer_format: AnswerFormat) -> None:
        self._call_format, self._functions = answer_format.call_format, answer_format.functions
        self._state: _State = (
            "start" if answer_format.may_reason and not answer_format.has_channel else "content"
        )
        if answer_format.starts_in_reasoning:
            self._state = "reasoning"
        self._call_start, self._call_end = _call_tags(answer_format.call_format)
        self._next_states = _next_states(answer_format)
        self._held = ""
        # White space that follows a tag is dropped.
        self._trims = answer_format.starts_in_reasoning and not answer_format.continues_text
        self._has_content = False

    def push(self, text: str) -> Iterator[Piece]:
        self._held += text
        while True:
            if self._trims:
                self._held = self._held.lstrip()
                self._trims = not self._held
            state, length, begun = self._state, len(self._held), self._held.lstrip()
            if state == "start":
                if begun.startswith(THOUGHT_START):
                    self._enter("reasoning", begun.removeprefix(THOUGHT_START))
                elif not THOUGHT_START.startswith(begun):
                    self._state = "content"
            elif state == "channel name":
                if begun.startswith(CHANNEL_NAME) or not CHANNEL_NAME.startswith(begun):
                    self._enter("reasoning", begun.removeprefix(CHANNEL_NAME))
            elif state == "reasoning":
                yield from self._up_to_tag("reasoning")
            elif state == "call":
                yield from self._call()
            elif self._may_be_bare_call():
                return  # only its end tells whether it is a call
            elif self._next_states["content"]:
                yield from self._up_to_tag("content")
            else:
                yield from self._release("content", len(self._held))
            if (self._state, len(self._held)) == (state, length):
                return

    def finish(self) -> Iterator[Piece]:
        if self._call_format and (self._state == "call" or self._may_be_bare_call()):
            if call := read_call(self._held, self._call_format, self._functions):
                self._held = ""
                yield call
            elif self._state == "call":
                self._held = self._call_start + self._held
        if self._state == "channel name":
            return  # the answer was cut there
        yield from self._release("reasoning" if self._state == "reasoning" else "content", len(self._held))

    def _may_be_bare_call(self) -> bool:
        if self._call_format not in UNTAGGED or self._state != "content" or self._has_content:
            return False
        begun = self._held.lstrip()
        return begun.startswith("{") or CALL_START.startswith(begun[: len(CALL_START)])

    def _enter(self, state: _State, rest: str) -> None:
        self._state, self._held, self._trims = state, rest, state != "call"

    def _up_to_tag(self, kind: Kind) -> Iterator[Piece]:
        """Holds back what may be the start of a tag, and the white space before it."""
        text, states = self._held, self._next_states[kind]
        at, tag = min((_place_of(tag, text), tag) for tag in states)
        yield from self._release(kind, len(text[:at].rstrip()))
        if text.startswith(tag, at):
            self._enter(states[tag], text[at + len(tag) :])

    def _call(self) -> Iterator[Piece]:
        text, found, rest = self._held.partition(self._call_end)
        if found and self._call_format:
            call = read_call(text, self._call_format, self._functions)
            yield call or ("content", (self._call_start + text + found).replace(AS_TOKEN, ""))
            self._enter("content", rest)

    def _release(self, kind: Kind, end: int) -> Iterator[Piece]:
        text, self._held = self._held[:end].replace(AS_TOKEN, ""), self._held[end:]
        if text:
            self._has_content |= kind == "content"
            yield kind, text


def _call_tags(call_format: CallFormat | None) -> tuple[str, str]:
    if call_format == "delimited":
        return DELIMITED_START + AS_TOKEN, DELIMITED_END + AS_TOKEN
    return CALL_START, CALL_END


def _next_states(answer_format: AnswerFormat) -> dict[Kind, dict[str, _State]]:
    """The tags that end a stretch of reasoning or of content, and what follows each of them."""
    call_format = answer_format.call_format
    call: dict[str, _State] = {} if call_format in (None, *UNTAGGED) else {_call_tags(call_format)[0]: "call"}
    if not answer_format.has_channel:
        return {"reasoning": {THOUGHT_END: "content"}, "content": call}
    # These models may open a channel that the prompt has opened, close a closed one, or call from inside one.
    tags: dict[str, _State] = {CHANNEL_START + AS_TOKEN: "channel name", CHANNEL_END + AS_TOKEN: "content"}
    return {"reasoning": tags | (call if call_format == "delimited" else {}), "content": tags | call}


def _place_of(tag: str, text: str) -> int:
    """Where the tag is in the text. If it is not there, where more text could complete it."""
    if tag in text:
        return text.index(tag)
    return next(at for at in range(max(0, len(text) - len(tag)), len(text) + 1) if tag.startswith(text[at:]))
