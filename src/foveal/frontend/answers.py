"""What a caller gets back."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from foveal.prompt.boxes import Box

FinishReason = Literal["stop", "length", "repetition", "tool_calls"]
CUT = ("length", "repetition")  # the reasons for which an answer is incomplete
ToolCall = dict[str, Any]  # in OpenAI's form: an id, a type, and a function with its name and JSON arguments


@dataclass(frozen=True)
class Timings:
    """How long a request took. Times are in seconds."""

    load_s: float  # finding, compiling if needed, and loading the model
    first_token_s: float  # from the call to the first token, including the decoding of media
    decode_tokens_per_s: float  # over the tokens after the first; 0 if there are none


@dataclass(frozen=True)
class Logprob:
    """A token with the model's own log-probability for it, before any penalty, temperature or schema."""

    token: str
    token_id: int
    logprob: float
    bytes: bytes  # a token can hold part of a character, which `token` cannot show
    top_logprobs: tuple["Logprob", ...] = ()  # the likeliest tokens at this position, best first


@dataclass(frozen=True)
class Delta:
    """The new part of one streamed answer since its previous `Delta`."""

    index: int  # which of the `n` answers
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    finish_reason: FinishReason | None = None  # set in the answer's last delta


@dataclass(frozen=True)
class Answer:
    """The model's answer to one request, with its token counts and timings."""

    text: str  # all that the model wrote, with its reasoning and tool calls; with `choice`, only the label
    token_ids: list[int]  # with the token that ended the answer, if one did
    prompt_tokens: int
    finish_reason: FinishReason
    timings: Timings
    cached_tokens: int  # prompt tokens that came from the prefix cache
    boxes: tuple[Box, ...] = ()
    # Under a schema: the JSON's value, or the pydantic model's instance. None if it was cut.
    parsed: Any = None
    warnings: tuple[str, ...] = ()  # about the media, such as a damaged frame or a missing font
    content: str = ""  # the text without the reasoning and the tool calls
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[Logprob, ...] = ()  # one for each token, if they were asked for
    alternatives: tuple["Answer", ...] = ()  # the other answers, if `n` was above 1
    # With a draft: how many guessed tokens were right, each of which saved a step, and how many were wrong.
    accepted_draft_tokens: int = 0
    rejected_draft_tokens: int = 0
    # With `choice`: each label's probability, in the order given. They add up to 1.
    choices: dict[str, float] = field(default_factory=dict)
    times: tuple[tuple[float, ...], ...] = ()  # for each video, the seconds of the frames that were seen

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases' pickles lack these fields."""
        vars(self).update({"content": state["text"], "choices": {}} | state)

    @property
    def message(self) -> dict[str, Any]:
        """The answer as an assistant message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = list(self.tool_calls)
        return message


def answer_fields(answer: Answer) -> dict[str, Any]:
    """The answer as `foveal run --json` prints it, and as a batch stores it."""
    fields = {
        "text": answer.text,
        "token_ids": answer.token_ids,
        "prompt_tokens": answer.prompt_tokens,
        "finish_reason": answer.finish_reason,
        "timings": asdict(answer.timings),
    }
    if answer.content != answer.text:
        fields["content"] = answer.content
    unless_empty = {
        "choices": answer.choices,
        "reasoning": answer.reasoning,
        "tool_calls": answer.tool_calls,
        "logprobs": [_logprob_fields(each) for each in answer.logprobs],
        "boxes": [asdict(each) for each in answer.boxes],
        "times": [list(each) for each in answer.times],
        "warnings": answer.warnings,
        "accepted_draft_tokens": answer.accepted_draft_tokens,
        "rejected_draft_tokens": answer.rejected_draft_tokens,
        "alternatives": [answer_fields(each) for each in answer.alternatives],
    }
    return fields | {name: value for name, value in unless_empty.items() if value}


def _logprob_fields(logprob: Logprob) -> dict[str, Any]:
    fields = {
        "token": logprob.token,
        "token_id": logprob.token_id,
        "logprob": logprob.logprob,
        "bytes": list(logprob.bytes),
    }
    top = [_logprob_fields(each) for each in logprob.top_logprobs]
    return fields | ({"top_logprobs": top} if top else {})
