"""What the main process and a worker send to each other."""

import pickle
from array import array
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from foveal.errors import MediaError

if TYPE_CHECKING:
    from foveal.media.workers.connections import Connection


class DamagedPdfError(MediaError):
    """The file has a PDF's signature, but PDFium cannot read it."""


class NotVideoError(MediaError):
    """The file is in none of the video containers that Foveal reads."""


class Task(NamedTuple):
    """Run a generator, named as "module.function" in this package, as far as its first item."""

    function: str
    arguments: tuple[Any, ...]


class Preload(NamedTuple):
    """Import a module of this package, which a task will soon need. There is no reply."""

    module: str


class Reply(NamedTuple):
    kind: Literal["item", "end", "error", "progress"]
    value: Any = None
    warnings: tuple[str, ...] = ()


class Pixels(NamedTuple):
    mode: Literal["RGB", "RGBA"]
    size: tuple[int, int]
    stride: int  # bytes from the start of one row to the start of the next
    data: Any  # a PickleBuffer in the worker, which arrives as bytes
    stretched_size: tuple[int, int] | None = None  # the size at which its pixels are square
    orientation: int = 1  # as in EXIF
    colour_codes: tuple[int, int] = (2, 2)  # H.273 primaries and transfer curve; 2 means unspecified


class VideoInfo(NamedTuple):
    """All times are presentation times, in the stream's ticks."""

    size: tuple[int, int]  # as a player shows it: upright, and with square pixels
    stamps: "array[int]"  # the timestamps of the visible frames, in order
    key_stamps: "array[int]"  # the timestamps of the key frames
    last_length: int  # the duration of the last frame
    seconds_a_tick: float
    stated_rate: float
    counted: bool  # the file's own times are unreliable, so frames are counted from its start


def send(connection: "Connection", message: object) -> None:
    """Send a message. Any PickleBuffer in it is sent without being copied."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(message, 5, buffer_callback=buffers.append)
    connection.send((head, len(buffers)))
    for each in buffers:
        connection.send_bytes(each.raw())


def receive(connection: "Connection") -> Any:
    head, count = connection.recv()
    return pickle.loads(head, buffers=[connection.recv_bytes() for _ in range(count)])
