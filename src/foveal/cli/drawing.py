"""`foveal run --draw`: an answer's boxes on the picture that they refer to."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from foveal.errors import FovealError, writing
from foveal.media.opening import Opened
from foveal.media.pictures import Picture
from foveal.paths import user_path
from foveal.progress import log
from foveal.prompt.boxes import Box
from foveal.prompt.messages import Attachment

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_COLOURS = ("crimson", "royalblue", "darkgreen", "darkorange", "purple", "teal", "saddlebrown", "deeppink")


def picture_to_draw_on(path: Path, names: Sequence[str], media: Sequence[Opened]) -> Picture:
    """Checks, before a model is loaded, that there is one and that it can be saved at `path`."""
    if path.suffix.lower() not in _SUFFIXES:
        raise FovealError(f"--draw cannot write {path}. End its name with one of: {', '.join(_SUFFIXES)}.")
    if path.is_dir() or not path.parent.is_dir():
        raise FovealError(f"--draw cannot write {path}. Name a file in a directory that exists.")
    if any(user_path(name).resolve() == path.resolve() for name in names if not name.startswith("data:")):
        raise FovealError(
            f"--draw would overwrite {path}, which is one of the input files. Give another name."
        )
    stills = [each for each in media if Attachment(each).kind == "image"]
    if not stills or not isinstance(stills[-1], Picture):
        raise FovealError(
            "--draw draws on the last image, and needs it as a file. Give an image file after the prompt."
        )
    return stills[-1]


def draw_boxes(picture: Picture, boxes: Sequence[Box], path: Path) -> None:
    if not boxes:
        log.warning("The answer has no bounding box, so %s shows only the image.", path)
    image: Image.Image = picture.decode().copy()
    pen, line = ImageDraw.Draw(image), max(1, round(max(image.size) / 300))
    font = ImageFont.load_default(max(11, 7 * line))
    colours = dict(zip(dict.fromkeys(box.label for box in boxes), cycle(_COLOURS), strict=False))
    for box in boxes:
        left, top, right, bottom = box.xyxy
        corners = (
            min(left, image.width - 1),
            min(top, image.height - 1),
            min(right, image.width - 1),
            min(bottom, image.height - 1),
        )
        pen.rectangle(corners, outline=colours[box.label], width=line)
        if label := " ".join((box.label or "").split())[:80]:
            _, _, width, height = pen.textbbox((line, 0), label, font)
            x, y = max(0, min(left, image.width - width - line)), max(0, top - height - line)
            pen.rectangle((x, y, x + width + line, y + height + line), colours[box.label])
            pen.text((x + line, y), label, "white", font)
    try:
        with writing(path):
            image.save(path)
    except ValueError as error:
        raise FovealError(f"Cannot write {path}: {error}. Draw to a PNG file.") from error
