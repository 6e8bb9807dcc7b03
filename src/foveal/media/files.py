"""Reads media from files, base64 and data URLs."""

import base64
import hashlib
import io
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from foveal.errors import MediaError

MAX_FILE_BYTES = 1 << 30  # of a file that is held in memory

_WHITE_SPACE = " \t\n\r\f\v"
_TO_STANDARD_BASE64 = str.maketrans("-_", "+/", _WHITE_SPACE)
_NOT_BASE64 = re.compile(r"[^A-Za-z0-9+/]")

Source = Path | bytes  # either can be read more than once
Version = tuple[int, ...]


@contextmanager
def open_file(path: Path) -> Iterator[BufferedReader]:
    try:
        file = path.expanduser().open("rb")
    except FileNotFoundError as error:
        raise MediaError(f"{path} does not exist. Check the path.") from error
    except (OSError, ValueError, RuntimeError) as error:
        raise _unreadable(path, error) from error
    with file:
        try:
            yield file
        except OSError as error:
            raise _unreadable(path, error) from error


def open_source(source: Source) -> AbstractContextManager[BinaryIO]:
    return io.BytesIO(source) if isinstance(source, bytes) else open_file(source)


def bytes_of(source: Source) -> bytes:
    return source if isinstance(source, bytes) else read_file(source)


def digest_of(path: Path) -> str:
    with open_file(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_digest(path: Path) -> str:
    """Many requests can ask about one long video or PDF. It is hashed again only when it has changed."""
    return _digest_of_version(path, version_of(path))


@lru_cache(maxsize=4096)
def _digest_of_version(path: Path, version: Version) -> str:
    return digest_of(path)


def version_of(path: Path) -> Version:
    """Like `stamp_of`, but it also tells files apart, and notices a write whose mtime was set back."""
    with open_file(path) as file:
        stat = os.fstat(file.fileno())
        return *stamp_of(file), stat.st_dev, stat.st_ctime_ns


def stamp_of(file: BinaryIO) -> tuple[int, ...]:
    """A value that changes whenever the file is written or replaced."""
    stat = os.fstat(file.fileno())
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def read_file(path: Path, limit: int | None = MAX_FILE_BYTES) -> bytes:
    with open_file(path) as file:
        if limit is None:
            return file.read()
        if os.fstat(file.fileno()).st_size > limit or len(data := file.read(limit + 1)) > limit:
            raise MediaError(f"{path} is over the limit of {limit:,} bytes for an image or a pipe.")
        return data


def from_base64(text: str, name: str) -> bytes:
    """Decode standard or URL-safe base64, with or without padding, white space and percent-encoding."""
    if "%" in text:
        for character in "+/-_=" + _WHITE_SPACE:
            code = f"%{ord(character):02X}"
            text = text.replace(code, character).replace(code.lower(), character)
    text = text.translate(_TO_STANDARD_BASE64).rstrip("=")
    if junk := _NOT_BASE64.search(text):
        raise MediaError(
            f"{name} is not base64: it has {junk[0]!r} after {junk.start():,} valid characters. "
            "Encode it again."
        )
    try:
        return base64.b64decode(text + "==")
    except ValueError as error:
        raise MediaError(f"{name} is not base64: {error}.") from error


def from_data_url(url: str, name: str) -> bytes:
    head, _, data = url.partition(",")
    if not head.lower().replace(" ", "").endswith(";base64"):
        raise MediaError(f"{name} must have the form data:image/png;base64,...")
    return from_base64(data, name)


def as_data_url(file_data: str) -> str:
    """Clients send a file part's content as a data URL or as bare base64."""
    return file_data if file_data.startswith("data:") else f"data:;base64,{file_data}"


def _unreadable(path: Path, error: Exception) -> MediaError:
    reason = getattr(error, "strerror", None) or error
    return MediaError(f"Cannot read {path!s:.200}: {reason}. Give the path of an image, a video or a PDF.")
