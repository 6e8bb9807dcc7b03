"""What an answer is made to match, as grammars for llguidance."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, PydanticUserError
from pydantic.json_schema import GenerateJsonSchema

from foveal.errors import RequestError

MAX_DEPTH = 64  # of objects and lists, as the schema is written
MAX_BYTES = 1 << 20
# A small model that may write any white space can go on doing so.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# Or a fixed text that looks like a control token would be forced as that token.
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


def of_schema(schema: object) -> Grammar:
    if isinstance(schema, Grammar):
        return schema
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        try:
            return Grammar(
                of_schema(schema.model_json_schema(schema_generator=_Closed)).lark, schema.model_validate_json
            )
        except PydanticUserError as error:
            raise RequestError(f"{schema.__name__} has no JSON schema: {error.message}.") from error
    return replace(_checked(f"start: {_json(schema)}"), parse=json.loads)


def of_calls(parameters: Mapping[str, Any], otherwise: Grammar | None = None) -> Grammar:
    """An object with the `name` of one of these functions and its `arguments`; or what is `otherwise`."""
    calls = (_call(name, schema) for name, schema in parameters.items())
    other = [otherwise.lark.removeprefix(f"{_OPTIONS}start: ")] if otherwise else []
    return _checked(f"start: {' | '.join([*calls, *other])}")


def of_choices(choices: Sequence[str]) -> Grammar:
    return _checked(f"start: {' | '.join(json.dumps(each, ensure_ascii=False) for each in choices)}")


def of_pattern(pattern: str) -> Grammar:
    from llguidance import regex_to_lark

    return _checked(f"start: /{regex_to_lark(pattern)}/")


def check_depth(value: object, name: str, most: int = MAX_DEPTH) -> None:
    level = [value]
    for _ in range(most + 1):
        nested = {id(each): each for each in level if isinstance(each, Mapping | list | tuple)}.values()
        level = [inner for each in nested for inner in (each.values() if isinstance(each, Mapping) else each)]
    if nested:
        raise RequestError(f"{name} is nested more than {most} deep. Flatten it, as with $ref.")


def _call(name: str, parameters: object) -> str:
    """In JSON's own lexemes. The lexer never goes back, so a longer one would rule other objects out."""
    start = ("{", '"name"', ": ", json.dumps(name), ", ", '"arguments"', ": ")
    return f'{" ".join(map(json.dumps, start))} {_json(parameters)} "}}"'


def _json(schema: object) -> str:
    if not isinstance(schema, Mapping):
        raise RequestError(f"A schema is a JSON object or a pydantic model, not {schema!r:.40}.")
    check_depth(schema, "The schema")
    try:
        text = json.dumps({**schema, "x-guidance": _SPACING}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"The schema is not JSON: {error}.") from error
    return f"%json {text}"


def _checked(lark: str) -> Grammar:
    from llguidance import LLMatcher

    if len(lark) > MAX_BYTES:
        raise RequestError(f"The schema is over the limit of {MAX_BYTES:,} bytes. Shorten it.")
    lark = _OPTIONS + lark
    try:
        fault = LLMatcher.validate_grammar(lark)
    except ValueError as error:
        fault = str(error)
    if fault:
        raise RequestError(f"The schema cannot be enforced: {fault.splitlines()[0]:.300}. Change that part.")
    return Grammar(lark)
