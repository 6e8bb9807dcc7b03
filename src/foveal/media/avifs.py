"""An AVIF's colour space and pixel shape, which Pillow does not report."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

_MAX_PROPERTIES = 1 << 15  # an item refers to its properties by a 15-bit index


def display_info(data: bytes) -> dict[str, Any]:
    """Entries for the image's `info`, from the main item. A gain map or thumbnail has its own properties."""
    info: dict[str, Any] = {}
    with suppress(KeyError, IndexError, struct.error):  # an animation need not have a main item
        for kind, body in _main_properties(memoryview(data)):
            if kind == b"colr" and bytes(body[:4]) == b"nclx":
                # The decoder has already expanded a limited range, with the conversion from YUV.
                info["cicp"] = (*struct.unpack_from(">HH", body, 4), True)
            elif kind == b"pasp":
                width, height = struct.unpack_from(">II", body)
                info["aspect"] = height, width  # as for PNG: pixels in a unit of length, across and down
    return info


def _main_properties(file: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    meta = _child(file, b"meta")[4:]
    main_item = int.from_bytes(_child(meta, b"pitm")[4:])
    holder = _child(meta, b"iprp")
    properties = list(islice(_boxes(_child(holder, b"ipco")), _MAX_PROPERTIES))
    links = _child(holder, b"ipma")
    item_bytes, index_bytes = 4 if links[0] else 2, 2 if links[3] & 1 else 1
    at = 8
    while at < len(links):
        item, first = int.from_bytes(links[at : at + item_bytes]), at + item_bytes + 1
        at = first + links[first - 1] * index_bytes
        if item == main_item:
            for place in range(first, at, index_bytes):
                # The top bit marks an essential property, and the others count from 1.
                if index := int.from_bytes(links[place : place + index_bytes]) % (1 << 8 * index_bytes - 1):
                    yield properties[index - 1]
            return


def _child(parent: memoryview, wanted: bytes) -> memoryview:
    for kind, body in _boxes(parent):
        if kind == wanted:
            return body
    raise KeyError(wanted)


def _boxes(parent: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """The type and content of each box of the ISO base media file format."""
    while len(parent) >= 8:
        (size, kind), header = struct.unpack_from(">I4s", parent), 8
        if size == 1:
            (size,), header = struct.unpack_from(">Q", parent, 8), 16
        end = max(size or len(parent), header)
        yield kind, parent[header:end]
        parent = parent[end:]
