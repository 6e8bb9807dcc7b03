"""Paths that users give. Unlike pathlib's, os.path's functions do not raise on an odd name."""

import os
from pathlib import Path


def user_path(text: str | os.PathLike[str]) -> Path:
    """The path with ~ expanded."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def is_file(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(path)  # noqa: PTH113


def is_directory(path: str | os.PathLike[str]) -> bool:
    return os.path.isdir(path)  # noqa: PTH112
