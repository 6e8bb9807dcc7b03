"""Finds text that a chat template leaves out of the prompt.

Looking for a message in the prompt is not enough: the same words may come from another message, or from
the template itself. So the messages are rendered once more, with a unique label around each text.
"""

import json
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from foveal.errors import RequestError
from foveal.prompt.marks import THOUGHT_END, THOUGHT_START
from foveal.prompt.messages import Turn

# Templates drop the reasoning of earlier answers on purpose. It lacks its start if the template wrote that,
# and its end if the answer was cut. The last form is a channel.
_REASONING = re.compile(
    rf"(\A(?:(?!{THOUGHT_START}).)*?{THOUGHT_END}|{THOUGHT_START}.*?(?:{THOUGHT_END}|\Z)"
    r"|<\|channel>.*?(?:<channel\|>|\Z))",
    re.DOTALL,
)
_WORD = re.compile(r"\w+")


class Text(NamedTuple):
    role: str
    text: str


def dropped_text(
    turns: Sequence[Turn],
    prompt: str,
    render: Callable[[Sequence[Turn]], str],
    unmarked: Callable[[str], str],
) -> Text | None:
    """Return the first text of `turns` that is not wholly in `prompt`, which `render` made of them.

    `unmarked` removes the tokenizer's marks from a text.
    """
    labels, prompt = _Labels(unmarked), unmarked(prompt)
    labelled = [labels.around_turn(turn) for turn in turns]
    try:
        probe = unmarked(render(labelled))
    except RequestError:  # the template parses some text, and the labels are in its way
        probe = None
    if probe is not None:
        for each, rendered in zip(labels.texts, labels.found_in(probe), strict=True):
            if not _holds(rendered, each.text):
                return each
        if labels.removed_from(probe) == prompt:
            return None
    # The labels changed what the template does, so only the real prompt can tell.
    return next((each for each in labels.texts if not _holds(prompt, each.text)), None)


class _Labels:
    """A label is all digits, which no filter escapes or changes. Text i lies between 2i and 2i + 1."""

    def __init__(self, unmarked: Callable[[str], str]) -> None:
        self._unmarked = unmarked
        self.texts: list[Text] = []
        self._secret = str(10**20 + secrets.randbelow(10**20))
        self._pattern = re.compile(rf"{self._secret}([0-9]{{9}})")

    def around_turn(self, turn: Turn) -> Turn:
        parts = [self._around_part(turn.role, part) if isinstance(part, str) else part for part in turn.parts]
        fields = dict(turn.fields)
        if "tool_calls" in fields:
            fields["tool_calls"] = [self._around_call(turn.role, call) for call in fields["tool_calls"]]
        return replace(turn, parts=tuple(parts), fields=fields)

    def found_in(self, probe: str) -> list[str]:
        """What became of each text. It is empty if one of its labels is gone."""
        found: dict[int, re.Match[str]] = {int(each[1]): each for each in self._pattern.finditer(probe)}
        pairs = ((found.get(2 * at), found.get(2 * at + 1)) for at in range(len(self.texts)))
        return [probe[start.end() : end.start()] if start and end else "" for start, end in pairs]

    def removed_from(self, probe: str) -> str:
        return self._pattern.sub("", probe)

    def _around_part(self, role: str, part: str) -> str:
        pieces = _REASONING.split(part) if role == "assistant" else [part]  # reasoning is at the odd indices
        pieces[::2] = [self._around(role, piece) for piece in pieces[::2]]
        return "".join(pieces)

    def _around_call(self, role: str, call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"name": self._around(role, call["function"]["name"])}}

    def _around(self, role: str, text: str) -> str:
        """White space at the ends stays outside, where a template may trim it."""
        if not (core := text.strip()):
            return text
        start, end = (f"{self._secret}{2 * len(self.texts) + side:09}" for side in (0, 1))
        self.texts.append(Text(role, self._unmarked(core)))
        return text.replace(core, start + core + end, 1)


def _holds(rendered: str, text: str) -> bool:
    """A template may escape, indent or capitalise a text, as long as all its words stay, in order."""
    if text in rendered:
        return True
    words = _WORD.findall(text)
    escaped = (json.dumps(word)[1:-1] for word in words)
    return bool(rendered) and (_in_order(words, rendered) or _in_order(list(escaped), rendered))


def _in_order(words: Sequence[str], text: str) -> bool:
    text, at = text.casefold(), 0
    for word in map(str.casefold, words):
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return True
