"""Processes a large image a few rows at a time, so that no full-size copy is made."""

import hashlib
from collections.abc import Iterator

from PIL import Image

_STRIP_PIXELS = 1 << 18


def strips(image: Image.Image) -> Iterator[tuple[int, int, int, int]]:
    """Boxes of whole rows, from the top down."""
    rows = max(_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        yield 0, top, image.width, min(top + rows, image.height)


def pixel_digest(image: Image.Image) -> bytes:
    digest = hashlib.sha256(f"pixels{image.size}".encode())
    for box in strips(image):
        digest.update(image.crop(box).tobytes())
    return digest.digest()
