"""Lists the images in a TIFF file, and reports the variants that Pillow cannot decode."""

import struct
from typing import Any

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import COMPRESSION_INFO, TiffImageFile

from foveal.notices import warn

_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101  # NewSubfileType, and its bits for a thumbnail or a mask
_SHORT = 3
# Pillow has names for these compressions, but its libtiff may lack the codec or take only some of its forms.
_PARTLY_SUPPORTED = {
    6: "old-style JPEG",
    32809: "ThunderScan",
    34925: "LZMA",
    50000: "Zstandard",
    50001: "WebP",
}


class TiffFile(TiffImageFile):
    """Pillow's reader, which here names an unsupported compression and leaves the size limit to Foveal."""

    def _setup(self) -> None:
        if (compression := self.tag_v2.get(Tag.Compression, 1)) not in COMPRESSION_INFO:
            raise NotImplementedError(f"TIFF compression {compression}")
        super()._setup()

    def load_prepare(self) -> None:
        if self._im is None:
            self.im = Image.new(
                self.mode, (self.tag_v2[Tag.ImageWidth], self.tag_v2[Tag.ImageLength]), None
            ).im
        super().load_prepare()

    def load(self) -> Any:
        try:
            return super().load()
        except OSError as error:
            if codec := _PARTLY_SUPPORTED.get(self.tag_v2.get(Tag.Compression, 1)):
                raise NotImplementedError(f"this TIFF's {codec} compression could not be decoded") from error
            raise


def previews(data: bytes, name: str, most: int) -> list[bool]:
    """For each picture, whether it is a thumbnail or a mask. The list stops at `most` + 1 entries.

    Pillow would take minutes to walk a long chain, and stops at a mask.
    """
    order, big = "<" if data.startswith(b"II") else ">", b"+" in data[2:4]
    place = struct.Struct(order + ("Q" if big else "I"))
    count = struct.Struct(order + ("Q" if big else "H"))
    entry_bytes = 4 + 2 * place.size  # a tag, a type, a count and a value
    found, link = dict[int, bool](), place.size
    try:
        while len(found) <= most and (at := place.unpack_from(data, link)[0]) and at not in found:
            first = at + count.size
            link = first + entry_bytes * count.unpack_from(data, at)[0]
            if not first < link <= len(data):
                raise EOFError
            tag, kind = struct.unpack_from(order + "HH", data, first)
            (bits,) = struct.unpack_from(
                order + ("H" if kind == _SHORT else "I"), data, first + 4 + place.size
            )
            found[at] = tag == _SUBFILE_TYPE and bool(bits & _PREVIEW_OR_MASK)
    except (struct.error, OverflowError, EOFError):
        warn(f"{name} is damaged or cut short, and has no page past {len(found) or 1}.")
    return list(found.values()) or [False]
