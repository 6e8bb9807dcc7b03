"""Checks the values that callers pass."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    PositiveInt,
    StrictBool,
    ValidationError,
    field_validator,
    model_validator,
)

from foveal.engine.sampling import Sampling
from foveal.errors import RequestError, explain
from foveal.options import DEFAULT_MAX_BATCH, DEFAULT_MAX_TOKENS, Detail, Precision, Target
from foveal.prompt.grammars import Grammar, of_schema
from foveal.prompt.inputs import Framing
from foveal.prompt.messages import Viewing

Settings = TypeVar("Settings", bound=BaseModel)
Item = TypeVar("Item")


class MediaSettings(Framing):
    model_config = ConfigDict(extra="forbid")


class EncodeSettings(Viewing):
    model_config = ConfigDict(extra="forbid")


class RequestSettings(Sampling, Viewing):
    model_config = ConfigDict(extra="forbid")

    max_tokens: PositiveInt = DEFAULT_MAX_TOKENS
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = None  # None keeps content tags, and skips control tokens
    thinking: bool | None = None
    grammar: Annotated[Grammar | None, PlainValidator(of_schema), Field(alias="schema")] = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _whole_under_a_schema(self) -> Self:
        if self.grammar and self.stop:
            raise ValueError("a stop string could cut what a schema asks for; give only one of the two")
        return self


class LoadSettings(BaseModel):
    precision: Precision | None = None
    threads: Annotated[int, Field(gt=0, le=1024)] | None = None
    max_batch: Annotated[int, Field(gt=0, le=1024)] = DEFAULT_MAX_BATCH
    cache_mb: Annotated[int, Field(ge=0)]
    prompt_lookup: StrictBool | None = None
    hico: StrictBool | None = None


class IndexSettings(BaseModel):
    compact: StrictBool | None
    detail: Detail | None
    max_pixels: PositiveInt | None


class ExportSettings(BaseModel):
    precision: Precision | None = None
    target: Target | None = None
    hico: StrictBool | None = None
    text_only: StrictBool = False


def checked(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise RequestError(f"Wrong option: {explain(error)}.") from error


def listed(items: Iterable[Item], name: str) -> Iterable[Item]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise RequestError(f"{name} is a list, not {type(items).__name__}. Put a single one in a list.")
    return items


def usable_context(asked: int | None, longest: int) -> int:
    if asked is not None and (type(asked) is not int or not 0 < asked <= longest):
        raise RequestError(
            f"Wrong option: context is {asked!r:.40}, but this model's is from 1 to {longest:,}."
        )
    return asked or longest


def stated(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
