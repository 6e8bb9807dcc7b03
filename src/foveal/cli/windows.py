"""Makes the command's arguments and pipes behave on Windows as they do elsewhere."""

import glob
import io
import os
import sys
from collections.abc import Iterable


def adapt_process() -> None:
    """Call this before the arguments are parsed."""
    sys.argv[1:] = with_wildcards_expanded(sys.argv[1:])
    if not os.environ.get("PYTHONIOENCODING"):
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                # A pipe or a file would get the system's code page, which lacks most of the world's letters.
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def with_wildcards_expanded(arguments: Iterable[str]) -> list[str]:
    """Windows' shells leave *.pdf to the program. Typer would also rewrite $, % and ~ inside a prompt."""
    expanded = []
    for argument in arguments:
        pattern = os.path.expanduser(argument).replace("[", "[[]")  # noqa: PTH111
        matches = glob.glob(pattern) if "*" in argument else []  # noqa: PTH207
        expanded += sorted(matches) or [argument]
    return expanded
