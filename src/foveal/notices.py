"""Warnings about a request's media. They go to the log, and also to whoever made the request."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_collectors: ContextVar[tuple[list[str], ...]] = ContextVar("collectors", default=())


def warn(message: str) -> None:
    """Log a warning, and add it to each list that `collected_warnings` has open on this thread."""
    logging.getLogger("foveal").warning("%s", message)
    for warnings in _collectors.get():
        warnings.append(message)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    warnings: list[str] = []
    token = _collectors.set((*_collectors.get(), warnings))
    try:
        yield warnings
    finally:
        _collectors.reset(token)
