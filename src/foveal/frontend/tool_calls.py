"""Reads a model's tool calls. Its chat template shows which of the known formats it was trained on."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from foveal.prompt.marks import AS_TOKEN, CALL_END, CALL_START, DELIMITED_END, DELIMITED_START, DELIMITER
from foveal.prompt.template import ChatTemplate
from foveal.prompt.tokenizer import Tokenizer

# "tagged": JSON inside <tool_call> (Qwen2.5 and Qwen3).
# "xml": <function=NAME> and <parameter=KEY> inside <tool_call> (Qwen3.5).
# "keyed": the name, then <arg_key> and <arg_value>, inside <tool_call> (HyperCLOVAX).
# "delimited": call:NAME{key:value} after <|tool_call>, like JSON with bare keys and <|"|> around strings.
# "bare": the whole answer is the call (Llama 3, and a call in the first three formats that a grammar forces).
# "arguments": the whole answer is the arguments of the only function, as JSON (no template has this format).
CallFormat = Literal["tagged", "xml", "keyed", "delimited", "bare", "arguments"]
UNTAGGED = ("bare", "arguments")
Schema = Mapping[str, Any]
Functions = Mapping[str, Schema]  # the schema of each function's arguments, by its name
NOTES = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "$comment",
    "$schema",
}  # they rule nothing out
DEFINITIONS = ("$defs", "definitions")

_KEYED_ARGUMENT = re.compile(r"\s*<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_XML_FUNCTION = re.compile(r"<function=([^<>\n]+)>(.*)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL
)
_DELIMITED_CALL = re.compile(r"call:\s*([\w.-]+)\s*(\{.*\})", re.DOTALL)
_QUOTE = re.escape(DELIMITER + AS_TOKEN)
_STRING_OR_KEY = re.compile(
    rf'{_QUOTE}(?P<string>.*?){_QUOTE}|"(?:[^"\\]|\\.)*+"|(?<=[{{,])(?P<key>[^:,{{}}\[\]"{AS_TOKEN}]++)(?=:)',
    re.DOTALL,
)
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes them
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_NOT_JSON = object()


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def call_format_of(template: ChatTemplate | None, tokenizer: Tokenizer) -> CallFormat | None:
    if template is None or "tools" not in template.variables:
        return None
    tags = (DELIMITED_START, DELIMITED_END, DELIMITER)
    if all(tag in template.source and tokenizer.has_token(tag) for tag in tags):
        return "delimited"
    if "<function=" in template.source:
        return "xml" if CALL_START in template.source and "<parameter=" in template.source else None
    if CALL_START in template.source:
        return "keyed" if "<arg_key>" in template.source else "tagged"
    return "bare" if '"parameters": ' in template.source else None


def read_call(text: str, call_format: CallFormat, functions: Functions) -> Call | None:
    """None if the call is malformed, or names no function that was offered."""
    text = text.strip()
    if call_format == "delimited":
        return _delimited_call(text, functions)
    if call_format == "arguments":
        return Call(next(iter(functions)), given) if isinstance(given := _loaded(text), dict) else None
    if call_format == "bare" and text.startswith(CALL_START) and text.endswith(CALL_END):
        text = text[len(CALL_START) : -len(CALL_END)].strip()
    if call_format == "keyed":
        name, tag, rest = text.partition("<arg_key>")
        return _of_bare_values(name.strip(), tag + rest, _KEYED_ARGUMENT, functions)
    if found := _XML_FUNCTION.fullmatch(text):
        return _of_bare_values(found[1].strip(), found[2], _XML_ARGUMENT, functions)
    match _loaded(text):
        case {"name": str(name), **fields} if name in functions:
            arguments = fields.get("arguments", fields.get("parameters", {}))
            arguments = _loaded(arguments) if isinstance(arguments, str) else arguments
            return Call(name, arguments) if isinstance(arguments, dict) else None
    return None


def branches_of(schema: object, root: Schema) -> Iterator[Schema]:
    """The schemas that are left once unions, and references into `root`, are followed."""
    waiting, seen = [schema], set[int]()
    while waiting:
        if not isinstance(each := waiting.pop(), Mapping) or id(each) in seen:
            continue
        seen.add(id(each))
        inner = [
            branch
            for key in ("anyOf", "oneOf", "allOf")
            if isinstance(each.get(key), list)
            for branch in each[key]
        ]
        match str(each.get("$ref")).split("/"):
            case ["#", section, name] if isinstance(root.get(section), Mapping):
                inner.append(root[section].get(name))
        waiting += inner
        if not inner or "type" in each:
            yield each


def refers_only_to_definitions(schema: Schema) -> bool:
    """If so, a part of the schema can stand alone once it is given the definitions."""
    references = json.dumps(schema).split('"$ref": ')[1:]
    return all(each.startswith(('"#/$defs/', '"#/definitions/')) for each in references)


def types_of(schema: object, root: Schema) -> set[str]:
    """The JSON types that a schema names. It is empty if the schema names none."""
    types: set[str] = set()
    for branch in branches_of(schema, root):
        match branch:
            case {"enum": list(values)}:
                types |= {_JSON_TYPES.get(type(value), "array") for value in values}
            case {"const": value}:
                types.add(_JSON_TYPES.get(type(value), "array"))
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types |= set(map(str, names))
    return types


def _delimited_call(text: str, functions: Functions) -> Call | None:
    """The arguments are rewritten as JSON. Any part of them may be JSON already."""

    def quoted(found: re.Match[str]) -> str:
        if found.lastgroup is None:
            return found[0]
        return json.dumps(found["key"].strip() if found["key"] else found["string"].replace(AS_TOKEN, ""))

    if not (found := _DELIMITED_CALL.fullmatch(text)) or found[1] not in functions:
        return None
    written = _STRING_OR_KEY.sub(quoted, found[2])
    arguments = None if AS_TOKEN in written else _loaded(written)  # a tag was out of place
    return Call(found[1], arguments) if isinstance(arguments, dict) else None


def _of_bare_values(name: str, text: str, argument: re.Pattern[str], functions: Functions) -> Call | None:
    """A call whose strings have no quotes, so that only the schema tells "12" from 12."""
    if name not in functions or argument.sub("", text).strip():
        return None
    root = functions[name]
    properties = root["properties"] if isinstance(root.get("properties"), Mapping) else {}
    return Call(
        name,
        {
            key: _typed(value, types_of(properties.get(key, root.get("additionalProperties")), root))
            for key, value in argument.findall(text)
        },
    )


def _typed(text: str, types: set[str]) -> Any:
    value = _loaded(_PYTHON_LITERALS.get(text.strip(), text) if types else text)
    if value is _NOT_JSON:
        return text
    if "string" not in types:
        return value
    others = (types - {"string"}) | ({"integer"} if "number" in types else set())
    return value if _JSON_TYPES[type(value)] in others else text


def _loaded(text: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)  # Python reads NaN and Infinity, which JSON does not have
    except (ValueError, RecursionError):
        return _NOT_JSON
    return value
