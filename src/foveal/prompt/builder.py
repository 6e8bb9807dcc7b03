"""Turns to a prompt: the template, then each medium's layout, then the tokenizer."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from foveal.errors import ContextError, RequestError
from foveal.progress import log
from foveal.prompt.boxes import Box, Canvas
from foveal.prompt.detokenizer import Detokenizer
from foveal.prompt.dropped import dropped_text
from foveal.prompt.inputs import Framing, Inputs, Layout, Positions, Prompt, Span, running_positions
from foveal.prompt.marks import MARKS, THOUGHT_START
from foveal.prompt.messages import Attachment, Turn, checked_text, with_one_system_turn
from foveal.prompt.sight import Sight, required
from foveal.prompt.template import ChatTemplate
from foveal.prompt.tokenizer import Tokenizer

# Far more than any text that fits, and little enough to tokenise in a moment.
_MAX_CHARACTERS_PER_TOKEN = 64
LESS_MEDIA = "Send fewer media, or use --detail low, --max-pixels, --pages, --fps or --max-frames"


@dataclass(frozen=True)
class PromptBuilder:
    tokenizer: Tokenizer
    template: ChatTemplate | None  # None for a base model, which continues plain text
    sight: Sight | None  # None for a text-only model
    context: int
    rope_steps: Sequence[int] = ()
    compresses: bool = False
    bucketed: bool = False  # the context is that of the largest bucket, and the model's own is longer

    @property
    def seen_inputs(self) -> Inputs | None:
        """None unless there is a tower."""
        return self.sight.inputs if self.sight and self.sight.sees else None

    def build(
        self, turns: Sequence[Turn], framing: Framing, thinking: bool | None = None, tools: Any = None
    ) -> Prompt:
        self.check_characters(
            sum(len(each) for turn in turns for each in turn.parts if isinstance(each, str))
        )
        if any(turn.attachments for turn in turns):
            required(self.sight)
        render = partial(self._render_whole, thinking=thinking, tools=tools)
        try:
            text = render(turns)
        except ContextError:
            raise
        except RequestError:
            if all(turn.role != "system" for turn in turns[1:]):
                raise
            # Many templates take a system message only at the start, and drop or refuse a later one.
            text = render(turns := with_one_system_turn(turns))
        layouts = [self.lay_out(each, framing) for turn in turns for each in turn.attachments]
        return self.of_text(text, layouts)

    def of_text(self, text: str, layouts: Sequence[Layout]) -> Prompt:
        """`text` has a slot for each medium, and what a user typed in it is protected."""
        if self.sight is None:
            return self._prompt(self._encode(text, visual=0))

        self.check_visual(visual := sum(layout.tokens for layout in layouts))
        ids = self._encode(self._fill(text, self.sight, layouts), visual)
        rows = np.flatnonzero(
            np.isin(ids, [self.tokenizer.token_id(each) for each in self.sight.placeholders])
        )
        ends = np.cumsum([layout.tokens for layout in layouts])
        spans = [Span(each, rows[end - each.tokens : end]) for each, end in zip(layouts, ends, strict=True)]
        if self.compresses and len(spans) > 1:
            raise RequestError(
                f"HiCo compresses one picture or video, and this prompt has {len(spans)}. "
                "Send one, or use the model without HiCo."
            )
        return self._prompt(ids, spans)

    def raw(self, prompt: str | list[int]) -> Prompt:
        """With no template, so its control tokens count. It has no media, so a placeholder does not."""
        places = self.sight.placeholders if self.sight else set()
        if isinstance(prompt, str):
            self.check_characters(len(prompt))
            prompt = self.tokenizer.encode(self.tokenizer.as_text(checked_text(prompt), places), framed=True)
        elif not set(prompt).isdisjoint(map(self.tokenizer.token_id, places)):
            raise RequestError(
                "The prompt has a placeholder's token, and no medium to fill it. Leave it out."
            )
        return self._prompt(self._fitting(prompt, visual=0))

    def _prompt(self, ids: list[int], spans: Sequence[Span] = ()) -> Prompt:
        rope_choice = bisect_left(self.rope_steps, len(ids))
        return Prompt(
            ids, self.positions(len(ids), spans), spans, rope_choice, self.compresses and bool(spans)
        )

    def positions(self, count: int, spans: Sequence[Span] = ()) -> Positions:
        return self.sight.inputs.positions(count, spans) if self.sight else running_positions(count)

    def room_after(self, prompt: Prompt) -> int:
        return self.context - len(prompt.token_ids) + 1  # the last token is never fed back

    def lay_out(self, attachment: Attachment, framing: Framing) -> Layout:
        own = {"detail": attachment.detail} if attachment.detail else {}
        return required(self.sight).lay_out(attachment.medium, framing.model_copy(update=own))

    def check_visual(self, tokens: int) -> None:
        """Known before the prompt is written out, which for a long video would take a while."""
        if tokens > self.context:
            raise ContextError(
                f"The prompt takes over {tokens:,} tokens, {tokens:,} of them for pictures and video, "
                f"and the model's context holds {self.context:,}. {self._cure(LESS_MEDIA)}"
            )

    def detokenizer(
        self,
        prompt: Prompt,
        stop: Sequence[str],
        *,
        stop_token_ids: Collection[int] = (),
        include_stop: bool = False,
        skip_special_tokens: bool | None = None,
        shown: Collection[str] = (),
        raw: bool = False,
    ) -> Detokenizer:
        """The special tokens in `shown` are never skipped. A `raw` prompt did not come from the template."""
        kept = {*shown} if skip_special_tokens else {*shown, *MARKS, *self.tokenizer.content_tags}
        special = {} if skip_special_tokens is False else self.tokenizer.special_tokens
        hidden = {id_: token for id_, token in special.items() if token not in kept}
        decode = partial(self.tokenizer.decode_without, hidden)
        ending = prompt.token_ids[-4:]  # four hold any character
        continues = raw or self.template is None or (self.sight and not self.sight.inputs.trims_answer)
        return Detokenizer(
            decode,
            stop,
            stop_token_ids=stop_token_ids,
            include_stop=include_stop,
            hidden=hidden,
            after=ending if continues else (),
            # A template that ends in "Assistant:" leaves the separating space to the model.
            trim=not continues and not decode(ending)[-1:].isspace(),
        )

    def opens_thought(self, prompt: Prompt) -> bool:
        """The template has begun the model's reasoning for it."""
        ending = self.tokenizer.decode(prompt.token_ids[-12:], controls=True)
        return self.template is not None and ending.rstrip().endswith(THOUGHT_START)

    def penalised(self, prompt: Prompt) -> Sequence[int]:
        return prompt.token_ids if self.sight is None or self.sight.inputs.penalises_prompt else ()

    def boxes(self, prompt: Prompt, answer: Sequence[int]) -> tuple[Box, ...]:
        """No format says which picture a box is in. As the authors do, this takes the last."""
        pictures = [
            (at, span.layout) for at, span in enumerate(prompt.spans) if span.layout.outline.kind == "image"
        ]
        if not pictures or self.sight is None:
            return ()
        medium, layout = pictures[-1]
        if (space := self.sight.inputs.box_space(layout.outline)) is None:
            return ()
        boxes = Canvas(medium, layout.size or space, space).boxes(
            self.tokenizer.decode(answer, controls=True)
        )
        if boxes and layout.size is None:
            log.warning(
                "The answer's boxes are left out, as the encoded picture has no size. Encode it again."
            )
            return ()
        return boxes

    def _render_whole(self, turns: Sequence[Turn], thinking: bool | None, tools: Any) -> str:
        """The prompt's text. It is an error if the template leaves out any text or medium."""
        render = partial(self._render, thinking=thinking, tools=tools)
        self._check_media_roles(turns, render)
        text = render(turns)
        unmarked = self.tokenizer.unmarked
        self.check_characters(len(unmarked(text)))  # tools, and very many turns, count too
        if dropped := dropped_text(turns, unmarked(text), lambda labelled: unmarked(render(labelled))):
            raise RequestError(
                f"The model's chat template drops all or part of this {dropped.role} text, so the model "
                f"would not see it: {dropped.text[:80]!r}. Send it in a "
                "user message as a single text, or leave it out."
            )
        return text

    def _check_media_roles(self, turns: Sequence[Turn], render: Callable[[Sequence[Turn]], str]) -> None:
        """Most templates take media only from the user, and drop others or fail on them."""
        for role in sorted({turn.role for turn in turns if turn.attachments} - {"user"}):
            sight = required(self.sight)
            count = sum(len(turn.attachments) for turn in turns if turn.role == role)
            without = [turn.without_media() if turn.role == role else turn for turn in turns]
            others = len(self._places(render(without), sight))
            with suppress(RequestError):
                if len(self._places(render(turns), sight)) == others + count:
                    continue
            raise RequestError(
                f"The model's chat template has no place for a picture or a video in {role} messages. "
                "Send it in a user message."
            )

    def _places(self, text: str, sight: Sight) -> list[str]:
        """The slots that the template wrote for media, one for each."""
        slots = self.tokenizer.split(text, sight.inputs.slots())[1::2]
        return [slot for slot in slots if any(each in slot for each in sight.placeholders)]

    def _render(self, turns: Sequence[Turn], thinking: bool | None, tools: Any) -> str:
        messages = [
            {"role": turn.role, "content": self._content(turn), **self._protected(turn.fields)}
            for turn in turns
        ]
        if self.template is not None:
            text = self.template.render(messages, thinking, self._protected(tools))
            return self.tokenizer.with_marks_restored(text)
        if [turn.role for turn in turns] != ["user"] or self.sight is not None or thinking is not None:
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

    def _fill(self, text: str, sight: Sight, layouts: Sequence[Layout]) -> str:
        pieces = self.tokenizer.split(text, sight.inputs.slots())  # text and slots, by turns
        places = self._places(text, sight)
        wanted = [sight.inputs.placeholder(layout.outline.kind) for layout in layouts]
        if len(places) != len(wanted) or not all(map(str.__contains__, places, wanted)):
            raise RequestError(
                f"The model's chat template made room for {len(places)} of {len(layouts)} media, "
                "or for other kinds. Put them in user messages."
            )
        done = 0
        for index in range(1, len(pieces), 2):
            if done < len(layouts):
                slot = pieces[index]
                pieces[index] = sight.inputs.fill(slot, layouts[done].outline)
                done += wanted[done] in slot
        return "".join(pieces)

    def _encode(self, text: str, visual: int) -> list[int]:
        return self._fitting(self.tokenizer.encode(text, framed=self.template is None), visual)

    def _fitting(self, ids: list[int], visual: int) -> list[int]:
        if not ids:
            raise RequestError("The prompt is empty. Write something.")
        if len(ids) > self.context:
            share = f", {visual:,} of them for pictures and video" if visual else ""
            raise ContextError(
                f"The prompt takes {len(ids):,} tokens{share}, and the model's context holds "
                f"{self.context:,}. {self._cure(LESS_MEDIA if visual else 'Shorten it')}"
            )
        return ids

    def check_characters(self, count: int) -> None:
        if count > self.context * _MAX_CHARACTERS_PER_TOKEN:
            raise ContextError(
                f"The prompt has {count:,} characters, far more than the model's context of "
                f"{self.context:,} tokens holds. {self._cure('Shorten it')}"
            )

    def _cure(self, less: str) -> str:
        return (
            f"{less}. Or export with --target static and larger --context-buckets."
            if self.bucketed
            else f"{less}."
        )
