"""Adds the value of an answer under a schema to the fields that are printed or stored."""

import json
import math
from contextlib import suppress
from typing import Any

from foveal.frontend.settings import RequestSettings


def has_schema(settings: RequestSettings) -> bool:
    return bool(settings.grammar and settings.grammar.schema)


def with_parsed(fields: dict[str, Any]) -> dict[str, Any]:
    """The value is read from the text, so an answer that was stored without one gains it too."""
    if "alternatives" in fields:
        fields = fields | {"alternatives": list(map(with_parsed, fields["alternatives"]))}
    if fields["finish_reason"] == "stop":
        with suppress(ValueError, RecursionError):
            return fields | {"parsed": json.loads(fields.get("content", fields["text"]), parse_float=_finite)}
    return fields


def _finite(text: str) -> float:
    """A number such as 1e999 fits a schema, but could not be written as JSON again."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is too large")
    return number
