"""Picture files, ICC profiles and TIFF directories, built for the tests."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
from PIL import Image, ImageCms

from foveal.media.opening import open_medium
from foveal.notices import collected_warnings

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
D50 = (0.9642, 1.0, 0.8249)

pillow_heif.register_heif_opener()  # so that `saved` can write that format


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def shown(medium):
    """Its pixels, and the warnings that opening and decoding it gave."""
    with collected_warnings() as warnings:
        picture = open_medium(medium)
        image = picture.decode()
    assert (image.mode, image.size) == ("RGB", picture.size)
    return np.asarray(image, int), warnings


def quietly_shown(medium):
    pixels, warnings = shown(medium)
    assert warnings == []
    return pixels


def with_chunk(png, kind, body, *, last=False):
    """The PNG with one more chunk, after its header or else after its pixels."""
    chunk = struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    at = len(png) - 12 if last else 33
    return png[:at] + chunk + png[at:]


def patches(colours):
    """A row of flat squares, which a lossy codec keeps well. `centres` reads them back."""
    return Image.fromarray(np.asarray(colours, np.uint8)[None].repeat(32, 0).repeat(32, 1))


def centres(pixels):
    return pixels[16, 16::32]


def fixed(*values):
    return b"".join(struct.pack(">i", round(each * 65536)) for each in values)


def icc_profile(space, tags, device=b"mntr"):
    """An ICC profile of version 2."""
    tags = {b"wtpt": b"XYZ \0\0\0\0" + fixed(*D50), **tags}
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    connection = b"Lab " if space == b"CMYK" else b"XYZ "
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", start + len(body), 0x02100000, device, space, connection, b"acsp"
    )
    return (header + fixed(*D50)).ljust(128, b"\0") + table + body


def gamma_curve(gamma):
    return b"curv" + struct.pack(">4xIH", 1, round(gamma * 256))


def rgb_profile(red, green, blue, curve, **more):
    """From each primary's XYZ under D50."""
    primaries = {b"rXYZ": red, b"gXYZ": green, b"bXYZ": blue}
    tags = {name: b"XYZ \0\0\0\0" + fixed(*xyz) for name, xyz in primaries.items()}
    curves = dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve)
    return icc_profile(b"RGB ", tags | curves | {name.encode(): data for name, data in more.items()})


def tiff(*directories, data=b"", start=b"II*\0"):
    """Directories of one-number tags, 256 bytes apart from byte 256. `data` is at byte 16."""
    file = (start + struct.pack("<I", 256) + bytes(8) + data).ljust(256, b"\0")
    for tags in directories:
        tags = {256: 4, 257: 4, 258: 8, 259: 1, 262: 1, 273: 16, 278: 4, 279: 16} | tags
        following = struct.pack("<I", tags.pop("next", 0))
        entries = b"".join(struct.pack("<HHII", tag, 4, 1, tags[tag]) for tag in sorted(tags))
        file += (struct.pack("<H", len(tags)) + entries + following).ljust(256, b"\0")
    return file


def pixels(medium):
    picture = open_medium(medium)
    image = picture.decode()
    assert (image.mode, image.size) == ("RGB", picture.size)
    return np.asarray(image)
