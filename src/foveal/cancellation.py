"""Lets a long wait, deep inside a request, notice that the request was cancelled or interrupted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_conditions: ContextVar[tuple[Callable[[], object], ...]] = ContextVar("conditions", default=())


class Cancelled(BaseException):
    """The work was given up. Like KeyboardInterrupt, it passes through handlers of ordinary errors."""


@contextmanager
def cancelled_when(condition: Callable[[], object]) -> Iterator[None]:
    """Inside the block, `check_cancelled` raises on this thread once `condition` is true."""
    token = _conditions.set((*_conditions.get(), condition))
    try:
        yield
    finally:
        _conditions.reset(token)


def check_cancelled() -> None:
    if any(condition() for condition in _conditions.get()):
        raise Cancelled
