"""Renders a conversation with the chat template, and checks that the template loses nothing of it."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from foveal.errors import RequestError
from foveal.prompt.dropped import dropped_text
from foveal.prompt.marks import CHANNEL_END, CHANNEL_NAME, CHANNEL_START
from foveal.prompt.messages import Turn, checked_text, with_one_system_turn
from foveal.prompt.template import ChatTemplate, TemplateOptions
from foveal.prompt.tokenizer import Tokenizer
from foveal.prompt.vision_inputs import VisionInputs, required

# Marks where a message that is to be continued ends. Its space shows whether the template trims messages.
_END_OF_PREFILL = f"{10**30 + secrets.randbelow(10**30)} "
# The reasoning at the start of an answer's text. It lacks its end if the answer was cut.
_LEADING_CHANNEL = re.compile(
    rf"\A\s*{re.escape(CHANNEL_START + CHANNEL_NAME)}.*?(?:{re.escape(CHANNEL_END)}|\Z)", re.DOTALL
)
_QUESTION, _ANSWER = Turn("user", ("Question",)), Turn("assistant", ("Answer",))


@dataclass(frozen=True)
class Renderer:
    """Renders the turns of one request. What a user typed is protected in the text."""

    tokenizer: Tokenizer
    template: ChatTemplate | None
    vision: VisionInputs | None
    options: TemplateOptions

    def render(self, turns: Sequence[Turn]) -> tuple[str, Sequence[Turn]]:
        """Return the text, and the turns as they are in it."""
        if any(turn.attachments for turn in turns):
            required(self.vision)
        if self.options.continue_final_message:
            check_can_continue(turns[-1])
        if has_channel(self.template, self.tokenizer):
            earlier = len(turns) - self.options.continue_final_message
            turns = [*map(_without_channel, turns[:earlier]), *turns[earlier:]]
        try:
            return self._checked_text(turns), turns
        except RequestError:
            if all(turn.role != "system" for turn in turns[1:]):
                raise
        # Many templates take a system message only at the start, and drop or refuse a later one.
        merged = with_one_system_turn(turns)
        return self._checked_text(merged), merged

    def takes_system_message(self) -> bool:
        try:
            self._checked_text([Turn("system", ("Instruction",)), _QUESTION])
        except RequestError:
            return False
        return True

    def ending_left_out_later(self, turns: Sequence[Turn]) -> list[int]:
        """The tokens at the prompt's end that the next turn's prompt will not have, such as "<think>".

        They do not depend on the earlier turns, so a short conversation stands in for the real one.
        """
        prefill = [turns[-1].without_media()] if self.options.continue_final_message else []
        return self._ending_left_out([_QUESTION, *prefill], [_QUESTION, *(prefill or [_ANSWER]), _QUESTION])

    def ending_left_out_after_result(self, turns: Sequence[Turn]) -> list[int]:
        """The same after a tool's result, where a template may end the prompt in another way."""
        said = next((turn.text.strip() for turn in reversed(turns) if turn.role == "assistant"), "")
        call = {"id": "call", "type": "function", "function": {"name": "look", "arguments": {}}}
        start = [
            _QUESTION,
            Turn("assistant", ("Wait" if said else "",), {"tool_calls": [call]}),
            Turn("tool", ("Result",), {"tool_call_id": "call"}),
        ]
        return self._ending_left_out(start, [*start, _ANSWER])

    def _ending_left_out(self, turns: Sequence[Turn], later_turns: Sequence[Turn]) -> list[int]:
        now = replace(self, options=replace(self.options, tools=None))
        later = replace(now, options=replace(now.options, continue_final_message=False))
        try:
            ids = self.tokenizer.encode(now._text(turns))
            later_ids = self.tokenizer.encode(later._text(later_turns))
        except RequestError:  # the model has no template, or one that takes a single turn
            return []
        return next((ids[at:] for at, id_ in enumerate(ids) if [id_] != later_ids[at : at + 1]), [])

    def _checked_text(self, turns: Sequence[Turn]) -> str:
        self._check_media_roles(turns)
        text = self._text(turns)
        if dropped := dropped_text(turns, text, self._text, self.tokenizer.unmarked):
            raise RequestError(
                f"The model's chat template drops all or part of this {dropped.role} text, so the model "
                f"would not see it: {dropped.text[:80]!r}. Send it as the only text of a user message, "
                "or leave it out."
            )
        return text

    def _check_media_roles(self, turns: Sequence[Turn]) -> None:
        """Most templates take media only from the user, and drop others or fail on them."""
        for role in sorted({turn.role for turn in turns if turn.attachments} - {"user"}):
            vision = required(self.vision)
            count = sum(len(turn.attachments) for turn in turns if turn.role == role)
            without = [turn.without_media() if turn.role == role else turn for turn in turns]
            others = len(media_slots(self._text(without), self.tokenizer, vision))
            with suppress(RequestError):
                if len(media_slots(self._text(turns), self.tokenizer, vision)) == others + count:
                    continue
            raise RequestError(
                f"The model's chat template has no place for an image or a video in {role} messages. "
                "Send it in a user message."
            )

    def _text(self, turns: Sequence[Turn]) -> str:
        messages = [
            {"role": turn.role, "content": self._content(turn), **self._fields(turn)} for turn in turns
        ]
        if self.template is None:
            if [turn.role for turn in turns] != ["user"] or self.vision is not None:
                raise RequestError(
                    "This model has no chat template, so it can only continue one plain text. "
                    "Choose its instruction-tuned version."
                )
            return str(messages[0]["content"])
        if self.options.continue_final_message:
            _mark_end(messages[-1])
        tools = self._protected(self.options.tools, self.tokenizer.protect_data)
        text = self.template.render(messages, replace(self.options, tools=tools))
        text = self.tokenizer.with_marks_restored(text)
        return _cut_at_end(text) if self.options.continue_final_message else text

    def _fields(self, turn: Turn) -> dict[str, Any]:
        """A call's arguments often quote what a tool returned, so they are protected like a tool's result."""
        protect, protect_data = self.tokenizer.protect, self.tokenizer.protect_data
        return {
            name: self._protected(value, protect if name == "reasoning_content" else protect_data)
            for name, value in turn.fields.items()
        }

    def _protected(self, value: Any, protect: Callable[[str], str]) -> Any:
        """Protect every string in a JSON value."""
        if isinstance(value, Mapping):
            return {
                self._protected(key, protect): self._protected(each, protect) for key, each in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._protected(each, protect) for each in value]
        return protect(checked_text(value)) if isinstance(value, str) else value

    def _protected_message(self, text: str) -> str:
        """A template would take a quoted channel tag for the start or the end of reasoning, and cut there."""
        return self.tokenizer.disguised(self.tokenizer.protect(text), (CHANNEL_START, CHANNEL_END))

    def _content(self, turn: Turn) -> str | list[dict[str, Any]]:
        """Templates of text models take a string, and those of vision models a list of parts."""
        protect = self.tokenizer.protect_data if turn.role == "tool" else self._protected_message
        # Templates take a tool's text as a string, and test whether any content comes before a call.
        only_calls = "tool_calls" in turn.fields and turn.parts == ("",)
        plain = only_calls or (turn.role == "tool" and not turn.attachments)
        if self.vision is None or plain or turn.role in self.vision.inputs.string_roles:
            return protect("\n".join(part for part in turn.parts if isinstance(part, str)))
        return [
            {"type": "text", "text": protect(part)}
            if isinstance(part, str)
            else self.vision.inputs.part(part.kind)
            for part in turn.parts
        ]


