"""Video files, through PyAV. Opening one lists its packets; only sampled frames' surroundings are decoded."""

import hashlib
import io
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from numpy.typing import NDArray
from PIL import Image

from foveal.errors import MediaError
from foveal.media.files import Source, open_file, stamp_of
from foveal.media.pictures import TO_UPRIGHT, check_size, upright_rgb
from foveal.media.videos import Timeline, Video
from foveal.progress import log

# FFmpeg knows more formats, but playlists among them would make it open other files and URLs.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg"
_SOUNDS = "mp3,wav,flac,aac,aiff"  # opened only to say what they are
# The signs of a display matrix's a, b, c and d, to the EXIF orientation that means the same.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


Stamps = NDArray[np.int64]  # presentation times, in the stream's ticks


class NotVideoError(MediaError):
    """The file is in none of the containers."""


@dataclass(frozen=True)
class _File:
    name: str
    open: Callable[[], AbstractContextManager[BinaryIO]]

    @contextmanager
    def stream(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        with self.open() as file:
            try:
                # A file object, so that no name is taken for a protocol such as "concat:".
                options = {"format_whitelist": f"{_CONTAINERS},{_SOUNDS}", "protocol_whitelist": "none"}
                container = av.open(file, "r", container_options=options, metadata_errors="replace")
            except (av.FFmpegError, OSError, ValueError) as error:
                raise NotVideoError(f"{self.name} cannot be opened as a video.") from error
            with container:
                try:
                    yield container, self._pictures(container)
                except av.FFmpegError as error:
                    raise MediaError(f"{self.name} is damaged: {error.strerror}. Copy it again.") from error

    def _pictures(self, container: InputContainer) -> VideoStream:
        moving = [
            each for each in container.streams.video if not each.disposition & each.disposition.attached_pic
        ]
        if not moving:
            raise MediaError(f"{self.name} has no picture track. Give a video, not sound alone.")
        best = container.streams.best("video")
        stream = next((each for each in moving if each is best), moving[0])
        if stream.codec_context is None:
            raise MediaError(f"{self.name} uses a codec that Foveal cannot decode. Convert it to H.264.")
        check_size((stream.width or 1, stream.height or 1), self.name)
        return stream


def open_video(source: Source, name: str) -> Video:
    file = _File(name, (lambda: io.BytesIO(source)) if isinstance(source, bytes) else _unchanging(source))
    with file.stream() as (container, stream):
        first = next(_decoded(stream, container.demux(stream)), None)
        if first is None:
            raise MediaError(f"{name} has no frame that can be decoded. Copy or convert it again.")
        size, start = _upright(first).size, first.pts or 0
    with file.stream() as (container, stream):
        stamps, keys, last_length, restarts = _list_packets(container, stream, name)
        counted = restarts or _guesses_stamps(container, stream)
        tick, stated_rate = float(stream.time_base or 1), float(stream.average_rate or 0)
    if not counted:
        stamps = stamps[stamps >= start]  # a recording can begin before its first key frame
    if not len(stamps):
        raise MediaError(f"{name} gives its frames no times. Convert it to MP4.")
    timeline = Timeline((stamps - stamps[0]) * tick, last_length * tick, stated_rate)
    with file.open() as opened:
        digest = hashlib.file_digest(opened, "sha256").digest()  # type: ignore[call-overload]

    def decode(indices: Sequence[int]) -> Iterator[Image.Image]:
        wanted = stamps[timeline.on_screen(indices)].tolist()
        return map(
            _upright, _frames(file, keys[:0], wanted, stamps) if counted else _frames(file, keys, wanted)
        )

    return Video(size, digest, timeline.count, timeline.rate, decode)


def _unchanging(path: Path) -> Callable[[], AbstractContextManager[BinaryIO]]:
    """Frames are read long after the file was hashed, and must not be cached under another's hash."""
    states = set()
    absolute = path.expanduser().absolute()

    @contextmanager
    def opened() -> Iterator[BinaryIO]:
        with open_file(absolute) as file:
            states.add(stamp_of(file))
            if len(states) > 1:
                raise MediaError(f"{path} changed while it was in use. Give it again.")
            yield file

    return opened


def _guesses_stamps(container: InputContainer, stream: VideoStream) -> bool:
    """These store no time for each frame, and FFmpeg's guesses are wrong after a seek or a reordering."""
    kind = container.format.name
    return kind == "mpeg" or (kind in ("avi", "asf") and bool(stream.codec_context.has_b_frames))


class _Packets(NamedTuple):
    stamps: Stamps  # of the visible frames, in order
    keys: Stamps
    last_length: int
    restarts: bool  # the clock goes back, as where recordings were joined, so the stamps are counted anew


def _list_packets(container: InputContainer, stream: VideoStream, name: str) -> _Packets:
    stamps, keys, last = array("q"), array("q"), (-(1 << 63), 0)
    end = 0.0  # of any track, in seconds
    with suppress(av.FFmpegError):  # the file ends early
        for packet in container.demux():
            if not packet.size or packet.pts is None:
                continue
            end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream_index == stream.index and packet.is_keyframe:
                keys.append(packet.pts)
            if packet.stream_index == stream.index and not packet.is_discard:  # or an edit list hides it
                stamps.append(packet.pts)
                last = max(last, (packet.pts, packet.duration or 0))
    if end + 1 < (promised := (container.duration or 0) / av.time_base):
        log.warning(
            "%s is cut short, at %.1f of %.1f seconds. The model sees that part.", name, end, promised
        )
    ordered, length = np.unique(stamps), last[1]
    restarts = len(ordered) > 1 and bool((np.diff(keys) <= 0).any())
    if restarts:
        length = int(length or np.median(np.diff(ordered)))
        ordered = np.arange(len(stamps)) * length
    return _Packets(ordered, np.unique(keys), length, restarts)


def _frames(
    file: _File, keys: Stamps, wanted: Sequence[int], in_order: Stamps | None = None
) -> Iterator[av.VideoFrame]:
    """A frame for each stamp. In place of one that is damaged comes the nearest that is not.

    Stamps `in_order` are dealt out to the frames as they are decoded from the start, in place of their own.
    """
    frame, warned = None, False
    with closing(_Seeker(file, keys)) as seeker:
        for stamp in wanted:
            key = int(np.searchsorted(keys, stamp, side="right")) - 1
            if frame is None or (key >= 0 and keys[key] > (frame.pts or 0)):
                frames = seeker.frames_around(key, stamp)
                if in_order is not None:
                    frames = map(_stamped, frames, map(int, in_order))
            while (frame is None or (frame.pts or 0) < stamp) and (following := next(frames, None)):
                frame = following
            if frame is None:
                raise MediaError(f"{file.name} is damaged: its frames do not decode. Copy it again.")
            if (frame.pts != stamp or frame.is_corrupt) and not warned:
                log.warning("%s is damaged. The model sees the nearest frames that decode.", file.name)
                warned = True
            yield frame


def _stamped(frame: av.VideoFrame, stamp: int) -> av.VideoFrame:
    frame.pts = stamp
    return frame


class _Seeker:
    def __init__(self, file: _File, keys: Stamps) -> None:
        self._file, self._keys = file, keys
        self._stack = ExitStack()
        self._open()

    def close(self) -> None:
        self._stack.close()

    def frames_around(self, key: int, stamp: int) -> Iterator[av.VideoFrame]:
        """With intra refresh, the frames just after a key frame decode only from the one before it."""
        while True:
            frames = self._frames_from(key)
            first = list(islice(frames, 1))
            if key <= 0 or (first and (first[0].pts or 0) <= stamp):
                return chain(first, frames)
            key -= 1

    def _frames_from(self, key: int) -> Iterator[av.VideoFrame]:
        """Decode from key frame number `key`. If a seek overshoots it, try an earlier one, then the start."""
        for target in [each for each in (key, key - 1) if each > 0]:
            with suppress(av.FFmpegError):
                self._container.seek(int(self._keys[target]), stream=self._stream)
                if packets := self._skip_to(key):
                    return _decoded(self._stream, packets)
        self.close()
        self._open()
        return _decoded(
            self._stream, self._container.demux(self._stream) if key <= 0 else self._skip_to(key) or ()
        )

    def _open(self) -> None:
        self._container, self._stream = self._stack.enter_context(self._file.stream())
        self._stream.thread_type = "AUTO"

    def _skip_to(self, key: int) -> "Iterator[av.Packet[Any]] | None":
        packets = self._container.demux(self._stream)
        found = next((each for each in packets if each.pts is not None and each.pts >= self._keys[key]), None)
        return chain([found], packets) if found is not None and found.pts == self._keys[key] else None


def _decoded(stream: VideoStream, packets: "Iterable[av.Packet[Any]]") -> Iterator[av.VideoFrame]:
    with suppress(av.FFmpegError):  # the file ends early
        for packet in packets:
            with suppress(av.FFmpegError):  # the caller sees which frames are missing
                yield from stream.decode(packet)


def _upright(frame: av.VideoFrame) -> Image.Image:
    if any(each.is_alpha for each in frame.format.components):
        image = upright_rgb(Image.fromarray(frame.to_ndarray(format="rgba")))
    else:
        image = Image.fromarray(frame.to_ndarray(format="rgb24"))
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    a, b, _, c, d = np.sign(np.frombuffer(bytes(matrix), np.int32)[:5]).tolist()
    turn = TO_UPRIGHT.get(_ORIENTATIONS.get((a, b, c, d), 1))
    return image if turn is None else image.transpose(turn)
