"""Tools for a model whose chat template has none, or writes calls in a format that Foveal cannot read.

The tools, earlier calls and their results all become text in ordinary system, user and assistant messages.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace

from foveal.errors import RequestError
from foveal.frontend.settings import RequestSettings, Tool
from foveal.frontend.tool_calls import CallFormat
from foveal.prompt.builder import PromptBuilder
from foveal.prompt.marks import CALL_END, CALL_START, RESULT_END, RESULT_START
from foveal.prompt.messages import Attachment, Turn, checked_text, with_one_system_turn
from foveal.prompt.rendering import check_can_continue
from foveal.prompt.tokenizer import Tokenizer

_CALL = '{"name": <the name of the function>, "arguments": <its arguments as a JSON object>}'
_ONLY_ARGUMENTS = "Reply with a JSON object that fits this schema:"
_MUST_CALL = f"Reply with one call, in this form:\n{_CALL}"
_CALL_OR_SCHEMA = f"If you need a function, reply in this form:\n{_CALL}\nOtherwise give the answer itself."
_MAY_CALL = (
    f"If you need a function, call it in this form:\n{CALL_START}\n{_CALL}\n{CALL_END}\n"
    "Otherwise answer the user in plain words."
)


def described_format(tools: Sequence[Tool], settings: RequestSettings) -> CallFormat:
    """If only one function can be called, and must be, the model writes just its arguments.

    A small model that has to write the name too goes on to copy the description into the arguments.
    """
    return "arguments" if len(tools) == 1 and settings.tool_choice != "auto" else "tagged"


def with_tools_as_text(
    prompts: PromptBuilder, turns: Sequence[Turn], tools: Sequence[Tool], settings: RequestSettings
) -> list[Turn]:
    """The same conversation, with nothing in it that needs a chat template's support for tools."""
    if settings.continue_final_message and "tool_calls" in turns[-1].fields:
        check_can_continue(turns[-1])  # its calls would be text below, and then pass
    plain = _with_calls_as_text(turns, prompts.tokenizer)
    if not tools:
        return plain
    description = _description(tools, settings, prompts.tokenizer)
    if prompts.takes_system_message():
        return with_one_system_turn([*plain, Turn("system", (description,))])
    first = next((at for at, turn in enumerate(plain) if turn.role == "user"), None)
    if first is None:
        return [Turn("user", (description,)), *plain]
    plain[first] = replace(plain[first], parts=_joined([f"{description}\n", *plain[first].parts]))
    return plain


def _description(tools: Sequence[Tool], settings: RequestSettings, tokenizer: Tokenizer) -> str:
    if described_format(tools, settings) == "arguments":
        function = tools[0].function
        purpose = tokenizer.with_tags_as_text(checked_text(function.description or function.name))
        return f"{purpose}\n{_ONLY_ARGUMENTS}\n{_as_json(function.parameters or {}, tokenizer)}"
    functions = (each.function.model_dump(exclude_none=True, exclude={"strict"}) for each in tools)
    if settings.tool_choice != "auto":
        instruction = _MUST_CALL
    else:
        instruction = _CALL_OR_SCHEMA if settings.grammar else _MAY_CALL
    lines = [_as_json(each, tokenizer) for each in functions]
    return "\n".join(["You can call these functions:", *lines, "", instruction])


def _with_calls_as_text(turns: Sequence[Turn], tokenizer: Tokenizer) -> list[Turn]:
    """Results and the user message after them make one turn, since many templates need roles to alternate."""
    plain: list[Turn] = []
    follows_result = False
    for turn in turns:
        is_result = turn.role == "tool"
        if is_result:
            turn = _result_as_text(turn, tokenizer)
        elif "tool_calls" in turn.fields:
            turn = _calls_as_text(turn, tokenizer)
        if turn.role == "user" and (is_result or follows_result) and plain and plain[-1].role == "user":
            turn = replace(turn, parts=_joined([*plain.pop().parts, *turn.parts]))
        plain.append(turn)
        follows_result = is_result
    return plain


def _calls_as_text(turn: Turn, tokenizer: Tokenizer) -> Turn:
    fields = dict(turn.fields)
    calls = [_as_json(each["function"], tokenizer) for each in fields.pop("tool_calls")]
    written = [f"{CALL_START}\n{each}\n{CALL_END}" for each in calls]
    return Turn(turn.role, _joined([*turn.parts, *written]), fields)


def _result_as_text(turn: Turn, tokenizer: Tokenizer) -> Turn:
    parts = [tokenizer.with_tags_as_text(each) if isinstance(each, str) else each for each in turn.parts]
    return Turn("user", _joined([RESULT_START, *parts, RESULT_END]))


def _as_json(value: object, tokenizer: Tokenizer) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"The arguments of a tool call are not JSON: {error}.") from error
    return tokenizer.with_tags_as_text(checked_text(text))


def _joined(parts: Iterable[str | Attachment]) -> tuple[str | Attachment, ...]:
    """Texts that follow each other become the lines of one text, since some templates show only the first."""
    joined: list[str | Attachment] = []
    for part in parts:
        if isinstance(part, str) and part and joined and isinstance(joined[-1], str):
            joined[-1] += f"\n{part}"
        elif part != "":
            joined.append(part)
    return tuple(joined)
