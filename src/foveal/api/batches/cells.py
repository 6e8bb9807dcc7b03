"""A result as the cells of a table, each under the name of its column."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from foveal.api.batches.results import Result

LEADING = ("path", "page", "start", "end", "status", "text")
TRAILING = ("reasoning", "tool_calls", "boxes", "alternatives", "times", "warnings", "error")

_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# Some spreadsheets skip white space first, and some take the full-width signs too.
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_PLAIN_KEY = re.compile(r'[^."]+')
_PROBABILITY_DIGITS = 6


def cells_of(result: Result) -> dict[str, str]:
    """The cells that are not empty. Names and values are as they are written, before any quoting."""
    values = {name: result.get(name) for name in (*LEADING, *TRAILING)} | {
        "text": result.get("content", result.get("text")),
        "alternatives": [each.get("content", each["text"]) for each in result.get("alternatives", ())]
        or None,
        "times": " ".join(f"{time:.10g}" for times in result.get("times", ()) for time in times),
        "warnings": " ".join(result.get("warnings", ())),
    }
    for label, probability in result.get("choices", {}).items():
        values[choice_column(label)] = round(probability, _PROBABILITY_DIGITS)
    values |= {_field_column(keys): value for keys, value in _fields(result.get("parsed"), ())}
    return {name: _cell(value) for name, value in values.items() if value is not None and value != ""}


def choice_column(label: str) -> str:
    return f"p({label})"


def schema_columns(schema: Mapping[str, Any]) -> Iterator[str]:
    """The columns of the fields that a JSON schema names, in its order. One can come several times."""

    def walk(part: Any, keys: tuple[str, ...], entered: tuple[str, ...]) -> Iterator[str]:
        part = part if isinstance(part, dict) else {}
        options = [each for name in ("anyOf", "oneOf", "allOf") for each in part.get(name, ())]
        if isinstance(reference := part.get("$ref"), str) and reference not in entered:
            yield from walk(_referenced(schema, reference), keys, (*entered, reference))
        elif part.get("properties"):
            for key, inner in part["properties"].items():
                yield from walk(inner, (*keys, key), entered)
        elif options := [each for each in options if each != {"type": "null"}]:
            for option in options:
                yield from walk(option, keys, entered)
        else:
            yield _field_column(keys)

    return walk(schema, (), ())


def _referenced(schema: Any, reference: str) -> Any:
    for key in reference.split("/")[1:]:
        schema = schema.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(schema, dict) else None
    return schema


def _fields(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _fields(inner, (*keys, key))
    else:
        yield keys, value


def _field_column(keys: Sequence[str]) -> str:
    """No two fields share a column, and none takes one of Foveal's own. Case does not tell those apart."""
    names = [key if _PLAIN_KEY.fullmatch(key) else json.dumps(key, ensure_ascii=False) for key in keys]
    first = names[0].lower() if names else "parsed"
    is_taken = first in (*LEADING, *TRAILING, "parsed") or first.startswith(("p(", "'"))
    return _cell(".".join(["parsed", *names] if is_taken else names))


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running a text as a formula."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.encode(errors="backslashreplace").decode()  # a file's name need not be Unicode
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def says_the_same(saved: str, written: str) -> bool:
    """Whether a cell that a spreadsheet saved differs from the written one only in its spelling."""
    numbers = saved.replace(",", "."), written
    if all(map(_NUMBER.fullmatch, numbers)):
        return float(numbers[0]) == float(numbers[1])
    if written in ("true", "false"):
        return saved.lower() == written
    return saved.splitlines() in (written.splitlines(), written.removeprefix("'").splitlines())
