"""Translates the fields of a request's body, with their many spellings, into the front end's settings."""

from collections.abc import Sequence
from typing import Any

from foveal.frontend.settings import RequestSettings
from foveal.frontend.validation import checked, stated
from foveal.prompt import grammars
from foveal.prompt.grammars import Grammar
from foveal.prompt.inputs import Framing
from foveal.prompt.messages import checked_text
from foveal.prompt.template import THINKING
from foveal.server import protocol
from foveal.server.errors import Refusal

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_SAME_NAMES = {
    "n",
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "ignore_eos",
    "stop_token_ids",
    "include_stop_str_in_output",
    "skip_special_tokens",
}
_SAME_IN_CHAT = {
    "logprobs",
    "top_logprobs",
    "parallel_tool_calls",
    "reasoning_effort",
    "continue_final_message",
    "add_vision_id",
}


def chat_settings(body: protocol.Chat, framing: Framing, context: int) -> RequestSettings:
    options = _shared(body, context, context) | framing.model_dump() | body.model_dump(include=_SAME_IN_CHAT)
    options |= _tool_options(body)
    for key, value in body.chat_template_kwargs.items():
        name, value = _template_option(key, value)
        if options.get(name) not in (None, value):
            raise Refusal(
                f"The request sets {name} both to {options[name]!r} and to {value!r:.40}. Keep one.",
                param="chat_template_kwargs",
            )
        options[name] = value
    return checked(RequestSettings, stated(options))


def completion_settings(body: protocol.Completion, context: int) -> RequestSettings:
    logprobs = {"logprobs": body.logprobs is not None, "top_logprobs": body.logprobs}
    return checked(RequestSettings, stated(_shared(body, _COMPLETION_TOKENS, context) | logprobs))


def _shared(body: protocol.Generation, default_tokens: int, context: int) -> dict[str, Any]:
    limits = (body.max_completion_tokens, body.max_tokens, default_tokens)
    limit = next(each for each in limits if each is not None)
    return body.model_dump(include=_SAME_NAMES) | {
        "max_tokens": context if limit < 0 else limit,
        "top_k": body.top_k and max(body.top_k, 0),
        "seed": None if body.seed is None or body.seed == -1 else body.seed % (1 << 64),
        "stop": body.stop or None,
        "no_repeat_ngram_size": body.no_repeat_ngram_size or max(body.vllm_xargs.no_repeat_ngram_size, 0),
        "repetition_detection": body.repetition_detection,
        "draft": body.prediction and body.prediction.text,
        "schema": _grammar(body),
    }


def _tool_options(body: protocol.Chat) -> dict[str, Any]:
    """With allowed_tools, the model is told only of those, so that it does not try to call another."""
    if not isinstance(body.tool_choice, protocol.AllowedChoice):
        return body.model_dump(include={"tools", "tool_choice"})
    allowed = body.tool_choice.allowed_tools
    names = {each.function.name for each in allowed.tools}
    if unknown := names - {each.function.name for each in body.tools}:
        raise Refusal(f"allowed_tools names {min(unknown)}, which is not in tools.", param="tool_choice")
    tools = [each.model_dump() for each in body.tools if each.function.name in names]
    return {"tools": tools, "tool_choice": allowed.mode}


def _template_option(name: str, value: object) -> tuple[str, object]:
    """The setting that an entry of chat_template_kwargs stands for, and its value."""
    if name in THINKING and isinstance(value, bool):
        return "thinking", value == THINKING[name]
    if (name, type(value)) in (
        ("preserve_thinking", bool),
        ("add_vision_id", bool),
        ("reasoning_effort", str),
    ):
        return name, value
    raise Refusal(
        f"chat_template_kwargs cannot have {name:.40}={value!r:.40}. It takes a reasoning_effort, and true "
        f"or false for {', '.join(THINKING)}, preserve_thinking and add_vision_id.",
        param="chat_template_kwargs",
    )


def _grammar(body: protocol.Generation) -> Grammar | None:
    form, own = body.response_format, body.structured_outputs
    if form.type == "json_schema" and form.json_schema is None and form.body is None:
        raise Refusal("response_format of type json_schema needs json_schema.", param="response_format")
    schemas: Sequence[Any] = [
        form.json_schema.body
        if form.json_schema
        else form.body or ({"type": "object"} if form.type != "text" else None),
        {"type": "object"} if own.json_object else own.body,
        body.guided_json,
    ]
    asked = [grammars.of_schema(each) for each in schemas if each is not None]
    asked += [
        grammars.of_pattern(checked_text(each)) for each in (own.regex, body.guided_regex) if each is not None
    ]
    asked += [grammars.of_choices(each) for each in (own.choice, body.guided_choice) if each]
    if len(asked) > 1:
        raise Refusal(
            "The request constrains its answer in two ways, such as with both a schema and a list of "
            "choices. Keep one.",
            param="response_format",
        )
    return asked[0] if asked else None
