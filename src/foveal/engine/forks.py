"""A forked child has its parent's sessions, but not their threads. Even freeing one would wait for ever."""

import ctypes
import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


_watched = weakref.WeakSet[ForkAware]()


def watch(owner: ForkAware) -> None:
    """Call its `after_fork` in each child that is forked while it lives."""
    _watched.add(owner)


def never_free(value: object) -> None:
    """A global variable would not do, as Python frees those at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _in_child() -> None:
    for owner in list(_watched):
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
