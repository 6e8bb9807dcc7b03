"""Turns to a prompt: the template, then each medium's layout, then the tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foveal.errors import ContextError, RequestError
from foveal.options import Detail
from foveal.prompt.detokenizer import Detokenizer
from foveal.prompt.inputs import Inputs, Layout, Prompt, Span, running_positions
from foveal.prompt.messages import Attachment, Turn
from foveal.prompt.template import ChatTemplate
from foveal.prompt.tokenizer import Tokenizer

# Far more than any text that fits, and little enough to tokenise in a moment.
_MAX_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class PromptBuilder:
    tokenizer: Tokenizer
    template: ChatTemplate | None  # None for a base model, which continues plain text
    inputs: Inputs | None  # None for a text-only model
    context: int

    def build(self, turns: Sequence[Turn], detail: Detail = "full", max_pixels: int | None = None) -> Prompt:
        self._check_characters(turns)
        attachments = [part for turn in turns for part in turn.parts if isinstance(part, Attachment)]
        if self.inputs is None:
            if attachments:
                raise RequestError("This model reads only text. Leave the pictures out, or choose another.")
            ids = self._encode(self._render(turns), visual=0)
            return Prompt(ids, running_positions(len(ids)))

        layouts = [
            self.inputs.lay_out(each.picture, each.detail or detail, max_pixels) for each in attachments
        ]
        text = self._expand(self._render(turns), self.inputs.placeholder, layouts)
        ids = self._encode(text, visual=sum(layout.tokens for layout in layouts))
        rows = np.flatnonzero(np.array(ids) == self.tokenizer.token_id(self.inputs.placeholder))
        ends = np.cumsum([layout.tokens for layout in layouts])
        spans = [Span(each, rows[end - each.tokens : end]) for each, end in zip(layouts, ends, strict=True)]
        return Prompt(ids, self.inputs.positions(len(ids), spans), spans)

    def detokenizer(self, prompt: Prompt, stop: Sequence[str]) -> Detokenizer:
        decode, ending = self.tokenizer.decode, prompt.token_ids[-4:]  # four hold any whole character
        if self.template is None:
            return Detokenizer(decode, stop, after=ending)
        # A template that ends in "Assistant:" leaves the separating space to the model.
        return Detokenizer(decode, stop, trim=not decode(ending)[-1:].isspace())

    def _render(self, turns: Sequence[Turn]) -> str:
        messages = [{"role": turn.role, "content": self._content(turn)} for turn in turns]
        if self.template is not None:
            return self.template.render(messages)
        if [turn.role for turn in turns] != ["user"] or self.inputs is not None:
            raise RequestError(
                "This model has no chat template, so it can only continue one plain text. "
                "Choose its instruction-tuned version."
            )
        return str(messages[0]["content"])

    def _content(self, turn: Turn) -> str | list[dict[str, Any]]:
        """Templates of text models take a string, and those of vision models a list of parts."""
        protect = self.tokenizer.protect
        if self.inputs is None:
            return protect("\n".join(part for part in turn.parts if isinstance(part, str)))
        return [
            {"type": "text", "text": protect(part)} if isinstance(part, str) else {"type": "image"}
            for part in turn.parts
        ]

    def _expand(self, text: str, placeholder: str, layouts: Sequence[Layout]) -> str:
        first, *rest = self.tokenizer.split(text, placeholder)
        if len(rest) != len(layouts):
            raise RequestError(
                f"The model's chat template made room for {len(rest)} of {len(layouts)} pictures. "
                "Put the pictures in user messages."
            )
        return first + "".join(layout.text + after for layout, after in zip(layouts, rest, strict=True))

    def _encode(self, text: str, visual: int) -> list[int]:
        ids = self.tokenizer.encode(text, framed=self.template is None)
        if not ids:
            raise RequestError("The prompt is empty. Write something.")
        if len(ids) > self.context:
            share = f", {visual:,} of them for pictures" if visual else ""
            cure = "Send fewer pictures or less text, or use --detail low" if visual else "Shorten it"
            raise ContextError(
                f"The prompt takes {len(ids):,} tokens{share}, "
                f"and the model's context holds {self.context:,}. {cure}."
            )
        return ids

    def _check_characters(self, turns: Sequence[Turn]) -> None:
        count = sum(len(part) for turn in turns for part in turn.parts if isinstance(part, str))
        if count > self.context * _MAX_CHARACTERS_PER_TOKEN:
            raise ContextError(
                f"The prompt has {count:,} characters, far more than the model's context of "
                f"{self.context:,} tokens holds. Shorten it."
            )
