"""Starts a media worker while a command still imports NumPy and ONNX Runtime, which takes longer."""

from collections.abc import Iterable
from pathlib import PurePath

_VIDEOS = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".ts", ".mpg", ".flv", ".wmv", ".ogv")
_READERS = {".pdf": "pdf_reading"} | dict.fromkeys(_VIDEOS, "video_reading")


def prepare_for(media: Iterable[str]) -> None:
    """A file's name is only a hint here. If it misleads, the worker is idle or starts when it is needed."""
    readers = (_READERS.get(PurePath(name).suffix.lower()) for name in media)
    if reader := next(filter(None, readers), None):
        from foveal.media.workers import pool

        pool.start_early(reader)
