"""A TIFF's chain of pictures. Pillow would take minutes to walk a long one, and stops at a mask."""

import struct

from foveal.progress import log

_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101  # the lowest tag, and its bits for what is not a page
_SHORT = 3


def previews(data: bytes, name: str, most: int) -> list[bool]:
    """For each picture, whether it is a thumbnail or a mask. It stops just past `most`."""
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
        log.warning("%s is damaged or cut short, and has no page past %d.", name, len(found) or 1)
    return list(found.values()) or [False]
