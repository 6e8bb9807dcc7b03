"""The settings of one request."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PlainValidator,
    PositiveInt,
    field_validator,
)

from foveal.engine.repetition import Detection
from foveal.engine.sampling import Sampling
from foveal.errors import RequestError
from foveal.frontend.validation import OptionError, checked, stated
from foveal.options import DEFAULT_MAX_TOKENS, Options, ReasoningEffort
from foveal.prompt.grammars import Grammar, check_depth, of_schema
from foveal.prompt.inputs import Framing
from foveal.prompt.messages import Viewing

MAX_ANSWERS = 16
MAX_TOP_LOGPROBS = 20
MAX_LABELS = 1000
Label = Annotated[str, Field(min_length=1, max_length=1000)]
FunctionName = Annotated[str, Field(pattern=r"^[\w.-]+$", max_length=128)]


class MediaSettings(Framing):
    model_config = ConfigDict(frozen=True, extra="forbid")


class DocumentSettings(Viewing):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Function(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool | None = None

    @field_validator("parameters")
    @classmethod
    def _is_json(cls, parameters: dict[str, Any] | None) -> dict[str, Any] | None:
        check_depth(parameters, "A tool's schema")
        try:
            json.dumps(parameters, allow_nan=False)
        except TypeError as error:
            raise ValueError(f"a tool's schema must be JSON ({error})") from error
        return parameters


class Tool(BaseModel):
    """A tool, in OpenAI's form."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    type: Literal["function"]
    function: Function


class RequestSettings(Sampling, Viewing):
    """Everything about a request but its messages. `model_fields_set` holds what the caller chose."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_tokens: PositiveInt = DEFAULT_MAX_TOKENS
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] = 1
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = None  # None keeps content tags, and skips control tokens
    grammar: Annotated[Grammar | None, PlainValidator(of_schema), Field(alias="schema")] = None
    choice: Annotated[tuple[Label, ...], Field(min_length=1, max_length=MAX_LABELS)] = ()
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    no_repeat_ngram_size: NonNegativeInt = 0  # 0 is off
    repetition_detection: Detection = False
    draft: Annotated[str, Field(repr=False, min_length=0)] = ""  # the length check also checks its Unicode

    thinking: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    preserve_thinking: bool | None = None
    continue_final_message: bool = False
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True

    # Only the server offers these.
    logit_bias: Mapping[NonNegativeInt, float] = {}
    ignore_eos: bool = False
    add_vision_id: bool | None = None
    stop_token_ids: tuple[NonNegativeInt, ...] = ()

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """From the keyword arguments of `Model.generate`, the flags of a command or a line of a batch."""
        given = stated(options)
        if unknown := given.keys() - Options.__optional_keys__:
            raise RequestError(f"Wrong option: {min(map(str, unknown)):.80} is not a known name.")
        settings = checked(cls, given)
        settings.check()
        return settings

    def overridden_by(self, other: "RequestSettings") -> Self:
        settings = self.model_copy(update=other._chosen())
        settings.check()
        return settings

    def with_defaults(self, defaults: Mapping[str, object]) -> "RequestSettings":
        """Fill in what the caller left open from a checkpoint's sampling settings."""
        missing = {name: value for name, value in defaults.items() if name not in self.model_fields_set}
        self._check_thinking()
        return checked(RequestSettings, missing).model_copy(update=self._chosen())

    def check(self) -> None:
        """Refuse options that contradict each other, whatever the model is.

        The server does allow `stop` with a schema, as OpenAI does, since it returns no parsed value.
        """
        if self.stop and (self.grammar or self.tool_choice not in ("none", "auto")):
            raise OptionError(
                "Wrong option: a stop string could cut off what a schema or a forced tool call asks for. "
                "Give only one of the two.",
                "stop",
            )
        if self.choice and (self.grammar or self.tools or self.stop or self.continue_final_message):
            raise OptionError(
                "With choice, the whole answer is one of the labels. "
                "Leave out schema, tools, stop and continue_final_message.",
                "choice",
            )
        self._check_thinking()

    def _chosen(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}

    def _check_thinking(self) -> None:
        if self.thinking not in (None, self.wants_thinking):
            raise OptionError(
                f"The request turns thinking both on and off: thinking is {self.thinking}, and "
                f"reasoning_effort is {self.reasoning_effort}. Leave one out.",
                "reasoning_effort",
            )

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or self.top_logprobs > 0

    @property
    def wants_thinking(self) -> bool | None:
        return self.thinking if self.reasoning_effort is None else self.reasoning_effort != "none"

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else stop

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _by_name(cls, choice: Any) -> Any:
        if isinstance(choice, str) and choice not in ("none", "auto", "required"):
            return {"type": "function", "function": {"name": choice}}
        return choice
