"""Reads a PNG's metadata separately from its pixels.

Pillow refuses a file with over 1 MB of compressed metadata, decodes the whole picture to look for EXIF,
and ignores the cICP chunk. So the metadata is read here, and Pillow gets the file without it.
"""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngImageFile

SIGNATURE = b"\x89PNG\r\n\x1a\n"
MAX_METADATA_BYTES = 16 << 20  # the most that is read of the colour profile, the XMP or the EXIF

_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_METADATA_CHUNKS = (*_TEXT_CHUNKS, b"iCCP", b"eXIf", b"cICP")
_HEX_EXIF = b"Raw profile type exif"  # ImageMagick's form: three lines of heading, then hexadecimal
_TEXT_KEYS = {b"XML:com.adobe.xmp": "xmp", b"exif": "exif", _HEX_EXIF: "exif"}  # to Pillow's names
_LONGEST_KEYWORD = 79


def open_png(data: bytes) -> Image.Image:
    if data[12:16] == b"CgBI":
        raise NotImplementedError("Apple's CgBI variant of PNG")
    view, kept, kept_from = memoryview(data), io.BytesIO(), 0
    info: dict[str, Any] = {}
    for kind, start, end in _chunks(data):
        if kind in _METADATA_CHUNKS:
            kept.write(view[kept_from:start])
            kept_from = end
            _read_metadata(kind, view[start + 8 : end - 4], info)
    if kept_from:
        kept.write(view[kept_from:])
        kept.seek(0)
    image = PngImageFile(kept if kept_from else io.BytesIO(data))
    image.info.update(info.items())
    _scale_transparent_colour(image)
    return image


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The type, start and end of each whole chunk."""
    start, kind = len(SIGNATURE), b""
    while kind != b"IEND" and start + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        if (end := start + 12 + length) > len(data):
            return
        yield kind, start, end
        start = end


def _read_metadata(kind: bytes, body: memoryview, info: dict[str, Any]) -> None:
    """Only the first chunk for each key is read, which bounds the work. A broken one reads as None."""
    keyword = bytes(body[: _LONGEST_KEYWORD + 1]).partition(b"\0")[0]
    own_keys = {b"iCCP": "icc_profile", b"eXIf": "exif", b"cICP": "cicp"}
    key = own_keys.get(kind) or _TEXT_KEYS.get(keyword)
    if key is None or key in info:
        return
    info[key], rest = None, body[len(keyword) + 1 :]
    with suppress(zlib.error, ValueError, IndexError):
        if kind == b"cICP":
            primaries, transfer, _matrix, full_range = body
            info[key] = primaries, transfer, bool(full_range)
        elif kind == b"eXIf":
            info[key] = bytes(body[:MAX_METADATA_BYTES])
        elif keyword == _HEX_EXIF:
            info[key] = bytes.fromhex(_content(kind, rest).split(b"\n", 3)[3].decode())
        else:
            info[key] = _content(kind, rest)


def _content(kind: bytes, after_keyword: memoryview) -> bytes:
    content, compressed = bytes(after_keyword[:MAX_METADATA_BYTES]), kind != b"tEXt"
    if kind == b"iTXt":  # a compression flag and method, a language and a translated keyword come first
        content, compressed = content[2:].split(b"\0", 2)[2], bool(content[0])
    elif compressed:  # the compression method comes first
        content = content[1:]
    return zlib.decompressobj().decompress(content, MAX_METADATA_BYTES) if compressed else content


def _scale_transparent_colour(image: PngImageFile) -> None:
    """Pillow brings the samples to 8 bits, but leaves the colour that means transparent as it was stored."""
    if image.tile and (transparent := image.info.get("transparency")) is not None:
        stored = image.tile[0].args
        if stored == "RGB;16B":
            image.info["transparency"] = tuple(each >> 8 for each in transparent)
        elif stored in ("L;2", "L;4"):
            image.info["transparency"] = transparent * 255 // (2 ** int(stored[-1]) - 1)
