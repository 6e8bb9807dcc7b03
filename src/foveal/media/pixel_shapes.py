"""Detects pixels that are not square, such as those of a fax at 204x98 dots an inch."""

from numbers import Real
from typing import Any

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from foveal.notices import warn

_MIN_RATIO = 1.02  # a smaller difference comes from rounding
_MAX_RATIO = 4  # no scanner or screen goes further, so a larger ratio is a corrupt value
_MIN_DPI = 20
_DEFAULT_DPIS = (72, 96)  # programs write these when they know no resolution
_UNITS_AN_INCH = {2: 1, 3: 2.54}  # by TIFF's and EXIF's codes for inches and centimetres


def pixel_aspect(image: Image.Image, exif: Image.Exif, name: str) -> float:
    """A stored pixel's width over its height. It is 1 unless the file states another that is plausible."""
    if image.format is None:  # a copy keeps its file's resolution, though it may have been stretched since
        return 1
    across, down, is_dpi = _densities(image, exif)
    low, high = sorted((across, down))
    if not (low >= (_MIN_DPI if is_dpi else 1e-6) and _MIN_RATIO < high / low <= _MAX_RATIO):
        return 1
    if is_dpi and {round(low), round(high)} & {*_DEFAULT_DPIS} and abs(high / low - 2) > 0.15:
        warn(
            f"{name} states {across:.0f}x{down:.0f} dots per inch, which looks like a mistake, so its pixels "
            "are taken as square. If they are not, resize it."
        )
        return 1
    return down / across


def _densities(image: Image.Image, exif: Image.Exif) -> tuple[float, float, bool]:
    """Pixels in a unit of length, across and down, and whether that unit is an inch."""
    info: dict[Any, Any] = image.info
    if isinstance(image, TiffImageFile):  # its `info` keeps the resolution of an earlier page
        return _of_tags(exif)
    if "pixel_aspect_ratio" in info:  # a HEIF, which libheif has already rotated upright
        width, height = info["pixel_aspect_ratio"]
        return (width, height, False) if (info["original_orientation"] or 1) > 4 else (height, width, False)
    if image.format in ("JPEG", "MPO") and not info.get("jfif_unit"):
        across, down = info.get("jfif_density", (1, 1))
        return (across, down, False) if across != down else _of_tags(exif)
    match info.get("dpi", info.get("aspect")):
        case (Real() as across, Real() as down):
            return float(across), float(down), "dpi" in info
    return 1, 1, False


def _of_tags(tags: Image.Exif) -> tuple[float, float, bool]:
    across, down, unit = tags.get(Tag.XResolution), tags.get(Tag.YResolution), tags.get(Tag.ResolutionUnit, 2)
    if not isinstance(across, Real) or not isinstance(down, Real):
        return 1, 1, False
    scale = _UNITS_AN_INCH.get(unit, 1)
    return float(across) * scale, float(down) * scale, unit in _UNITS_AN_INCH
