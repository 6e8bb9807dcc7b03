"""Schemas, patterns and choices that an answer must match, as grammars for llguidance."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, PydanticUserError
from pydantic.json_schema import GenerateJsonSchema

from foveal.errors import RequestError
from foveal.prompt.schema_depth import check_levels

MAX_DEPTH = 64  # of objects and lists, as the schema is written
MAX_BYTES = 1 << 20
# A small model that may write any white space can go on doing so.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# Without this, a fixed text that looks like a control token would be forced as that token.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


class _Closed(GenerateJsonSchema):
    """pydantic would drop keys that it does not know, so none is written."""

    def model_schema(self, schema: Any) -> dict[str, Any]:
        described = super().model_schema(schema)
        return {"additionalProperties": False} | described if "properties" in described else described


@dataclass(frozen=True)
class Grammar:
    lark: str
    parse: Callable[[bytes], Any] = bytes.decode
    schema: str | None = None  # the JSON schema that it was made from, as text

    @property
    def start(self) -> str:
        """The body of its first rule, for a grammar that offers it as one of several choices."""
        return self.lark.removeprefix(f"{_OPTIONS}start: ")


def of_schema(schema: object) -> Grammar:
    if isinstance(schema, Grammar):
        return schema
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        try:
            grammar = of_schema(schema.model_json_schema(schema_generator=_Closed))
            return replace(grammar, parse=schema.model_validate_json)
        except PydanticUserError as error:
            raise RequestError(f"{schema.__name__} has no JSON schema: {error.message}.") from error
    return replace(of_rules(json_rule(schema)), parse=json.loads, schema=json.dumps(schema, default=dict))


def of_choices(choices: Sequence[str]) -> Grammar:
    return of_rules(" | ".join(map(literal, choices)))


def of_pattern(pattern: str) -> Grammar:
    from llguidance import regex_to_lark

    return of_rules(f"/{regex_to_lark(pattern)}/")


def check_depth(value: object, name: str, most: int = MAX_DEPTH) -> None:
    level = [value]
    for _ in range(most + 1):
        nested = {id(each): each for each in level if isinstance(each, Mapping | list | tuple)}.values()
        level = [inner for each in nested for inner in (each.values() if isinstance(each, Mapping) else each)]
    if nested:
        raise RequestError(f"{name} is nested more than {most} deep. Flatten it, as with $ref.")


def literal(text: str) -> str:
    """A part of a grammar that matches this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark takes no bare DEL


def json_rule(schema: object) -> str:
    """A part of a grammar that matches the JSON values which fit `schema`."""
    if not isinstance(schema, Mapping):
        raise RequestError(f"A schema must be a JSON object or a pydantic model, not {schema!r:.40}.")
    check_depth(schema, "The schema")
    try:
        text = json.dumps({**schema, "x-guidance": _SPACING}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"The schema is not JSON: {error}.") from error
    _check_size(text)
    check_levels(json.loads(text))
    return f"%json {text}"


def of_rules(start: str, rules: Sequence[str] = ()) -> Grammar:
    """From the body of the first rule and any further rules, in llguidance's Lark syntax."""
    from llguidance import LLMatcher

    lark = "\n".join([f"start: {start}", *rules])
    _check_size(lark)
    lark = _OPTIONS + lark
    try:
        fault = LLMatcher.validate_grammar(lark)
    except ValueError as error:
        fault = str(error)
    if fault:
        raise RequestError(f"The schema cannot be enforced: {fault.splitlines()[0]:.300}. Change that part.")
    return Grammar(lark)


def _check_size(text: str) -> None:
    if len(text) > MAX_BYTES:
        raise RequestError(f"The schema is over the limit of {MAX_BYTES:,} bytes. Shorten it.")
