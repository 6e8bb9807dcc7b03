"""Chooses the conversion to sRGB that a picture's ICC profile or colour tags ask for."""

import io
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageCms
from PIL.TiffImagePlugin import ICCPROFILE, TiffImageFile

from foveal.media.colour_spaces import HDR_TRANSFERS, PRIMARIES, SRGB, TRANSFERS, ColourSpace, matrix_to_srgb
from foveal.notices import warn

# The many sRGB profiles round their curves and primaries differently. One that moves no colour by more
# than this many levels is taken as sRGB, so that its pixels stay exactly as they are.
_SRGB_TOLERANCE = 3
_ICC_HEADER_BYTES = 128


class Conversion(NamedTuple):
    mode: str  # of the image that `apply` takes
    apply: Callable[[Image.Image], Image.Image]  # gives RGB, and may overwrite its argument


class _UnusableError(Exception):
    """The image's colour metadata cannot be used. The message says what is wrong with it."""


def conversion_for(image: Image.Image, name: str) -> Conversion | None:
    """The conversion to sRGB, or None if none is needed. Unusable metadata also gives None, and a warning."""
    info: Mapping[Any, Any] = image.info
    if isinstance(image, TiffImageFile) and ICCPROFILE not in image.tag_v2:
        return None  # its `info` keeps the profile of an earlier page
    profile, codes = info.get("icc_profile"), _stated_codes(info)
    try:
        # CICP codes override the profile in a PNG. In AVIF and HEIF they do so only for HDR.
        if codes and (not profile or image.format == "PNG" or codes[1] in HDR_TRANSFERS):
            return _of_codes(*codes)
        if profile and isinstance(profile, bytes):
            return _of_profile(profile, image.mode, is_rgb_file=image.mode == "RGB" and bool(image.format))
        if profile or (image.format in ("JPEG", "MPO", "PNG") and "icc_profile" in info):
            raise _UnusableError("a damaged colour profile")
        return None if "srgb" in info else _of_gamma(info.get("gamma"), info.get("chromaticity"))
    except _UnusableError as error:
        warn(f"{name} has {error}, so its colours may be wrong. Save it again in sRGB.")
        return None


def _stated_codes(info: Mapping[Any, Any]) -> tuple[int, int, bool] | None:
    """The codes of the primaries and the transfer curve, and whether the range is full."""
    match info:
        case {"cicp": (int(primaries), int(transfer), bool(full_range))}:
            return primaries, transfer, full_range
        case {"nclx_profile": {"color_primaries": primaries, "transfer_characteristics": transfer}}:
            return primaries, transfer, True
    return None


def _of_codes(primaries: int, transfer: int, full_range: bool) -> Conversion | None:
    if primaries not in PRIMARIES or transfer not in TRANSFERS:
        raise _UnusableError(f"an unsupported colour space (CICP primaries {primaries}, transfer {transfer})")
    return _of_space(ColourSpace(PRIMARIES[primaries], TRANSFERS[transfer], full_range))


def _of_gamma(gamma: object, primaries: object) -> Conversion | None:
    """From a PNG's gAMA and cHRM chunks. Programs write a gamma of 1/2.2 there to mean sRGB."""
    exponent = 1 / gamma if isinstance(gamma, float) and 0.1 < gamma < 10 else 2.2
    if not isinstance(primaries, tuple) or len(primaries) != 8 or np.allclose(primaries, SRGB, atol=0.005):
        primaries = SRGB
    try:
        with np.errstate(all="raise"):
            matrix_to_srgb(primaries)
    except (FloatingPointError, np.linalg.LinAlgError) as error:
        raise _UnusableError("impossible primary colours in its cHRM chunk") from error
    return _of_space(ColourSpace(primaries, "sRGB" if abs(exponent - 2.2) < 0.1 else exponent))


def _of_space(space: ColourSpace) -> Conversion | None:
    return None if space == ColourSpace() else Conversion("RGB", space)


@lru_cache(maxsize=4)  # a CMYK transform is slow to build, and a document's pages share theirs
def _of_profile(profile: bytes, mode: str, *, is_rgb_file: bool) -> Conversion | None:
    if mode == "LAB":  # its values do not depend on a device
        return None
    if codes := _hdr_codes(profile):
        return _of_codes(*codes, True)
    source = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}.get(profile[16:20], "RGB")
    # Little CMS's quick path is up to 10 levels off in dark greys, and a grey profile is needed only once.
    flags = ImageCms.Flags.NOOPTIMIZE if source == "L" else ImageCms.Flags.NONE
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, source, "RGB", flags=flags)
    except ImageCms.PyCMSError as error:
        raise _UnusableError("a damaged or unsupported colour profile") from error
    if source != "CMYK" and mode != "CMYK" and _changes_nothing(transform):
        return None
    # A grey profile can fit colour channels: a grey picture keeps its profile when it is converted to RGB.
    if (source == "CMYK") != (mode == "CMYK") or (source == "L" and is_rgb_file):
        raise _UnusableError(f"{mode} pixels but a colour profile for {profile[16:20].decode().strip()}")
    if source == "L":
        curves = np.asarray(transform.apply(Image.frombytes("L", (256, 1), bytes(range(256)))))[0].T.ravel()
        return Conversion("RGB", lambda image: image.point(curves.tolist()))
    return Conversion(source, transform.apply_in_place if source == "RGB" else transform.apply)


def _hdr_codes(profile: bytes) -> tuple[int, int] | None:
    """A profile for HDR states its real colour space in a cicp tag."""
    with suppress(struct.error):
        (count,) = struct.unpack_from(">I", profile, _ICC_HEADER_BYTES)
        table = profile[_ICC_HEADER_BYTES + 4 :][: 12 * min(count, 100)]
        for tag, offset, _ in struct.iter_unpack(">4sII", table):
            if tag == b"cicp":
                primaries, transfer = struct.unpack_from("BB", profile, offset + 8)
                return (primaries, transfer) if transfer in HDR_TRANSFERS else None
    return None


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    greys = np.arange(256).repeat(3).reshape(-1, 3)
    colours = np.indices((6, 6, 6)).reshape(3, -1).T * 51
    probe = Image.fromarray(np.concatenate([greys, colours]).astype(np.uint8)[None])
    probe = probe.convert(transform.input_mode)
    moved = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return bool(np.abs(moved).max() <= _SRGB_TOLERANCE)
