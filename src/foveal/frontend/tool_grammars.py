"""Grammars that force an answer to be one tool call, with arguments that fit the function's schema."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace

from foveal.frontend.delimited_grammars import DelimitedValues
from foveal.frontend.tool_calls import (
    DEFINITIONS,
    NOTES,
    CallFormat,
    Functions,
    Schema,
    branches_of,
    refers_only_to_definitions,
    types_of,
)
from foveal.prompt.grammars import Grammar, json_rule, literal, of_rules, of_schema
from foveal.prompt.marks import CALL_END, CALL_START, DELIMITED_END, DELIMITED_START, DELIMITER
from foveal.prompt.tokenizer import Tokenizer

_OBJECT_KEYWORDS = {*NOTES, *DEFINITIONS, "type", "properties", "required", "additionalProperties"}
_STRING_KEYWORDS = {*NOTES, "type", "enum", "const", "minLength", "maxLength"}
_END_OF_VALUE = json.dumps("\n</parameter>\n")
_HAS_NO_TAG = r"~/(?s:.*)<\/(parameter|tool_call)>(?s:.*)/"


def call_grammar(
    functions: Functions, call_format: CallFormat, tokenizer: Tokenizer, otherwise: Grammar | None = None
) -> Grammar:
    """A call of one of `functions`, or an answer that fits `otherwise`."""
    rules: list[str] = []
    if call_format == "xml":
        calls = [_xml_call(name, schema, rules) for name, schema in functions.items()]
        start, end = (_tag(each, tokenizer) for each in (CALL_START, CALL_END))
        choices = [f'"\\n\\n"? {start} "\\n" ({" | ".join(calls)}) "\\n" {end}']
    elif call_format == "delimited":
        start, end, quote = (_tag(each, tokenizer) for each in (DELIMITED_START, DELIMITED_END, DELIMITER))
        calls = [
            f"{literal(name)} {DelimitedValues(schema, quote, rules).arguments()}"
            for name, schema in functions.items()
        ]
        choices = [f'{start} "call:" ({" | ".join(calls)}) {end}']
    elif call_format == "arguments":
        choices = [json_rule({**schema, "type": "object"}) for schema in functions.values()]
    else:
        choices = [_json_call(name, schema) for name, schema in functions.items()]
    if otherwise is None:
        return of_rules(" | ".join(choices), rules)
    return replace(of_rules(" | ".join([*choices, otherwise.start]), rules), parse=otherwise.parse)


def without_unlisted_arguments(schema: Schema) -> Schema:
    """Rule out keys that the schema allows only by saying nothing, since small models invent them."""
    properties, required = schema.get("properties"), schema.get("required", [])
    is_plain = (
        schema.keys() <= _OBJECT_KEYWORDS and isinstance(properties, Mapping) and isinstance(required, list)
    )
    if is_plain and all(str(each) in schema["properties"] for each in required):
        return {"additionalProperties": False, **schema}
    return schema


def _tag(tag: str, tokenizer: Tokenizer) -> str:
    """llguidance matches an added token only by its id, and never by its text."""
    return f"<[{tokenizer.token_id(tag)}]>" if tokenizer.has_token(tag) else literal(tag)


def _json_call(name: str, schema: Schema) -> str:
    """A call as a JSON object.

    It is spelt in JSON's own lexemes. The lexer never goes back, so a longer one would rule others out.
    """
    start = ("{", '"name"', ": ", json.dumps(name), ", ", '"arguments"', ": ")
    return f'{" ".join(map(json.dumps, start))} {json_rule(schema)} "}}"'


def _xml_call(name: str, schema: Schema, rules: list[str]) -> str:
    """The call in the model's own format, or in JSON if that format cannot enforce the schema."""
    if not _fits_xml(schema):
        return _json_call(name, schema)
    parts = [literal(f"<function={name}>\n")]
    for key, value in schema.get("properties", {}).items():
        argument = literal(f"<parameter={key}>\n") + " " + _xml_value(value, schema, rules)
        parts.append(argument if key in schema.get("required", ()) else f"({argument})?")
    return " ".join([*parts, literal("</function>")])


def _xml_value(value: Schema, root: Schema, rules: list[str]) -> str:
    """A string is written bare, and any other value as JSON."""
    if "string" not in types_of(value, root):
        definitions = {key: root[key] for key in DEFINITIONS if key in root}
        return f"{json_rule({**definitions, **value})} {_END_OF_VALUE}"
    # One terminal holds the string and its end, as the lexer could not tell where a string alone stops.
    texts = " | ".join(each for branch in branches_of(value, root) for each in _bare_strings(branch))
    rules.append(f"TEXT_{len(rules)}: ({texts}) {_END_OF_VALUE}")
    return f"TEXT_{len(rules) - 1}"


def _bare_strings(schema: Schema) -> Iterator[str]:
    if "const" in schema or "enum" in schema:
        values = [schema["const"]] if "const" in schema else schema["enum"]
        yield from (literal("null" if each is None else each) for each in values)
        return
    types = types_of(schema, {})
    if "string" in types:
        yield f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/ & {_HAS_NO_TAG}"
    if "null" in types:
        yield '"null"'


def _fits_xml(schema: Schema) -> bool:
    of_schema(schema)  # refuses a malformed schema, so the code below can rely on its keywords' types
    properties = schema.get("properties", {})
    return (
        schema.keys() <= _OBJECT_KEYWORDS
        and ("properties" in schema or schema.get("additionalProperties") is False)
        and set(schema.get("required", ())) <= properties.keys()
        and refers_only_to_definitions(schema)
        and all(key and not set(key) & set(">\n") for key in properties)
        and all(isinstance(each, Mapping) and _fits_bare(each, schema) for each in properties.values())
    )


def _fits_bare(value: Schema, root: Schema) -> bool:
    """A bare string can be held to a length or to a list of values, but not to a pattern or a format."""
    types = types_of(value, root)
    if "string" not in types:
        return True
    branches = list(branches_of(value, root))
    is_plain_union = len(value.keys() - NOTES) == 1 and value.keys() & {"anyOf", "$ref"}
    return (
        types <= {"string", "null"}
        and bool(is_plain_union or branches == [value])
        and all(each.keys() <= _STRING_KEYWORDS and types_of(each, root) for each in branches)
    )
