"""Calls to the C library's allocator. They do nothing where that is not glibc's."""

import ctypes
import sys


def release_freed() -> None:
    """Give the system back the memory that has been freed."""
    call_glibc("malloc_trim", 0)


def call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
