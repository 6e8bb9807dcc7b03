"""The errors that users see. Each message names the cause and what to do about it."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MAY_BE_IN_USE = (5, 32)  # Windows' error codes for "access denied" and "sharing violation"


class FovealError(Exception):
    """The base class of every error that a user can cause and fix."""


class ModelError(FovealError):
    """A checkpoint or a compiled folder cannot be found, read or run."""


class RequestError(FovealError):
    """A prompt or an option is invalid. Other requests are not affected."""


class MediaError(RequestError):
    """An image, a video or a PDF is missing, damaged or too large."""


class ContextError(RequestError):
    """A prompt does not fit the model's context."""


@contextmanager
def writing(place: Path | str) -> Iterator[None]:
    """Raise a FovealError that names `place` if a write inside the block fails."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "the disk is full. Free some space, or choose another place."
        elif getattr(error, "winerror", None) in _MAY_BE_IN_USE:
            advice = f"{error.strerror}. Close any program that uses it, or choose another place."
        else:
            advice = f"{error.strerror or error}. Choose another place."
        raise FovealError(f"Cannot write {place}: {advice}") from error


@contextmanager
def extra(name: str, use: str) -> Iterator[None]:
    """Raise a FovealError that names the missing extra if an import inside the block fails."""
    try:
        yield
    except ImportError as error:
        raise FovealError(f"{use} needs the extra foveal[{name}] ({error}). Install it with pip.") from error


def explain(error: Exception) -> str:
    """The error as a short phrase. For a validation error, only the first fault is described."""
    from pydantic import ValidationError  # imported here, to keep `foveal --help` fast

    if not isinstance(error, ValidationError):
        return str(error)
    fault = error.errors()[0]
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "missing":
        return f"{key} is missing"
    if fault["type"] == "extra_forbidden":
        return f"{key} is not a known name"
    reason = fault["msg"].removeprefix("Value error, ")
    reason = reason[0].lower() + reason[1:]
    value = "not shown" if key == "password" else f"{fault['input']!r:.80}"
    return f"{key} is {value}, but {reason}" if key else reason
