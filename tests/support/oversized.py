"""Small inputs that are each just past one stated limit, or far past it."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from tests.support.films import write_film


def png(**chunks):
    named = [name.encode() + data for name, data in {**chunks, "IEND": b""}.items()]
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in named)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def blank_png(side):
    rows = bytes(side * (1 + (side + 7) // 8))
    return png(IHDR=struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0), IDAT=zlib.compress(rows, 1))


def blank_pdf(pages):
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Kids [%s] /Count %d /MediaBox [0 0 600 800] >>"
        % (b" ".join(b"%d 0 R" % (3 + each) for each in range(pages)), pages),
        *[b"<< /Type /Page /Parent 2 0 R >>"] * pages,
    ]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % each for each in enumerate(objects, 1))
    return b"%PDF-1.7\n" + body + b"trailer\n<< /Root 1 0 R >>\n%%EOF\n"


def blank_tiff(pages):
    tags = {256: 1, 257: 1, 258: 8, 262: 1, 273: 0, 279: 1}
    page = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", tag, 4, 1, tags[tag]) for tag in tags)
    links = [struct.pack("<I", 8 + number * (len(page) + 4)) for number in range(pages)]
    return b"II*\0" + b"".join(link + page for link in links) + bytes(4)


def long_gif(frames):
    Image.new("P", (1, 1)).save(file := io.BytesIO(), "GIF")
    start = file.getvalue().index(b",\0\0\0\0")
    return file.getvalue()[:start] + file.getvalue()[start:-1] * frames + b";"


def nested(depth):
    schema = {"type": "string"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def oversized(scratch):
    """Each one's medium, its options, and words of its refusal."""
    day = write_film(scratch / "day.mkv", times=[0, 86_400_000])
    everything, dot = {"fps": 1000, "max_frames": 10**12}, np.zeros((1, 1, 3), np.uint8)
    with (huge := scratch / "huge.png").open("wb") as file:
        file.write(blank_png(8))
        file.truncate(2 << 30)  # a hole, which takes no room
    return {
        "256 million pixels": (blank_png(16_000), {}, "250,000,000"),
        "900 million pixels": (blank_png(30_000), {}, "250,000,000"),
        "An array of 900 million": (np.broadcast_to(dot, (30_000, 30_000, 3)), {}, "250,000,000"),
        "A picture file of 2 GiB": (huge, {}, "1,073,741,824 bytes"),
        "A day at 1,000 frames a second": (day, everything, "20,000 frames"),
        "A million frames in memory": (np.broadcast_to(dot, (10**6, 99, 99, 3)), {}, "20,000 frames"),
        "A GIF of 20,001 frames": (long_gif(20_001), {"fps": 1}, "20,000 frames"),
        "A PDF of 2,000 pages, past the context": (blank_pdf(2000), {}, "--pages"),
        "A PDF of 2,049 pages": (blank_pdf(2049), {}, "up to 2,048"),
        "A PDF of 100,001 pages": (blank_pdf(100_001), {"pages": 1}, "100,000 pages"),
        "A TIFF of 2,000 pages, past the context": (blank_tiff(2000), {}, "--pages"),
        "A TIFF of 50,000 pages": (blank_tiff(50_000), {}, "up to 2,048"),
        "A TIFF of 100,001 pages": (blank_tiff(100_001), {"pages": 1}, "100,000 pages"),
        "A schema 100,000 deep": (dot, {"schema": nested(100_000)}, "more than 64 deep"),
        "A schema of 2 MB": (dot, {"schema": {"const": "x" * 2_000_000}}, "1,048,576 bytes"),
    }
