"""Turns the values of flags into settings, so that a wrong one is reported before a model is downloaded."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foveal.api.settings import LoadSettings
from foveal.errors import FovealError
from foveal.frontend.settings import RequestSettings
from foveal.frontend.validation import checked, stated
from foveal.options import Options
from foveal.prompt.grammars import MAX_DEPTH


def load_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that are keyword arguments of `foveal.load`."""
    return {name: value for name, value in stated(flags).items() if name in LoadSettings.model_fields}


def request_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that are keyword arguments of `Model.generate`, with the files that they name read."""
    options = {name: value for name, value in stated(flags).items() if name in Options.__optional_keys__}
    if path := options.get("schema"):
        options["schema"] = _read_json(path)
        if not isinstance(options["schema"], dict):
            raise FovealError(f'{path} is not a JSON schema. Write an object, such as {{"type": "string"}}.')
    if path := options.get("tools"):
        options["tools"] = _read_json(path)
        if not isinstance(options["tools"], list):
            raise FovealError(
                f'{path} is not a list of tools. Write [{{"type": "function", "function": {{"name": ...}}}}].'
            )
    if path := options.get("draft"):
        options["draft"] = _read_text(path)
    return options


def load_settings(model: str, flags: Mapping[str, Any]) -> LoadSettings:
    return checked(LoadSettings, {"model": model, **load_options(flags)})


def request_settings(flags: Mapping[str, Any]) -> RequestSettings:
    return RequestSettings.from_options(request_options(flags))


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise FovealError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise FovealError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise FovealError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except RecursionError as error:
        raise FovealError(
            f"{path} is nested more than {MAX_DEPTH} deep. Flatten it, as with $ref."
        ) from error
    except ValueError as error:
        raise FovealError(f"{path} is not JSON: {error}. Fix the file.") from error
