"""Turns a function's JSON schema into a grammar for its arguments in the delimited format.

Numbers, booleans and null are spelt as in JSON, so llguidance's own compiler takes those. It also takes any
value whose schema has a keyword that is not handled here, and the model then writes that value in JSON.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from foveal.frontend.tool_calls import DEFINITIONS, NOTES, Schema, refers_only_to_definitions, types_of
from foveal.prompt.grammars import MAX_BYTES, MAX_DEPTH, json_rule, literal, of_schema

_TYPES = ("string", "object", "array", "number", "boolean", "null")
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties"),
    *("items", "minItems", "maxItems", "minLength", "maxLength", *_NUMBER_KEYWORDS),
}
_PUNCTUATION = set(':,{}[]"<')  # a key that has any of it is written as a string
_ANY_KEY = r'/[^\s\x00-\x1f:,{}\[\]"<]+:/'


class _TooLargeError(Exception):
    """The rules are too long, or nested too deeply, for llguidance."""


class DelimitedValues:
    """Each method returns a part of a grammar, and adds the rules that it names to `rules`.

    `quote` is the part that matches the delimiter of strings.
    """

    def __init__(self, root: Schema, quote: str, rules: list[str]) -> None:
        self._root, self._quote, self._rules = root, quote, rules
        self._definitions = {key: root[key] for key in DEFINITIONS if key in root}
        self._names: dict[str, str] = {}  # of the rules that can refer to themselves
        self._size = self._depth = 0

    def arguments(self) -> str:
        schema = {**self._root, "type": "object"}
        of_schema(schema)  # refuses a malformed schema, so the code below can rely on its keywords' types
        earlier = len(self._rules)
        if refers_only_to_definitions(schema):
            with suppress(_TooLargeError):
                return self._value(schema)
        del self._rules[earlier:]
        return json_rule(schema)

    def _value(self, schema: Schema | bool) -> str:
        self._depth += 1
        if self._depth > MAX_DEPTH or self._size > MAX_BYTES // 2:
            raise _TooLargeError
        name = self._rule_for({} if isinstance(schema, bool) else schema)  # callers leave out what is false
        self._depth -= 1
        return name

    def _rule_for(self, schema: Schema) -> str:
        keywords = schema.keys() - NOTES - set(DEFINITIONS)
        choices: list[str] = []
        if not keywords:
            return self._recursive("any value", {"type": list(_TYPES)})
        if keywords == {"$ref"} and isinstance(target := self._target(schema["$ref"]), Mapping):
            return self._recursive(schema["$ref"], target)
        if keywords == {"anyOf"}:
            choices = [self._value(each) for each in schema["anyOf"] if each is not False]
        elif keywords - {"type"} in ({"enum"}, {"const"}):
            choices = self._listed(schema)
        elif keywords <= _KEYWORDS and _is_plain(schema):
            choices = list(self._of_each_type(schema))
        return self._rule(" | ".join(choices) or json_rule({**schema, **self._definitions}))

    def _listed(self, schema: Schema) -> list[str]:
        """There is no choice if the list holds a value that the schema's type might rule out."""
        values = schema["enum"] if "enum" in schema else [schema["const"]]
        if "type" in schema and not types_of(schema, {}) <= types_of({"type": schema["type"]}, {}):
            return []
        others = [each for each in values if not isinstance(each, str)]
        strings = [self._quoted(literal(each) if each else "") for each in values if isinstance(each, str)]
        return [*strings, json_rule({"enum": others})] if others else strings

    def _of_each_type(self, schema: Schema) -> Iterator[str]:
        for name in sorted(types_of(schema, {})) or _TYPES:
            if name == "string":
                shortest, longest = int(schema.get("minLength", 0)), schema.get("maxLength")
                text = f"/(?s:.{{{max(shortest, 1)},{'' if longest is None else int(longest)}}})/"
                yield self._quoted("" if longest == 0 else text if shortest else f"{text}?")
            elif name == "array":
                item = self._value(schema.get("items", True))
                yield f'"[" {_list_of(item, int(schema.get("minItems", 0)), schema.get("maxItems"))} "]"'
            elif name == "object":
                yield f'"{{" {self._members(schema)} "}}"'
            else:
                yield json_rule(
                    {"type": name} | {key: schema[key] for key in schema.keys() & _NUMBER_KEYWORDS}
                )

    def _members(self, schema: Schema) -> str:
        """Keys come in alphabetical order, which is how the chat template shows them to the model."""
        others, required = schema.get("additionalProperties", True), set(schema.get("required", ()))
        if "properties" not in schema and others is not False:
            return _list_of(self._rule(f"{_ANY_KEY} {self._value(others)}"), 0, None)
        members = [
            (self._rule(f"{self._key(key)} {self._value(schema['properties'][key])}"), key in required)
            for key in sorted(schema.get("properties", ()), key=str.lower)
        ]
        return self._in_order(members)[0] + "?" * (not required) if members else ""

    def _in_order(self, members: Sequence[tuple[str, bool]]) -> tuple[str, str]:
        """Rules for these members at the start of an object, where one must come, and after another member.

        Each member has whether it is required. They are halved, since a long chain of rules would overflow
        llguidance's stack.
        """
        if len(members) == 1:
            ((member, is_required),) = members
            return member, self._rule(f'("," {member})' + "?" * (not is_required))
        left, right = members[: len(members) // 2], members[len(members) // 2 :]
        (left_first, left_later), (right_first, right_later) = self._in_order(left), self._in_order(right)
        without_left = "" if any(is_required for _, is_required in left) else f" | {right_first}"
        return self._rule(f"{left_first} {right_later}{without_left}"), self._rule(
            f"{left_later} {right_later}"
        )

    def _key(self, key: str) -> str:
        if key and key == key.strip() and _PUNCTUATION.isdisjoint(key):
            return literal(f"{key}:")
        return f'{self._quoted(literal(key) if key else "")} ":"'

    def _quoted(self, text: str) -> str:
        return f"{self._quote} {text} {self._quote}"

    def _target(self, reference: str) -> Any:
        section, _, name = reference.removeprefix("#/").partition("/")
        return None if set(name) & set("/~%") else self._definitions.get(section, {}).get(name)

    def _recursive(self, key: str, schema: Schema) -> str:
        """The rule gets its name before its body, which may refer to it."""
        if key not in self._names:
            at, self._names[key] = len(self._rules), self._rule("")
            self._rules[at] += self._value(schema)
        return self._names[key]

    def _rule(self, body: str) -> str:
        name = f"part_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        self._size += len(self._rules[-1])
        return name


def _is_plain(schema: Schema) -> bool:
    """Whether every required key has a schema of its own, and no key or item is forbidden."""
    properties = schema.get("properties", {})
    inner = [schema.get("items", True), *properties.values()]
    return set(schema.get("required", ())) <= properties.keys() and all(
        each is True or isinstance(each, Mapping) for each in inner
    )


def _list_of(item: str, fewest: int, most: float | None) -> str:
    if most == 0:
        return ""
    more = (
        "" if most == 1 else f'("," {item}){{{max(fewest - 1, 0)},{"" if most is None else int(most) - 1}}}'
    )
    return f"({item} {more})" + "?" * (fewest == 0)
