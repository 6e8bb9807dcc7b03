"""Colour spaces that a file states by numbers and not by an ICC profile, with HDR among them.

The codes are those of ITU-T H.273 (CICP, or NCLX). FFmpeg's scaler can make the same conversion, but it
takes seconds to build its tables.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.media.strips import strips

Chromaticities = tuple[float, ...]  # x and y of white, red, green and blue
Transfer = Literal["sRGB", "PQ", "HLG"] | float  # a number is the exponent of a plain gamma curve

_D65, _ILLUMINANT_C = (0.3127, 0.3290), (0.310, 0.316)
SRGB = (*_D65, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060)
_P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
PRIMARIES: dict[int, Chromaticities] = {
    **dict.fromkeys((0, 1, 2), SRGB),  # 0 and 2 leave them unspecified
    4: (*_ILLUMINANT_C, 0.670, 0.330, 0.210, 0.710, 0.140, 0.080),  # BT.470 M
    5: (*_D65, 0.640, 0.330, 0.290, 0.600, 0.150, 0.060),  # BT.601, 625 lines
    **dict.fromkeys((6, 7), (*_D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070)),  # BT.601, 525 lines
    9: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, *_P3),  # DCI-P3
    12: (*_D65, *_P3),  # Display P3
}
TRANSFERS: dict[int, Transfer] = {
    # Viewers show the unspecified curve, and the camera curves of SDR video, as sRGB's.
    **dict.fromkeys((0, 1, 2, 6, 7, 13, 14, 15), "sRGB"),
    4: 2.2,
    5: 2.8,
    8: 1.0,
    16: "PQ",
    18: "HLG",
}
HDR_TRANSFERS = (16, 18)

_REFERENCE_WHITE_NITS = 203  # the white of paper in HDR, by ITU-R BT.2408
_PQ_PEAK_NITS, _HLG_PEAK_NITS, _HLG_SYSTEM_GAMMA = 10_000, 1000, 1.2
_KNEE = 0.75  # tone mapping leaves light below this fraction of white as it is
_PEAK_PATCH = 8  # the side, in pixels, of the patches in which the peak brightness is measured
_LINEAR_STEPS = 65535
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


@dataclass(frozen=True)
class ColourSpace:
    primaries: Chromaticities = SRGB
    transfer: Transfer = "sRGB"
    full_range: bool = True  # otherwise black is 16 and white is 235

    def __call__(self, image: Image.Image) -> Image.Image:
        """Convert an RGB image to sRGB, in place."""
        levels = np.arange(256) / 255 if self.full_range else np.clip((np.arange(256) - 16) / 219, 0, 1)
        light_of_level = _to_light(levels, self.transfer).astype(np.float32)
        to_srgb = matrix_to_srgb(self.primaries).T.astype(np.float32)
        luminance = _to_xyz(self.primaries)[1].astype(np.float32)

        def displayed(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:  # [..., 3], where 1 is white
            light = light_of_level[pixels]
            if self.transfer == "HLG":  # HLG stores scene light, so apply the display's system gamma
                gain = (light @ luminance)[..., None] ** (_HLG_SYSTEM_GAMMA - 1)
                light *= gain * (_HLG_PEAK_NITS / _REFERENCE_WHITE_NITS)
            return light

        # The peak is that of small patches, so that a codec's ringing at an edge does not dim the picture.
        brightest = np.asarray(image.reduce(_PEAK_PATCH).convert("L")).max()
        peak = float(displayed(np.full(3, brightest, np.uint8)).max())
        for box in strips(image):
            light = displayed(np.asarray(image.crop(box))) @ to_srgb
            if self.transfer in ("PQ", "HLG") and peak > 1:
                light = _tone_mapped(light, peak)
            steps = np.rint(np.clip(light, 0, 1) * _LINEAR_STEPS).astype(np.uint16)
            image.paste(Image.fromarray(_srgb_levels()[steps]), box)
        return image


def matrix_to_srgb(primaries: Chromaticities) -> NDArray[np.float64]:
    """The matrix from linear RGB with these primaries to linear sRGB, with Bradford white adaptation."""
    source, target = _BRADFORD @ _to_xyz(primaries), _BRADFORD @ _to_xyz(SRGB)
    adapted = source * (target.sum(axis=1) / source.sum(axis=1))[:, None]
    return np.linalg.solve(target, adapted).astype(np.float64)


def _to_xyz(primaries: Chromaticities) -> NDArray[np.float64]:
    x, y = np.reshape(primaries, (4, 2)).T
    points = np.stack([x, y, 1 - x - y])
    white, colours = points[:, 0] / y[0], points[:, 1:]
    return np.asarray(colours * np.linalg.solve(colours, white))


def _to_light(signal: NDArray[np.float64], transfer: Transfer) -> NDArray[np.float64]:
    """Convert encoded values to linear light, as in IEC 61966-2-1 and ITU-R BT.2100."""
    if transfer == "sRGB":
        return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    if transfer == "PQ":
        root = signal ** (32 / 2523)
        fraction = (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
        return np.asarray(fraction * _PQ_PEAK_NITS / _REFERENCE_WHITE_NITS)
    if transfer == "HLG":
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright)
    return signal**transfer


def _tone_mapped(light: NDArray[np.float32], peak: float) -> NDArray[np.float32]:
    """Fit the light between the knee and `peak` under white, by Reinhard's extended curve. Hues are kept."""
    brightest = np.maximum(light.max(axis=-1, keepdims=True), _KNEE)
    above, most = (brightest - _KNEE) / (1 - _KNEE), (peak - _KNEE) / (1 - _KNEE)
    mapped = _KNEE + (1 - _KNEE) * above * (1 + above / most**2) / (1 + above)
    return np.asarray(light * (mapped / brightest))


@cache
def _srgb_levels() -> NDArray[np.uint8]:
    """The nearest 8-bit level for each step of linear light."""
    boundaries = _to_light((np.arange(255) + 0.5) / 255, "sRGB")
    return np.searchsorted(boundaries, np.arange(_LINEAR_STEPS + 1) / _LINEAR_STEPS).astype(np.uint8)
