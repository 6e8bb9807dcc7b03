"""How a model writes a call of a tool. Its chat template shows which of the known forms it was taught."""

import json
import re
import secrets
from collections.abc import Mapping
from typing import Any, Literal

from foveal.prompt.marks import CALL_START
from foveal.prompt.template import ChatTemplate

# "tagged" is JSON between marks (Qwen), "keyed" has marks around each argument (HyperCLOVAX),
# and "bare" is an answer of JSON alone (Llama 3).
Form = Literal["tagged", "keyed", "bare"]
_ARGUMENT = re.compile(r"\s*<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)


def form_of(template: ChatTemplate | None) -> Form | None:
    if template is None or "tools" not in template.variables or "<function=" in template.source:
        return None
    if CALL_START in template.source:
        return "keyed" if "<arg_key>" in template.source else "tagged"
    return "bare" if '"parameters": ' in template.source else None


def read_call(text: str, form: Form, parameters: Mapping[str, Mapping[str, Any]]) -> dict[str, Any] | None:
    """As OpenAI reports one. None if it is malformed, or names no function that was offered."""
    match _keyed(text, parameters) if form == "keyed" else _loaded(text):
        case {"name": str(name), **rest} if name in parameters:
            arguments = rest.get("arguments", rest.get("parameters", {}))
            arguments = _loaded(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict):
                function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
                return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
    return None


def _keyed(text: str, parameters: Mapping[str, Mapping[str, Any]]) -> dict[str, Any] | None:
    name, mark, rest = text.partition("<arg_key>")
    if _ARGUMENT.sub("", mark + rest).strip():
        return None
    described = parameters.get(name := name.strip(), {}).get("properties")
    arguments = {}
    for key, value in _ARGUMENT.findall(mark + rest):
        # A string is written as it is, so only its schema tells "12" from 12.
        textual = isinstance(described, dict) and _takes_text(described.get(key))
        arguments[key] = value if textual else _loaded(value, default=value)
    return {"name": name, "arguments": arguments}


def _takes_text(schema: Any) -> bool:
    match schema:
        case {"type": "string"} | {"enum": [str(), *_]}:
            return True
        case {"type": list(kinds)}:
            return "string" in kinds
        case {"anyOf": list(choices)}:
            return any(map(_takes_text, choices))
    return False


def _loaded(text: str, default: Any = None) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return default
