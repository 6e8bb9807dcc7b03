"""Converts HDR and wide-gamut video to sRGB as for still images, but through a lookup table for speed."""

from functools import lru_cache

import numpy as np
from PIL import Image, ImageFilter

from foveal.media.colour_spaces import HDR_TRANSFERS, PRIMARIES, SRGB, TRANSFERS, ColourSpace

_WIDE_GAMUTS = (9, 11, 12)  # BT.2020 and the two kinds of P3. Players show the others as they are.
_CELL = 8  # the peak is measured over cells this wide, so that a codec's ringing does not dim the frame
_STEP = 5  # levels between the table's points
_POINTS = 255 // _STEP + 1


def frame_in_srgb(frame: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """`primaries` and `transfer` are H.273 codes. An ordinary frame is returned as it is."""
    is_hdr = transfer in HDR_TRANSFERS
    if not is_hdr and primaries not in _WIDE_GAMUTS:
        return frame
    space = ColourSpace(PRIMARIES.get(primaries, SRGB), TRANSFERS.get(transfer, "sRGB"))
    brightest = int(np.max(frame.reduce(_CELL).getextrema()[:3])) if is_hdr else 255
    return frame.filter(_table(space, -(-brightest // _STEP) * _STEP))


@lru_cache(maxsize=8)
def _table(space: ColourSpace, brightest: int) -> ImageFilter.Color3DLUT:
    """Tone mapping fits the brightest level under white, so the table's input ends at that level."""
    blue, green, red = np.minimum(np.indices((_POINTS,) * 3) * _STEP, brightest).astype(np.uint8)
    colours = Image.fromarray(np.stack([red, green, blue], axis=-1).reshape(_POINTS, -1, 3))
    return ImageFilter.Color3DLUT(_POINTS, np.asarray(space(colours), np.float32).reshape(-1, 3) / 255)
