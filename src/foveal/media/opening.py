"""Whatever a user gives as a medium, told apart by its content."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.errors import MediaError
from foveal.media import pictures
from foveal.media.documents import Document, document_in
from foveal.media.encoded import EncodedMedium, is_safetensors
from foveal.media.files import open_file, read_file
from foveal.media.pictures import Picture
from foveal.media.videos import Video, from_frames

Medium = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any] | EncodedMedium
Opened = Picture | Video | EncodedMedium


def open_medium(medium: object, *, video: bool = False) -> Opened:
    """With `video`, a list is a video's frames and an animated GIF is a video."""
    match medium:
        case Picture() | Video() | EncodedMedium():
            return medium
        case bytes() | str() | os.PathLike():
            return open_source(*_source(medium), video=video)
        case list() | tuple() if video:
            return from_frames([_frame(each) for each in medium])
        case np.ndarray(ndim=4):
            return from_frames([pictures.from_array(each) for each in medium])
        case np.ndarray():
            return pictures.from_array(medium)
        case Image.Image():
            return pictures.from_image(medium)
    raise MediaError(
        f"A medium is a path, bytes, a Pillow image, an array or an EncodedMedium, "
        f"not {type(medium).__name__}."
    )


def open_pages(medium: object) -> Opened | Document:
    """As `open_medium`, but a PDF or a picture file is a document."""
    if not isinstance(medium, bytes | str | os.PathLike):
        return open_medium(medium)
    return open_source_pages(*_source(medium))


def open_source_pages(source: Path | bytes, name: str) -> Opened | Document:
    return document_in(source, name) or open_source(source, name, video=False)


def _source(medium: bytes | str | os.PathLike[str]) -> tuple[Path | bytes, str]:
    """What can be read more than once, and its name."""
    if isinstance(medium, bytes):
        return medium, "The medium given as bytes"
    path = Path(medium)
    regular = os.path.isfile(os.path.expanduser(path))  # noqa: PTH111, PTH113  (see user_path)
    return path if regular else read_file(path), os.fspath(medium)


def _frame(medium: object) -> Picture:
    frame = open_medium(medium)
    if not isinstance(frame, Picture):
        raise MediaError("Each item of a video that is given as a list must be a picture.")
    return frame


def open_source(source: Path | bytes, name: str, *, video: bool) -> Opened:
    with io.BytesIO(source) if isinstance(source, bytes) else open_file(source) as file:
        encoded = is_safetensors(file.read(16))
        picture_format = None if encoded else pictures.format_of(file, name)
    if encoded:
        return EncodedMedium._parse(source, name) if isinstance(source, bytes) else EncodedMedium.load(source)
    if picture_format and not (video and picture_format == "GIF"):
        return pictures.from_file(source if isinstance(source, bytes) else read_file(source), name)

    from foveal.media.video_files import NotVideoError, open_video  # FFmpeg takes a moment to load

    try:
        return open_video(source, name)
    except NotVideoError as error:
        raise MediaError(
            f"{name} is not a picture or a video that Foveal can read, or it is cut short. Give one of: "
            f"{', '.join(pictures.FORMATS)}; MP4, MOV, WebM, MKV, AVI, MPEG, FLV, WMV, Ogg."
        ) from error
