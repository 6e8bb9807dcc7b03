"""Sorts an answer's text, as it comes, into reasoning, content and calls of tools."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from foveal.prompt.marks import CALL_END, CALL_START, THOUGHT_END, THOUGHT_START
from foveal.server.tools import Form, read_call

Piece = tuple[Literal["reasoning", "content"], str] | tuple[Literal["call"], dict[str, Any]]


class Sorter:
    """However the text is cut, the pieces add up to the same. A call that cannot be read stays content."""

    def __init__(
        self,
        *,
        thinking: bool,
        may_think: bool,
        form: Form | None = None,
        functions: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self._form, self._functions = form, functions or {}
        self._state = "reasoning" if thinking else "start" if may_think else "content"
        self._held = ""
        self._trims = thinking  # white space here only follows a mark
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
            elif self._form == "bare" and not self._has_content and "{".startswith(begun[:1]):
                return  # only its end tells whether it is a call
            elif self._form in ("tagged", "keyed"):
                yield from self._up_to(CALL_START, "content", "call")
            else:
                yield from self._release("content", len(self._held))
            if self._state == state:
                return

    def finish(self) -> Iterator[Piece]:
        if self._state == "call" or (
            self._form == "bare" and self._state == "content" and not self._has_content
        ):
            if call := self._form and read_call(self._held, self._form, self._functions):
                self._held = ""
                yield "call", call
            elif self._state == "call":
                self._held = CALL_START + self._held
        yield from self._release("reasoning" if self._state == "reasoning" else "content", len(self._held))

    def _enter(self, state: str, rest: str) -> None:
        self._state, self._held, self._trims = state, rest, state != "call"

    def _up_to(self, mark: str, kind: Literal["reasoning", "content"], then: str) -> Iterator[Piece]:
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
        if found and self._form:
            call = read_call(text, self._form, self._functions)
            yield ("call", call) if call else ("content", CALL_START + text + CALL_END)
            self._enter("content", rest)

    def _release(self, kind: Literal["reasoning", "content"], end: int) -> Iterator[Piece]:
        text, self._held = self._held[:end], self._held[end:]
        if text:
            self._has_content |= kind == "content"
            yield kind, text
