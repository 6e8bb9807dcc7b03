"""What `foveal inspect` prints."""

import json
from collections.abc import Mapping
from typing import Any


def render(facts: Mapping[str, Any], *, as_json: bool) -> str:
    if as_json:
        return json.dumps(facts)
    rows = [(name, each) for name, value in facts.items() for each in (value if name == "media" else [value])]
    if quantisation := facts.get("quantisation"):
        rows[rows.index(("quantisation", quantisation))] = ("quantisation", quantisation["summary"])
    return "\n".join(f"{name:16}{_phrase(value)}" for name, value in rows)


def _phrase(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(
            f"{name}=({_phrase(inner)})" if isinstance(inner, dict) else f"{name}={inner}"
            for name, inner in value.items()
        )
    if isinstance(value, tuple):
        return ", ".join(map(str, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else "none" if value is None else str(value)
