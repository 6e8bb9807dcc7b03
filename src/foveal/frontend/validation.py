"""Turns the values that callers pass into typed settings, or into an error that names the wrong one."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from foveal.errors import RequestError, explain

Settings = TypeVar("Settings", bound=BaseModel)
Item = TypeVar("Item")


class OptionError(RequestError):
    """An option does not suit the model or the rest of the request. The server reports it as `param`."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


def checked(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise RequestError(f"Wrong option: {explain(error)}.") from error


def stated(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are not None. An option of None counts as absent."""
    return {name: value for name, value in values.items() if value is not None}


def listed(items: Iterable[Item], name: str) -> Iterable[Item]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise RequestError(
            f"{name} must be a list, not {type(items).__name__}. Wrap a single item in a list."
        )
    return items
