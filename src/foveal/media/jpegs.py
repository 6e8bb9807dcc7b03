"""Decodes a JPEG, optionally at a reduced size, even if it has arithmetic coding or no end marker."""

import hashlib
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from foveal.media.strips import pixel_digest
from foveal.notices import warn

REDUCTIONS = (1, 2, 4, 8)  # libjpeg can divide each side by these while it decodes
HEADER_BYTES = 16 << 20  # enough for the metadata before the frame header

_END_MARKER = b"\xff\xd9"
_END_OF_IMAGE, _START_OF_SCAN = 0xD9, 0xDA
# A marker that starts a segment or ends the image. Stuffed bytes and restart markers are part of a scan.
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_RESTART_MARKER = re.compile(rb"\xff[\xd0-\xd7]")
# The markers of the frame header, which name the coding process.
_SEQUENTIAL, _PROGRESSIVE, _LOSSLESS = (0xC0, 0xC1, 0xC9), (0xC2, 0xCA), 0xC3
_UNSUPPORTED = {
    **dict.fromkeys((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE), "hierarchical JPEG"),
    0xCB: "lossless JPEG with arithmetic coding",
    0xF7: "JPEG-LS",
}
_FRAMES = (*_SEQUENTIAL, *_PROGRESSIVE, _LOSSLESS, *_UNSUPPORTED)
_COEFFICIENTS = 64


class _Segment(NamedTuple):
    marker: int
    body: bytes
    end: int


def check_supported(data: bytes) -> None:
    frame = _first(data, _FRAMES)
    if frame.marker in _UNSUPPORTED:
        raise NotImplementedError(_UNSUPPORTED[frame.marker])
    if len(frame.body) >= 3 and frame.body[0] != 8:
        raise NotImplementedError(f"{frame.body[0]}-bit JPEG")
    if frame.body[1:3] == b"\0\0":
        raise NotImplementedError("a JPEG that states its height after its pixels")


def is_reducible(data: bytes) -> bool:
    """libjpeg cannot scale a lossless JPEG."""
    return _first(data, _FRAMES).marker in (*_SEQUENTIAL, *_PROGRESSIVE)


def has_one_scan(data: bytes) -> bool:
    """Whether libjpeg can decode it in one pass. If not, it keeps all full-size coefficients in memory."""
    frame, scan = _first(data, _FRAMES), _first(data, (_START_OF_SCAN,))
    return frame.marker in _SEQUENTIAL and scan.body[:1] == frame.body[5:6]  # the counts of components


def decode(data: bytes, name: str, reduction: int = 1) -> Image.Image:
    if data.endswith(_END_MARKER) or _first(data, (_END_OF_IMAGE,)).marker:
        return _load(data, reduction)
    # libjpeg pads a scan that ends early and reports no error. So the file is decoded with different
    # endings: if it is whole, the decoder reads none of them, and the pixels are the same.
    data = data.rstrip(b"\xff")
    if _has_every_scan(data):
        with_noise = {pixel_digest(_load(data + each + _END_MARKER, reduction)) for each in _noises(data)}
        if with_noise == {pixel_digest(image := _load(data + _END_MARKER, reduction))}:
            warn(f"{name} is a JPEG without its end marker. It was read to its last row.")
            return image
    raise EOFError("the file is cut short, and part of the image is missing")


def _load(data: bytes, reduction: int) -> Image.Image:
    image = JpegImageFile(io.BytesIO(data))
    if _first(data, _FRAMES).marker in (0xC9, 0xCA):
        image.decodermaxblock = len(data)  # libjpeg's arithmetic decoder cannot pause for more input
    if reduction > 1:
        image.draft(None, (max(image.width // reduction, 1), max(image.height // reduction, 1)))
    image.load()
    return image


def _segments(data: bytes) -> Iterator[_Segment]:
    """The segments of the main image. A thumbnail's markers lie inside a segment, so they are skipped."""
    at = 0
    while found := _MARKER.search(data, at):
        marker, start = found[0][1], found.end()
        if marker == _END_OF_IMAGE:
            yield _Segment(marker, b"", start)
            return
        if (at := start + max(int.from_bytes(data[start : start + 2]), 2)) > len(data):
            return
        yield _Segment(marker, data[start + 2 : at], at)


def _first(data: bytes, markers: tuple[int, ...]) -> _Segment:
    return next((each for each in _segments(data) if each.marker in markers), _Segment(0, b"", 0))


def _has_every_scan(data: bytes) -> bool:
    """Whether the scans bring every coefficient of every component to its full precision."""
    frame, finished = _first(data, _FRAMES), set[tuple[int, int]]()
    for marker, body, _ in _segments(data):
        if marker == _START_OF_SCAN:
            first, last, bits = body[-3:] if frame.marker in _PROGRESSIVE else (0, _COEFFICIENTS - 1, 0)
            if bits % 16 == 0:  # no low bits are left for a later scan
                finished |= {(component, at) for component in body[1:-3:2] for at in range(first, last + 1)}
    return len(finished) >= frame.body[5] * _COEFFICIENTS


def _noises(data: bytes) -> Iterator[bytes]:
    """Random bytes that continue the last scan, with a restart marker in case the file was cut before one.

    One sequence could by chance be the end-of-block code, so there are two, with opposite bits.
    """
    last_scan = max(each.end for each in _segments(data) if each.marker == _START_OF_SCAN)
    restarts = sum(1 for _ in _RESTART_MARKER.finditer(data, last_scan))
    for flipped in (0x00, 0xFF):
        noise = bytes(each ^ flipped for each in hashlib.shake_128().digest(256)).replace(b"\xff", b"")
        yield noise + bytes([0xFF, 0xD0 + restarts % 8]) + noise
