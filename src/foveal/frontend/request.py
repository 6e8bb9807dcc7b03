"""Turns a conversation or a plain prompt, with its settings, into a request that is ready to run."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from foveal.engine.constraints import Reasoning
from foveal.frontend.described_tools import described_format, with_tools_as_text
from foveal.frontend.parsing import AnswerFormat
from foveal.frontend.settings import RequestSettings, Tool
from foveal.frontend.tool_calls import Functions, call_format_of
from foveal.frontend.tool_grammars import call_grammar, without_unlisted_arguments
from foveal.frontend.validation import OptionError
from foveal.prompt.builder import PromptBuilder
from foveal.prompt.grammars import Grammar
from foveal.prompt.inputs import Prompt
from foveal.prompt.marks import (
    CHANNEL_END,
    CHANNEL_START,
    DELIMITED_RESULT_START,
    DELIMITED_START,
    THOUGHT_END,
    THOUGHT_START,
)
from foveal.prompt.messages import Turn
from foveal.prompt.template import ChatTemplate, TemplateOptions
from foveal.prompt.tokenizer import Tokenizer

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    settings: RequestSettings
    grammar: Grammar | None  # from the schema, or from the tools if the answer must be a call
    answer_format: AnswerFormat
    reasoning: Reasoning = field(default_factory=Reasoning)  # what may come before the grammar
    end_token_ids: Sequence[int] = ()  # they end this answer, even if the checkpoint does not list them

    def __post_init__(self) -> None:
        settings = self.settings
        if self.grammar and (settings.ignore_eos or settings.stop_token_ids):
            raise OptionError(
                "An answer under a schema or a forced tool call ends when it is complete. "
                "Leave ignore_eos and stop_token_ids out."
            )


def text_request(prompts: PromptBuilder, text: str | list[int], settings: RequestSettings) -> Request:
    """A request to continue a text or token ids, without the chat template."""
    return Request(prompts.raw(text), settings, settings.grammar, AnswerFormat(continues_text=True))


def chat_request(prompts: PromptBuilder, turns: Sequence[Turn], settings: RequestSettings) -> Request:
    template, tools = prompts.template, () if settings.tool_choice == "none" else settings.tools
    tokenizer = prompts.tokenizer
    functions, grammar = _callable_functions(tools, settings), settings.grammar
    call_format, template_tools = call_format_of(template, tokenizer), tools
    if call_format is None:
        callable_tools = [each for each in tools if each.function.name in functions]
        turns = with_tools_as_text(prompts, turns, callable_tools, settings)
        call_format, template_tools = described_format(callable_tools, settings), ()
        functions = {name: without_unlisted_arguments(each) for name, each in functions.items()}
    if functions and (grammar or settings.tool_choice != "auto"):
        grammar = call_grammar(functions, call_format, tokenizer, grammar)
        # Tags that are found by their text could also be quoted in the answer's JSON.
        call_format = call_format if call_format in ("delimited", "arguments") else "bare"
    if grammar and settings.continue_final_message:
        raise OptionError(
            "A schema or a forced tool call constrains the whole answer, so it cannot continue a message. "
            "Leave one of the two out.",
            "continue_final_message",
        )

    prompt = prompts.build(turns, settings, _template_options(template, template_tools, settings))
    prefill = turns[-1].text if settings.continue_final_message and not prompts.has_channel else ""
    in_reasoning = prompts.opens_reasoning(prompt) or prefill.rfind(THOUGHT_START) > prefill.rfind(
        THOUGHT_END
    )
    if not (template and template.switches) and settings.wants_thinking not in (None, in_reasoning):
        raise OptionError(
            f"The model's chat template has no switch for thinking, which is always "
            f"{'on' if in_reasoning else 'off'}. Leave that option out."
        )
    answer_format = AnswerFormat(
        starts_in_reasoning=in_reasoning,
        may_reason=prompts.has_channel
        or (template is not None and THOUGHT_END in template.source and not grammar),
        has_channel=prompts.has_channel,
        continues_text=settings.continue_final_message,
        call_format=call_format if tools else None,
        functions=functions,
    )
    waits = call_format == "delimited" and tokenizer.has_token(DELIMITED_RESULT_START)
    ends = [tokenizer.token_id(DELIMITED_RESULT_START)] if waits else []
    return Request(
        prompt, settings, grammar, answer_format, _reasoning(answer_format, settings, tokenizer), ends
    )


def _reasoning(answer_format: AnswerFormat, settings: RequestSettings, tokenizer: Tokenizer) -> Reasoning:
    if not answer_format.has_channel:
        return Reasoning(is_open=answer_format.starts_in_reasoning)
    return Reasoning(
        is_open=answer_format.starts_in_reasoning,
        start=tokenizer.token_id(CHANNEL_START) if settings.wants_thinking else None,
        end=tokenizer.token_id(CHANNEL_END),
        call=tokenizer.token_id(DELIMITED_START) if answer_format.call_format == "delimited" else None,
    )


def _callable_functions(tools: Sequence[Tool], settings: RequestSettings) -> Functions:
    functions = {each.function.name: each.function.parameters or _NO_ARGUMENTS for each in tools}
    choice = settings.tool_choice
    if choice in ("none", "auto"):
        return functions
    if settings.grammar:
        raise OptionError(
            "tool_choice forces a call, so the answer cannot also fit a schema or a response_format. "
            "Leave one of the two out.",
            "tool_choice",
        )
    if not isinstance(choice, Tool):
        if not functions:
            raise OptionError("tool_choice is required, but there are no tools. Add some.", "tool_choice")
        return functions
    if (name := choice.function.name) not in functions:
        raise OptionError(
            f"tool_choice names {name}, but the tools are: {', '.join(functions) or 'none':.200}.",
            "tool_choice",
        )
    return {name: functions[name]}


def _template_options(
    template: ChatTemplate | None, tools: Sequence[Tool], settings: RequestSettings
) -> TemplateOptions:
    if settings.preserve_thinking is not None and not (
        template and "preserve_thinking" in template.variables
    ):
        raise OptionError(
            "The model's chat template has no switch for keeping earlier reasoning. "
            "Leave preserve_thinking out."
        )
    return TemplateOptions(
        thinking=settings.wants_thinking,
        reasoning_effort=settings.reasoning_effort if settings.wants_thinking else None,
        preserve_thinking=settings.preserve_thinking,
        add_vision_id=settings.add_vision_id,
        tools=[each.model_dump(exclude_none=True) for each in tools] or None,
        continue_final_message=settings.continue_final_message,
    )
