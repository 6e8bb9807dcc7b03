"""Turns to a prompt's text, through the chat template, with nothing lost on the way."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from foveal.errors import RequestError
from foveal.prompt.dropped import dropped_text
from foveal.prompt.messages import Turn, checked_text, with_one_system_turn
from foveal.prompt.sight import Sight, required
from foveal.prompt.template import ChatTemplate
from foveal.prompt.tokenizer import Tokenizer


@dataclass(frozen=True)
class Renderer:
    """Renders the turns of one request. What a user typed is protected in the text."""

    tokenizer: Tokenizer
    template: ChatTemplate | None
    sight: Sight | None
    thinking: bool | None
    tools: Any

    def render(self, turns: Sequence[Turn]) -> tuple[str, Sequence[Turn]]:
        """Return the text, and the turns as they are in it."""
        if any(turn.attachments for turn in turns):
            required(self.sight)
        try:
            return self._checked_text(turns), turns
        except RequestError:
            if all(turn.role != "system" for turn in turns[1:]):
                raise
        # Many templates take a system message only at the start, and drop or refuse a later one.
        merged = with_one_system_turn(turns)
        return self._checked_text(merged), merged

    def _checked_text(self, turns: Sequence[Turn]) -> str:
        self._check_media_roles(turns)
        text, unmarked = self._text(turns), self.tokenizer.unmarked
        if dropped := dropped_text(turns, unmarked(text), lambda labelled: unmarked(self._text(labelled))):
            raise RequestError(
                f"The model's chat template drops all or part of this {dropped.role} text, so the model "
                f"would not see it: {dropped.text[:80]!r}. Send it as the only text of a user message, "
                "or leave it out."
            )
        return text

    def _check_media_roles(self, turns: Sequence[Turn]) -> None:
        """Most templates take media only from the user, and drop others or fail on them."""
        for role in sorted({turn.role for turn in turns if turn.attachments} - {"user"}):
            sight = required(self.sight)
            count = sum(len(turn.attachments) for turn in turns if turn.role == role)
            without = [turn.without_media() if turn.role == role else turn for turn in turns]
            others = len(media_slots(self._text(without), self.tokenizer, sight))
            with suppress(RequestError):
                if len(media_slots(self._text(turns), self.tokenizer, sight)) == others + count:
                    continue
            raise RequestError(
                f"The model's chat template has no place for a picture or a video in {role} messages. "
                "Send it in a user message."
            )

    def _text(self, turns: Sequence[Turn]) -> str:
        messages = [
            {"role": turn.role, "content": self._content(turn), **self._protected(turn.fields)}
            for turn in turns
        ]
        if self.template is not None:
            text = self.template.render(messages, self.thinking, self._protected(self.tools))
            return self.tokenizer.with_marks_restored(text)
        if [turn.role for turn in turns] != ["user"] or self.sight is not None or self.thinking is not None:
            raise RequestError(
                "This model has no chat template, so it can only continue one plain text. "
                "Choose its instruction-tuned version."
            )
        return str(messages[0]["content"])

    def _protected(self, value: Any) -> Any:
        """Of a value as JSON holds them."""
        if isinstance(value, Mapping):
            return {self._protected(key): self._protected(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._protected(each) for each in value]
        return self.tokenizer.protect(checked_text(value)) if isinstance(value, str) else value

    def _content(self, turn: Turn) -> str | list[dict[str, Any]]:
        """Templates of text models take a string, and those of vision models a list of parts."""
        protect = self.tokenizer.protect
        # Templates take a tool's text as a string, and test whether any content comes before a call.
        only_calls = "tool_calls" in turn.fields and turn.parts == ("",)
        plain = only_calls or (turn.role == "tool" and not turn.attachments)
        if self.sight is None or plain or turn.role in self.sight.inputs.string_roles:
            return protect("\n".join(part for part in turn.parts if isinstance(part, str)))
        return [
            {"type": "text", "text": protect(part)}
            if isinstance(part, str)
            else self.sight.inputs.part(part.kind)
            for part in turn.parts
        ]


def media_slots(text: str, tokenizer: Tokenizer, sight: Sight) -> list[str]:
    """The slots that the template wrote for media, one for each."""
    slots = tokenizer.split(text, sight.inputs.slots())[1::2]
    return [slot for slot in slots if any(each in slot for each in sight.placeholders)]
