"""A request to /v1/responses, and the chat request that asks for the same."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from foveal.frontend.settings import MAX_TOP_LOGPROBS
from foveal.frontend.validation import stated
from foveal.media.files import as_data_url
from foveal.options import ReasoningEffort
from foveal.prompt.messages import check_not_audio
from foveal.server import protocol
from foveal.server.errors import Refusal
from foveal.server.protocol import MOST_PARTS, Loose, Schema, Strict

Fields = dict[str, Any]

_SEND_HISTORY = "Send the whole conversation in input, with the output of earlier responses"
_STORED = {
    "previous_response_id": _SEND_HISTORY,
    "conversation": _SEND_HISTORY,
    "prompt": "Send the prompt's text as instructions",
    "background": "Leave it out, and wait for the response or stream it",
}
# These mean the same in a chat request, which also checks their values.
_AS_IN_CHAT = {
    *("stream", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "repetition_detection"),
    *("skip_special_tokens", "parallel_tool_calls", "chat_template_kwargs"),
    *("mm_processor_kwargs", "media_io_kwargs"),
}


def _not_stored(name: str, advice: str, param: str) -> Refusal:
    return Refusal(f"This server stores nothing, so it cannot use {name}. {advice}.", param=param)


class TextPart(Loose):
    type: Literal["input_text", "output_text"]
    text: str

    def for_chat(self) -> Fields:
        return {"type": "text", "text": self.text}


class ImagePart(protocol.Sized):
    type: Literal["input_image"]
    image_url: str
    detail: protocol.LinkDetail = "auto"

    def for_chat(self) -> Fields:
        link = {"url": self.image_url, "detail": self.detail}
        return {"type": "image_url", "image_url": link, **self.pixel_limits}


class FilePart(protocol.Part):
    type: Literal["input_file"]
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None
    detail: protocol.LinkDetail = "auto"

    def for_chat(self) -> Fields:
        if (self.file_data is None) == (self.file_url is None):
            raise Refusal("An input_file needs either file_data or file_url.", param="input")
        if self.file_data is not None and self.detail == "auto":
            return {"type": "file", "file": {"file_data": self.file_data, "filename": self.filename}}
        url = self.file_url if self.file_data is None else as_data_url(self.file_data)
        if url and self.file_data is not None and self.filename:  # so that messages can name the file
            url = url.replace(";base64,", f";name={quote(self.filename, errors='replace')};base64,", 1)
        return {"type": "image_url", "image_url": {"url": url, "detail": self.detail}}


def _as_parts(content: Any) -> Any:
    for part in content if isinstance(content, list) else ():
        check_not_audio(part)
        if isinstance(part, dict) and part.get("file_id"):
            raise _not_stored("a file_id", "Send the file itself, as a data URL", "input")
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


Parts = Annotated[
    list[Annotated[TextPart | ImagePart | FilePart, Field(discriminator="type")]],
    Field(max_length=MOST_PARTS),
    BeforeValidator(_as_parts),
]


class MessageItem(Loose):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class CallItem(Loose):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(Loose):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: Parts


class ReasoningText(Loose):
    text: str


class ReasoningItem(Loose):
    type: Literal["reasoning"]
    content: Sequence[ReasoningText] = ()
    summary: Sequence[ReasoningText] = ()


Item = MessageItem | CallItem | ResultItem | ReasoningItem


def _as_items(given: Any) -> Any:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return [_with_type(each) for each in items] if isinstance(items, list) else items


def _with_type(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    if kind == "item_reference":
        raise _not_stored("an item_reference", _SEND_HISTORY, "input")
    return item | {"type": kind}


class FunctionTool(protocol.Function):
    type: Literal["function"] = "function"
    defer_loading: Literal[False] = Field(False, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, given: Any) -> Any:
        if isinstance(given, dict) and (kind := given.get("type", "function")) != "function":
            raise Refusal(
                f"This server has no built-in tools, so it cannot use one of type {kind!r:.40}. "
                "Send only tools of type function.",
                param="tools",
            )
        return given

    def for_chat(self) -> Fields:
        function = self.model_dump(exclude={"type"}, exclude_none=True)
        return {"type": "function", "function": function}


class AllowedTools(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[FunctionTool], Field(max_length=protocol.MOST_TOOLS)]

    def for_chat(self) -> Fields:
        allowed = {"mode": self.mode, "tools": [each.for_chat() for each in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}


class TextFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    description: str | None = None
    strict: bool | None = None
    body: Schema | None = Field(None, alias="schema")

    def for_chat(self) -> Fields:
        if (self.type == "json_schema") != (self.body is not None):
            raise Refusal(
                "text.format takes a schema if, and only if, its type is json_schema.", param="text"
            )
        return {"type": self.type, "json_schema": None if self.body is None else {"schema": self.body}}


class TextOptions(Strict):
    format: TextFormat = TextFormat()
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Strict):
    effort: ReasoningEffort | None = None
    # The whole reasoning is returned, whatever summary is asked for.
    summary: Any = None
    generate_summary: Any = None
    context: Literal["auto"] = "auto"


class Responses(protocol.Request):
    input: Annotated[
        list[Annotated[Item, Field(discriminator="type")]],
        Field(min_length=1, max_length=MOST_PARTS),
        BeforeValidator(_as_items),
    ]
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: list[FunctionTool] = Field([], max_length=protocol.MOST_TOOLS)
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[AllowedTools | FunctionTool, Field(discriminator="type")]
    ) = "auto"
    include: Sequence[str] = ()
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    as_in_chat: Fields = Field({})  # filled from the body's other fields
    # No answer depends on these. Input is never truncated, and max_tool_calls is for built-in tools.
    stream_options: protocol.StreamOptions = protocol.StreamOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    max_tool_calls: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _sorted_out(cls, given: Fields) -> Fields:
        if "messages" in given:
            raise Refusal("This route takes input. Send messages to /v1/chat/completions.", param="messages")
        for name, advice in _STORED.items():
            if given.get(name):
                raise _not_stored(name, advice, name)
        own = {name: each for name, each in given.items() if name not in {*_AS_IN_CHAT, *_STORED}}
        return own | {"as_in_chat": stated({name: given.get(name) for name in _AS_IN_CHAT})}

    def as_chat(self) -> protocol.Chat:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = self.tool_choice
        fields = {
            "messages": [*system, *_messages(self.input)],
            "max_completion_tokens": self.max_output_tokens,
            "response_format": self.text.format.for_chat(),
            "reasoning_effort": self.reasoning.effort,
            "tools": [each.for_chat() for each in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.for_chat(),
            "logprobs": "message.output_text.logprobs" in self.include or self.top_logprobs > 0,
            "top_logprobs": self.top_logprobs,
        }
        return protocol.validated(protocol.Chat, fields | self.as_in_chat)


def _messages(items: Sequence[Item]) -> list[Fields]:
    """An answer's reasoning, text and calls are separate items, and together make one assistant message."""
    messages: list[Fields] = []
    for item in items:
        if isinstance(item, ResultItem):
            content = [each.for_chat() for each in item.output]
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content or ""})
        elif isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": [each.for_chat() for each in item.content]})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "reasoning": "", "tool_calls": []})
            _add_to_answer(messages[-1], item)
    return messages


def _add_to_answer(answer: Fields, item: MessageItem | CallItem | ReasoningItem) -> None:
    if isinstance(item, MessageItem):
        answer["content"] += [each.for_chat() for each in item.content]
    elif isinstance(item, CallItem):
        function = {"name": item.name, "arguments": item.arguments}
        answer["tool_calls"].append({"id": item.call_id, "function": function})
    else:
        answer["reasoning"] += "\n\n".join(each.text for each in item.content or item.summary)
