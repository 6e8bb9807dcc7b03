"""Splits an answer's text, as it arrives, into reasoning, content and tool calls."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from foveal.frontend.tool_calls import Call, CallFormat, Functions, read_call
from foveal.prompt.marks import CALL_END, CALL_START, THOUGHT_END, THOUGHT_START

Kind = Literal["reasoning", "content"]
Piece = tuple[Kind, str] | Call
_State = Literal["start", "reasoning", "content", "call"]


@dataclass(frozen=True, kw_only=True)
class AnswerFormat:
    """What an answer can hold besides its content."""

    starts_in_reasoning: bool = False  # the prompt has opened the reasoning
    may_reason: bool = False  # the answer may open it
    continues_text: bool = False  # the answer goes on from a prefill, so white space at its start counts
    call_format: CallFormat | None = None
    functions: Functions = field(default_factory=dict)

    @property
    def has_tags(self) -> bool:
        return self.starts_in_reasoning or self.may_reason or self.call_format is not None


class AnswerParser:
    """However the text is cut, the pieces add up to the same. A call that cannot be read stays content."""

    def __init__(self, answer_format: AnswerFormat) -> None:
        self._call_format, self._functions = answer_format.call_format, answer_format.functions
        self._state: _State = "start" if answer_format.may_reason else "content"
        if answer_format.starts_in_reasoning:
            self._state = "reasoning"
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
            state, begun = self._state, self._held.lstrip()
            if state == "start":
                if begun.startswith(THOUGHT_START):
                    self._enter("reasoning", begun.removeprefix(THOUGHT_START))
                elif not THOUGHT_START.startswith(begun):
                    self._state = "content"
            elif state == "reasoning":
                yield from self._up_to(THOUGHT_END, "reasoning", "content")
            elif state == "call":
                yield from self._call()
            elif self._may_be_bare_call():
                return  # only its end tells whether it is a call
            elif self._call_format not in (None, "bare"):
                yield from self._up_to(CALL_START, "content", "call")
            else:
                yield from self._release("content", len(self._held))
            if self._state == state:
                return

    def finish(self) -> Iterator[Piece]:
        if self._call_format and (self._state == "call" or self._may_be_bare_call()):
            if call := read_call(self._held, self._call_format, self._functions):
                self._held = ""
                yield call
            elif self._state == "call":
                self._held = CALL_START + self._held
        yield from self._release("reasoning" if self._state == "reasoning" else "content", len(self._held))

    def _may_be_bare_call(self) -> bool:
        if self._call_format != "bare" or self._state != "content" or self._has_content:
            return False
        begun = self._held.lstrip()
        return begun.startswith("{") or CALL_START.startswith(begun[: len(CALL_START)])

    def _enter(self, state: _State, rest: str) -> None:
        self._state, self._held, self._trims = state, rest, state != "call"

    def _up_to(self, mark: str, kind: Kind, then: _State) -> Iterator[Piece]:
        """Holds back what may be the start of the mark, and the white space before it."""
        before, found, rest = self._held.partition(mark)
        if not found:
            begun = next(
                at
                for at in range(max(0, len(before) - len(mark)), len(before) + 1)
                if mark.startswith(before[at:])
            )
            before = before[:begun]
        yield from self._release(kind, len(before.rstrip()))
        if found:
            self._enter(then, rest)

    def _call(self) -> Iterator[Piece]:
        text, found, rest = self._held.partition(CALL_END)
        if found and self._call_format:
            call = read_call(text, self._call_format, self._functions)
            yield call or ("content", CALL_START + text + CALL_END)
            self._enter("content", rest)

    def _release(self, kind: Kind, end: int) -> Iterator[Piece]:
        text, self._held = self._held[:end], self._held[end:]
        if text:
            self._has_content |= kind == "content"
            yield kind, text
