"""Camera RAW files are refused. Many are TIFFs inside, of which Pillow would read only the thumbnail."""

import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, BinaryIO

from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from foveal.media.picture_errors import UnsupportedPictureError

_SIGNATURES = re.compile(
    b"|".join(
        [
            rb"II\*\0....CR\x02",  # Canon CR2
            rb"....ftypcrx ",  # Canon CR3
            rb"II....HEAPCCDR",  # Canon CRW
            rb"FUJIFILMCCD-RAW",  # Fujifilm RAF
            rb"\0MRM\0",  # Minolta MRW
            rb"IIR[OS]\x08\0|MMOR\0\0",  # Olympus ORF
            rb"IIU\0",  # Panasonic RW2 and Leica RWL
            rb"II\*\0....IIII|MM\0\*....MMMM",  # Phase One IIQ
            rb"FOVb",  # Sigma X3F
        ]
    ),
    re.DOTALL,
)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
_SENSOR_PHOTOMETRICS = (32803, 34892)  # a colour filter array, and linear sensor values
# The compression codes of Sony, Epson, Samsung, Nikon, Kodak and Pentax.
_SENSOR_COMPRESSIONS = (32767, 32769, 32770, 34713, 65000, 65535)
_MAX_DIRECTORIES = 8  # cameras put the sensor's data in one of the first few


def refuse_file(file: BinaryIO, name: str) -> None:
    file.seek(0)
    start = file.read(16)
    if _SIGNATURES.match(start):
        raise _refusal(name)
    if start.startswith(_TIFF_SIGNATURES):
        with suppress(SyntaxError, ValueError, TypeError, struct.error):  # the TIFF reader reports damage
            for tags in _directories(file, start[:8]):
                refuse_tags(tags, name)


def refuse_tags(tags: Mapping[int, Any], name: str) -> None:
    """Refuse a TIFF directory that holds sensor data, or a thumbnail whose real image is in a SubIFD."""
    if (
        Tag.DNGVersion in tags
        or tags.get(Tag.PhotometricInterpretation) in _SENSOR_PHOTOMETRICS
        or tags.get(Tag.Compression) in _SENSOR_COMPRESSIONS
        or (tags.get(Tag.NewSubfileType) == 1 and Tag.SubIFDs in tags)
    ):
        raise _refusal(name)


def _directories(file: BinaryIO, header: bytes) -> Iterator[ImageFileDirectory_v2]:
    waiting = [ImageFileDirectory_v2(header).next]
    for _ in range(_MAX_DIRECTORIES):
        if not waiting or not (offset := waiting.pop(0)):
            return
        file.seek(offset)
        tags = ImageFileDirectory_v2(header)
        tags.load(file)
        yield tags
        below = tags.get(Tag.SubIFDs, ())
        waiting += filter(None, [*(below if isinstance(below, tuple) else [below]), tags.next])


def _refusal(name: str) -> UnsupportedPictureError:
    return UnsupportedPictureError(
        f"{name} is a camera RAW file, which is not supported. Export it from a photo editor as JPEG or PNG."
    )