def has_channel(template: ChatTemplate | None, tokenizer: Tokenizer) -> bool:
    """Whether the model reasons in a channel, rather than between <think> and </think>."""
    tags = (CHANNEL_START, CHANNEL_END)
    return template is not None and all(tag in template.source and tokenizer.has_token(tag) for tag in tags)


def _without_channel(turn: Turn) -> Turn:
    """Drop the reasoning from an earlier answer's text. The template would, but cannot see protected tags."""
    first, *others = turn.parts
    if turn.role != "assistant" or not isinstance(first, str):
        return turn
    return replace(turn, parts=(_LEADING_CHANNEL.sub("", first), *others))


def check_can_continue(turn: Turn) -> None:
    if turn.role != "assistant":
        raise RequestError(
            f"continue_final_message continues an assistant message, but the last message is a {turn.role} "
            "message. Add an assistant message that holds the start of the answer."
        )
    if "tool_calls" in turn.fields or not isinstance(turn.parts[-1], str):
        raise RequestError(
            "continue_final_message continues text, but the last message ends with a tool call, an image or "
            "a video. Leave that option out."
        )


def _mark_end(message: dict[str, Any]) -> None:
    if isinstance(message["content"], str):
        message["content"] += _END_OF_PREFILL
    else:
        message["content"][-1]["text"] += _END_OF_PREFILL


def _cut_at_end(text: str) -> str:
    """Drop what the template wrote after the last message's text, as transformers does."""
    before, found, after = text.rpartition(_END_OF_PREFILL.strip())
    if not found:
        raise RequestError(
            "The model's chat template leaves the end of the last message out, so it cannot be continued."
        )
    return before if after.startswith(" ") else before.rstrip()


def media_slots(text: str, tokenizer: Tokenizer, vision: VisionInputs) -> list[str]:
    """The slots that the template wrote for media, one for each."""
    slots = tokenizer.split(text, vision.inputs.slots())[1::2]
    return [slot for slot in slots if any(each in slot for each in vision.inputs.markers())]
