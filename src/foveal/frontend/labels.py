"""Requests whose answer is one of a list of labels."""

from dataclasses import replace

from foveal.engine.constraints import Reasoning
from foveal.engine.token_index import TokenIndex
from foveal.frontend.request import Request
from foveal.frontend.settings import RequestSettings
from foveal.frontend.validation import OptionError
from foveal.prompt.builder import PromptBuilder
from foveal.prompt.grammars import of_choices
from foveal.prompt.marks import THOUGHT_END, THOUGHT_START


def with_label_grammar(settings: RequestSettings) -> RequestSettings:
    return (
        settings.model_copy(update={"grammar": of_choices(settings.choice)}) if settings.choice else settings
    )


def with_room_to_reason(request: Request, prompts: PromptBuilder) -> Request:
    """Lets a model that reasons first do so, even if its prompt has not opened the reasoning."""
    template, tokenizer = prompts.template, prompts.tokenizer
    if (
        not request.settings.choice
        or request.reasoning != Reasoning()
        or request.settings.wants_thinking is False
        or not (template and THOUGHT_END in template.source and tokenizer.has_token(THOUGHT_START))
    ):
        return request
    return replace(
        request,
        reasoning=Reasoning(start=tokenizer.token_id(THOUGHT_START)),
        answer_format=replace(request.answer_format, may_reason=True),
    )


def check_labels(request: Request, index: TokenIndex, room: int) -> None:
    """`room` is the number of tokens that the context has left for the answer."""
    for label in request.settings.choice:
        if not index.of_byte.keys() >= set(label.encode()):
            raise OptionError(
                f"The label {label!r:.40} has a character that this model's tokenizer lacks. Remove it.",
                "choice",
            )
        if (tokens := len(index.spell(label)) + 1) > room:
            raise OptionError(
                f"The label {label!r:.40} takes {tokens:,} tokens with its end token, and the context has "
                f"room for {room:,} after the prompt. Shorten the label or the prompt.",
                "choice",
            )
