"""Keeps Python's garbage collector out of the start of a program."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collection_paused() -> Iterator[None]:
    """For a block that imports modules. They make many objects, which the collector would search in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():  # this counts the new objects as old, without a search
                gc.freeze()
                gc.unfreeze()
            gc.enable()
