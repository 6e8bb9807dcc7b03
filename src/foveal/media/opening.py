"""Opens whatever a user gives as a medium. A file's type is recognised by its content, not by its name."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.errors import MediaError
from foveal.media import pictures
from foveal.media.animations import from_animation
from foveal.media.documents import Document, document_in
from foveal.media.encoded import EncodedMedium, is_safetensors
from foveal.media.files import Source, bytes_of, open_source, read_file
from foveal.media.pdfs import SIGNATURE
from foveal.media.pictures import Picture
from foveal.media.video_files import open_video
from foveal.media.videos import Video, check_frames, from_frames
from foveal.media.workers.messages import DamagedPdfError, NotVideoError
from foveal.notices import collected_warnings
from foveal.paths import is_directory, is_file, user_path

Medium = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any] | EncodedMedium
Opened = Picture | Video | EncodedMedium
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_IN_MEMORY = "The video given in memory"


def keeping_warnings(opener: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Store on the opened medium the warnings raised while opening it, so that answers can report them."""

    @wraps(opener)
    def opener_that_keeps(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with collected_warnings() as given:
            opened: Any = opener(*arguments, **options)
        return cast(Result, replace(opened, warnings=tuple(given)) if given else opened)

    return opener_that_keeps


@keeping_warnings
def open_medium(medium: object, *, video: bool = False) -> Opened:
    """Open an image or a video. With `video`, a list of frames and an animation also count as videos."""
    match medium:
        case Picture() | Video() | EncodedMedium():
            return medium
        case bytes() | str() | os.PathLike():
            return _from_source(*_source(medium), video=video)
        case list() | tuple() if video:
            check_frames(len(medium), _IN_MEMORY)
            return from_frames([_frame(each) for each in medium])
        case np.ndarray(ndim=4):
            check_frames(len(medium), _IN_MEMORY)
            return from_frames([pictures.from_array(each) for each in medium])
        case np.ndarray():
            return pictures.from_array(medium)
        case Image.Image():
            return pictures.from_image(medium)
    raise MediaError(
        f"An image, a video or a PDF must be a path, bytes, a Pillow image, an array or an EncodedMedium, "
        f"not {type(medium).__name__}."
    )


def open_pages(medium: object, password: str | None = None, *, video: bool = False) -> Opened | Document:
    """Like `open_medium`, but a PDF or a TIFF opens as a document. `video` affects only animations."""
    if not isinstance(medium, bytes | str | os.PathLike):
        return open_medium(medium)
    return open_named(*_source(medium), password, video=video)


@keeping_warnings
def open_named(source: Source, name: str, password: str | None = None, *, video: bool) -> Opened | Document:
    try:
        document = document_in(source, name, password)
    except DamagedPdfError:
        with suppress(MediaError):  # a video's title can contain a PDF's signature
            return _from_source(source, name, video=video)
        raise
    return document or _from_source(source, name, video=video)


def _source(medium: bytes | str | os.PathLike[str]) -> tuple[Source, str]:
    if isinstance(medium, bytes):
        return medium, "The file given as bytes"
    if is_directory(user_path(path := Path(medium))) and os.fspath(medium):
        raise MediaError(
            f"{path!s:.200} is a directory. To ask about every file in it, use foveal run with --each file, "
            "or foveal.run_each in Python."
        )
    return path if is_file(user_path(path)) else read_file(path), os.fspath(medium)


def _frame(medium: object) -> Picture:
    frame = open_medium(medium)
    if not isinstance(frame, Picture):
        raise MediaError("Each item of a video that is given as a list must be an image.")
    return frame


def _from_source(source: Source, name: str, *, video: bool) -> Opened:
    with open_source(source) as file:
        if not (start := file.read(16)):
            raise MediaError(f"{name} is empty, so it is not an image, a video or a PDF. Copy it again.")
        encoded = is_safetensors(start)
        picture_format = None if encoded else pictures.format_of(file, name)
    if encoded:
        return EncodedMedium._parse(source, name) if isinstance(source, bytes) else EncodedMedium.load(source)
    if picture_format:
        data = bytes_of(source)
        if video and pictures.animation_size(data, name):
            return from_animation(data, name)
        return pictures.from_file(data, name)
    if start.startswith(SIGNATURE):
        raise MediaError(f"{name} is a PDF, and not a video or a frame. Give it as a separate file.")
    try:
        return open_video(source, name)
    except NotVideoError as error:
        raise MediaError(
            f"{name} is not an image or a video that Foveal can read: its format is not supported, or it is "
            f"cut short. Give one of: {', '.join(pictures.FORMATS)}; "
            "MP4, MOV, WebM, MKV, AVI, MPEG, FLV, WMV, Ogg; PDF."
        ) from error
