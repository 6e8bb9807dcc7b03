"""Builds a prompt from a conversation: the chat template, then each medium's layout, then the tokenizer."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from foveal.errors import ContextError, RequestError
from foveal.progress import log
from foveal.prompt.boxes import Box, Canvas
from foveal.prompt.detokenizer import Detokenizer, last_character
from foveal.prompt.inputs import Framing, Inputs, Layout, Positions, Prompt, Span, running_positions
from foveal.prompt.marks import (
    CHANNEL_END,
    CHANNEL_NAME,
    CHANNEL_START,
    MARKS,
    THOUGHT_END,
    THOUGHT_START,
    TOKEN_MARKS,
)
from foveal.prompt.messages import Attachment, Turn, checked_text
from foveal.prompt.rendering import Renderer, has_channel, media_slots
from foveal.prompt.template import DEFAULT_OPTIONS, ChatTemplate, TemplateOptions
from foveal.prompt.tokenizer import Tokenizer
from foveal.prompt.vision_inputs import VisionInputs, required

# Far more than any text that fits, and little enough to tokenise in a moment.
_MAX_CHARACTERS_PER_TOKEN = 64
LESS_MEDIA = (
    "Send fewer images, pages or frames, or use --detail low, --max-pixels, --pages, --fps or --max-frames"
)


@dataclass(frozen=True)
class PromptBuilder:
    tokenizer: Tokenizer
    template: ChatTemplate | None  # None for a base model, which continues plain text
    vision: VisionInputs | None  # None for a text-only model
    context: int
    rope_steps: Sequence[int] = ()
    bucketed: bool = False  # the largest bucket limits the context, and the model's own is longer
    marks_history: bool = False  # it finds where later turns will part from a prompt, for snapshots of state

    @property
    def seen_inputs(self) -> Inputs | None:
        """The family's preprocessing, or None if the model has no vision encoder."""
        return self.vision.inputs if self.vision and self.vision.sees else None

    @property
    def has_channel(self) -> bool:
        return has_channel(self.template, self.tokenizer)

    def takes_system_message(self) -> bool:
        return Renderer(self.tokenizer, self.template, self.vision, DEFAULT_OPTIONS).takes_system_message()

    def build(
        self, turns: Sequence[Turn], framing: Framing, options: TemplateOptions = DEFAULT_OPTIONS
    ) -> Prompt:
        self.check_characters(
            sum(len(each) for turn in turns for each in turn.parts if isinstance(each, str))
        )
        if options.add_vision_id and not (self.template and "add_vision_id" in self.template.variables):
            turns = _with_numbered_media(turns)
        renderer = Renderer(self.tokenizer, self.template, self.vision, options)
        text, turns = renderer.render(turns)
        self.check_characters(len(self.tokenizer.unmarked(text)))  # tools, and very many turns, count too
        layouts = [self.lay_out(each, framing) for turn in turns for each in turn.attachments]
        prompt = self.of_text(text, layouts)
        return self._with_history(prompt, renderer, turns) if self.marks_history else prompt

    def _with_history(self, prompt: Prompt, renderer: Renderer, turns: Sequence[Turn]) -> Prompt:
        """Add the places where the prompts of later turns will part from this one."""
        ids, ending = prompt.token_ids, renderer.ending_left_out_later(turns)
        length = _length_before(ending, ids)
        if turns[-1].role != "tool":
            return replace(prompt, history_length=length)
        length = length or _length_before(renderer.ending_left_out_after_result(turns), ids)
        prompt = replace(prompt, history_length=length)

        asked = turns[: max((at + 1 for at, turn in enumerate(turns) if turn.role == "user"), default=0)]
        has_reasoned = any("reasoning_content" in turn.fields for turn in turns[len(asked) :])
        if not asked or not (has_reasoned or _length_before(ending, ids)):
            return prompt
        media = [span.layout for span in prompt.spans[: sum(len(turn.attachments) for turn in asked)]]
        shared = self.of_text(renderer.render(asked)[0], media).token_ids[: -len(ending) or None]
        return replace(prompt, question_length=len(shared)) if ids[: len(shared)] == shared else prompt

    def of_text(self, text: str, layouts: Sequence[Layout]) -> Prompt:
        """`text` has a slot for each medium, and what a user typed in it is protected."""
        if self.vision is None:
            return self._prompt(self._encode(text, visual=0))

        self.check_visual(visual := sum(layout.tokens for layout in layouts))
        ids = self._encode(self._fill(text, self.vision, layouts), visual)
        rows = np.flatnonzero(
            np.isin(ids, [self.tokenizer.token_id(each) for each in self.vision.placeholders])
        )
        ends = np.cumsum([layout.tokens for layout in layouts])
        spans = [Span(each, rows[end - each.tokens : end]) for each, end in zip(layouts, ends, strict=True)]
        return self._prompt(ids, spans)

    def raw(self, prompt: str | list[int], *, framed: bool = True) -> Prompt:
        """A prompt without the chat template. Its control tokens count, but media placeholders stay text.

        `framed` adds what the tokenizer puts around a text, such as a BOS token.
        """
        places = self.vision.placeholders if self.vision else set()
        if isinstance(prompt, str):
            self.check_characters(len(prompt))
            prompt = self.tokenizer.encode(
                self.tokenizer.as_text(checked_text(prompt), places), framed=framed
            )
        elif not set(prompt).isdisjoint(map(self.tokenizer.token_id, places)):
            raise RequestError(
                "The prompt has an image or video placeholder token, but no image or video to fill it. "
                "Leave the token out."
            )
        return self._prompt(self._fitting(prompt, visual=0))

    def _prompt(self, ids: list[int], spans: Sequence[Span] = ()) -> Prompt:
        rope_choice = bisect_left(self.rope_steps, len(ids))
        return Prompt(ids, self.positions(len(ids), spans), spans, rope_choice)

    def positions(self, count: int, spans: Sequence[Span] = ()) -> Positions:
        return self.vision.inputs.positions(count, spans) if self.vision else running_positions(count)

    def room_after(self, prompt: Prompt) -> int:
        return self.context - len(prompt.token_ids) + 1  # the last token is never fed back

    def lay_out(self, attachment: Attachment, framing: Framing) -> Layout:
        own = {"detail": attachment.detail} if attachment.detail else {}
        return required(self.vision).lay_out(
            attachment.medium, framing.model_copy(update={**own, **attachment.pixel_limits})
        )

    def check_visual(self, tokens: int) -> None:
        """Refuse too many visual tokens before the prompt is written out, which is slow for a long video."""
        if tokens > self.context:
            raise ContextError(
                f"The prompt takes over {tokens:,} tokens, {tokens:,} of them for images and video, "
                f"and the model's context holds {self.context:,}. {self._advice(LESS_MEDIA)}"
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
        continues_text: bool = False,
    ) -> Detokenizer:
        """The special tokens in `shown` are never skipped. With `continues_text`, no space is trimmed."""
        kept = {*shown} if skip_special_tokens else {*shown, *MARKS, *self.tokenizer.content_tags}
        special = {} if skip_special_tokens is False else self.tokenizer.special_tokens
        hidden = {id_: token for id_, token in special.items() if token not in kept}
        decode = partial(self.tokenizer.decode_without, hidden)
        ending = last_character(prompt.token_ids, decode)
        continues = (
            continues_text or self.template is None or (self.vision and not self.vision.inputs.trims_answer)
        )
        return Detokenizer(
            decode,
            stop,
            stop_token_ids=stop_token_ids,
            include_stop=include_stop,
            hidden=hidden,
            after=ending if continues else (),
            # A template that ends in "Assistant:" leaves the separating space to the model.
            trim=not continues and not decode(ending)[-1:].isspace(),
            located={self.tokenizer.token_id(tag) for tag in TOKEN_MARKS if self.tokenizer.has_token(tag)},
        )

    def opens_reasoning(self, prompt: Prompt) -> bool:
        """Whether the prompt ends with the tag that starts the model's reasoning."""
        ids = prompt.token_ids[-12:]
        ending = self.tokenizer.decode(ids, controls=True).rstrip()
        if self.has_channel:
            return self.tokenizer.token_id(CHANNEL_START) in ids and ending.endswith(
                CHANNEL_START + CHANNEL_NAME
            )
        return self.template is not None and ending.endswith(THOUGHT_START)

    def penalised(self, prompt: Prompt) -> Sequence[int]:
        return prompt.token_ids if self.vision is None or self.vision.inputs.penalises_prompt else ()

    def boxes(self, prompt: Prompt, answer: Sequence[int], *, has_reasoning: bool = False) -> tuple[Box, ...]:
        """The boxes that an answer names, without the drafts in its reasoning.

        No format says which image they are in, so this takes the last.
        """
        pictures = [
            (at, span.layout) for at, span in enumerate(prompt.spans) if span.layout.outline.kind == "image"
        ]
        if not pictures or self.vision is None:
            return ()
        medium, layout = pictures[-1]
        if (space := self.vision.inputs.box_space(layout.outline)) is None:
            return ()
        text = self.tokenizer.decode(answer, controls=True)
        content = (
            text.partition(CHANNEL_END if self.has_channel else THOUGHT_END)[2] if has_reasoning else text
        )
        boxes = Canvas(medium, layout.size or space, space).boxes(content)
        if boxes and layout.size is None:
            log.warning(
                "The answer's boxes are left out, because the encoded image does not record its size. "
                "Encode it again."
            )
            return ()
        return boxes

    def _fill(self, text: str, vision: VisionInputs, layouts: Sequence[Layout]) -> str:
        pieces = self.tokenizer.split(text, vision.inputs.slots())  # text and slots, by turns
        places = media_slots(text, self.tokenizer, vision)
        wanted = [vision.inputs.marker(layout.outline.kind) for layout in layouts]
        if len(places) != len(wanted) or not all(map(str.__contains__, places, wanted)):
            raise RequestError(
                f"The model's chat template wrote placeholders for {len(places)} of {len(layouts)} images "
                "and videos, or placeholders of the wrong kind. Put them in user messages."
            )
        done = 0
        for index in range(1, len(pieces), 2):
            if done < len(layouts):
                slot = pieces[index]
                pieces[index] = vision.inputs.fill(slot, layouts[done].outline)
                done += wanted[done] in slot
        return "".join(pieces)

    def _encode(self, text: str, visual: int) -> list[int]:
        return self._fitting(self.tokenizer.encode(text, framed=self.template is None), visual)

    def _fitting(self, ids: list[int], visual: int) -> list[int]:
        if not ids:
            raise RequestError("The prompt is empty. Write something.")
        if len(ids) > self.context:
            share = f", {visual:,} of them for images and video" if visual else ""
            raise ContextError(
                f"The prompt takes {len(ids):,} tokens{share}, and the model's context holds "
                f"{self.context:,}. {self._advice(LESS_MEDIA if visual else 'Shorten it')}"
            )
        return ids

    def check_characters(self, count: int) -> None:
        if count > self.context * _MAX_CHARACTERS_PER_TOKEN:
            raise ContextError(
                f"The prompt has {count:,} characters, far more than the model's context of "
                f"{self.context:,} tokens holds. {self._advice('Shorten it')}"
            )

    def _advice(self, less: str) -> str:
        return (
            f"{less}. Or export with --target static and larger --context-buckets."
            if self.bucketed
            else f"{less}."
        )


def _with_numbered_media(turns: Sequence[Turn]) -> list[Turn]:
    """Write the labels of add_vision_id, for a template that does not know that option."""
    numbered, counts = [], Counter[str]()
    for turn in turns:
        parts: list[str | Attachment] = []
        for part in turn.parts:
            if isinstance(part, Attachment):
                name = "Video" if part.kind == "video" else "Picture"
                counts[name] += 1
                parts.append(f"{name} {counts[name]}: ")
            parts.append(part)
        numbered.append(replace(turn, parts=tuple(parts)))
    return numbered


def _length_before(ending: list[int], ids: list[int]) -> int | None:
    """None if `ending` is empty, or `ids` do not end with it."""
    return len(ids) - len(ending) if ending and ids[-len(ending) :] == ending else None
