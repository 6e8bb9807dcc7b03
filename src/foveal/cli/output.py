"""Standard output."""

import errno
import os
import sys

from foveal.errors import writing


def emit(text: str) -> None:
    """Write at once. If the reader has gone, as `head` does, leave quietly."""
    with writing("the output"):
        try:
            print(text, end="", flush=True)
        except OSError as error:
            # Python would try the unwritten text again at exit, and report that with a traceback.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if isinstance(error, BrokenPipeError) or (
                sys.platform == "win32" and error.errno == errno.EINVAL
            ):
                sys.exit(1)
            raise


def printable(name: str) -> str:
    """A line break or a terminal's control code in a name stays text."""
    return name if name.isprintable() else repr(name)
