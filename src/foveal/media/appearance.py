"""Converts stored pixels to what a viewer shows: upright 8-bit sRGB on white, with square pixels."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from foveal.media.colour_profiles import Conversion, conversion_for
from foveal.media.outline import Size
from foveal.media.picture_errors import UnsupportedPictureError, check_size
from foveal.media.pixel_shapes import pixel_aspect
from foveal.media.pngs import MAX_METADATA_BYTES
from foveal.media.strips import strips
from foveal.notices import warn

TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_ZERO_IS_WHITE = 0


@dataclass(frozen=True)
class Appearance:
    """How an image's header says that it should be displayed."""

    size: Size  # as it is shown
    rotation: Image.Transpose | None
    stretched: bool
    conversion: Conversion | None

    @classmethod
    def of(cls, image: Image.Image, name: str) -> "Appearance":
        """Read the header only. Refuse an image that cannot be shown, and warn about unusable metadata."""
        check_size(image.size, name)
        if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
            raise UnsupportedPictureError.of(name, "signed or 32-bit values have no fixed range")
        exif, is_tiff = _exif(image), isinstance(image, TiffImageFile)
        orientation = exif.get(Tag.Orientation, 1)
        (width, height), aspect = image.size, pixel_aspect(image, exif, name)
        if orientation in _SIDEWAYS:
            aspect = 1 / aspect
            # Pillow's size for a TIFF already follows the TIFF's own tag, but not an orientation in XMP.
            if not (isinstance(image, TiffImageFile) and Tag.Orientation in image.tag_v2):
                width, height = height, width
        size = round(width * max(aspect, 1)), round(height / min(aspect, 1))
        check_size(size, name)
        if Tag.Orientation not in exif and len(image.info.get("xmp") or "") == MAX_METADATA_BYTES:
            warn(f"{name} has over {MAX_METADATA_BYTES >> 20} MB of XMP. Any rotation after that is ignored.")
        rotation = None if is_tiff else TO_UPRIGHT.get(orientation)  # Pillow rotates a TIFF on load
        return cls(size, rotation, aspect != 1, conversion_for(image, name))

    def render(self, image: Image.Image, *, consume: bool = False) -> Image.Image:
        """The image as displayed. With `consume`, `image` is closed and the result may reuse its memory."""
        image.load()
        shown = _srgb_on_white(image, self.conversion, consume)
        shown.info = {}  # otherwise the orientation and the profile could be applied a second time
        if consume:
            image.close()
        if self.rotation is not None:
            shown = shown.transpose(self.rotation)
        return shown.resize(self.size, Image.Resampling.BICUBIC) if self.stretched else shown


def upright_rgb(image: Image.Image, name: str = "The image") -> Image.Image:
    """An upright 8-bit sRGB copy of `image`, on a white background."""
    if not isinstance(image, TiffImageFile):  # loading a TIFF removes the tag that says how it was stored
        image.load()  # a PNG can have EXIF after its pixels
    return Appearance.of(image, name).render(image)


def _exif(image: Image.Image) -> Image.Exif:
    try:
        exif = Image.Image.getexif(image)  # PNG's own method would decode the pixels
        for tag in (Tag.Orientation, Tag.XResolution, Tag.YResolution, Tag.ResolutionUnit):
            exif.get(tag)  # each is parsed when it is first read
    except (SyntaxError, ValueError, struct.error):  # a broken EXIF block does not spoil good pixels
        return Image.Exif()
    return exif


def _srgb_on_white(image: Image.Image, conversion: Conversion | None, consume: bool) -> Image.Image:
    if image.mode.startswith("I"):
        image, consume = _eight_bits(image), True
    mode = conversion.mode if conversion else "RGB"
    if image.has_transparency_data:
        colours = Image.new(mode, image.size)
        for box in strips(image):
            colours.paste(image.crop(box).convert("RGBA").convert(mode), box)
    elif consume and image.mode == mode:
        colours = image._new(image.im)  # a plain image over the same memory, with no tie to the file
    else:
        colours = image.convert(mode)
    rgb = conversion.apply(colours) if conversion else colours
    if image.has_transparency_data:  # after the conversion, so that the background is pure white
        for box in strips(image):
            strip = rgb.crop(box)
            strip.putalpha(image.crop(box).convert("RGBA").getchannel("A"))
            rgb.paste(
                Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip).convert("RGB"), box
            )
    return rgb


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep greyscale to 8 bits. Pillow would clip it, and ignore TIFF tags and a transparent level."""
    tags = image.tag_v2 if isinstance(image, TiffImageFile) else dict[int, Any]()
    bits, *_ = tags.get(Tag.BitsPerSample, (16,))
    result = Image.new("L", image.size)
    for box in strips(image):
        values = np.asarray(image.crop(box))
        grey = np.rint(values / np.float32((2**bits - 1) / 255)).astype(np.uint8)
        if tags.get(Tag.PhotometricInterpretation) == _ZERO_IS_WHITE:
            grey = ~grey
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        result.paste(Image.fromarray(grey), box)
    return result
