"""Lists a video's packets and decodes its sampled frames, with PyAV. This runs in a worker process."""

import os
import statistics
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from foveal.errors import MediaError
from foveal.media.files import Source, open_source
from foveal.media.workers.child import report_progress
from foveal.media.workers.messages import NotVideoError, Pixels, VideoInfo
from foveal.media.workers.video_display import displayed, displayed_size
from foveal.notices import warn

# FFmpeg knows more formats, but playlists among them would make it open other files and URLs.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg"
_AUDIO_FORMATS = "mp3,wav,flac,aac,aiff"  # opened only so that the error can say that they are audio
# A title that is not UTF-8 must not stop a video. PyAV 19 sees to that itself, and has no such argument.
_METADATA_OPTIONS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)
_PROGRESS_BYTES = 1 << 20
_PIXELS_IN_FLIGHT = 32_000_000  # each decoding thread holds frames of its own
_MAX_THREADS = 16

Packets = Iterator["av.Packet[Any]"]


@dataclass(frozen=True)
class _File:
    source: Source
    name: str

    @contextmanager
    def stream(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        with open_source(self.source) as file:
            try:
                # A file object, so that no name is taken for a protocol such as "concat:".
                options = {
                    "format_whitelist": f"{_CONTAINERS},{_AUDIO_FORMATS}",
                    "protocol_whitelist": "none",
                }
                container = av.open(file, "r", container_options=options, **_METADATA_OPTIONS)
            except (av.FFmpegError, OSError, ValueError) as error:
                raise NotVideoError(f"{self.name} cannot be opened as a video.") from error
            with container:
                try:
                    yield container, self._video_stream(container)
                except av.FFmpegError as error:
                    raise MediaError(f"{self.name} is damaged: {error.strerror}. Copy it again.") from error

    def _video_stream(self, container: InputContainer) -> VideoStream:
        moving = [
            each for each in container.streams.video if not each.disposition & each.disposition.attached_pic
        ]
        if not moving:
            raise MediaError(f"{self.name} has no video track. Give a video, not sound alone.")
        best = container.streams.best("video")
        stream = next((each for each in moving if each is best), moving[0])
        if stream.codec_context is None:
            raise MediaError(f"{self.name} uses a codec that Foveal cannot decode. Convert it to H.264.")
        return stream


def describe(source: Source, name: str) -> Iterator[tuple[int, int] | VideoInfo]:
    """Yield the header's size, which the caller can refuse before any decoding, and then the VideoInfo."""
    file = _File(source, name)
    with file.stream() as (container, stream):
        yield stream.width or 1, stream.height or 1
        first = next(_decoded(stream, _packets(container, stream)), None)
        if first is None:
            raise MediaError(f"{name} has no frame that can be decoded. Copy or convert it again.")
        size, start = displayed_size(first, stream), first.pts or 0
        del first
    with file.stream() as (container, stream):
        stamps, keys, last_length, restarts = _list_packets(container, stream, name)
        counted = restarts or _guesses_stamps(container, stream)
        tick, stated_rate = float(stream.time_base or 1), float(stream.average_rate or 0)
    # A recording can begin before its first key frame.
    stamps = array("q", (each for each in stamps if counted or each >= start))
    if not stamps:
        raise MediaError(f"{name} has no timestamps for its frames. Convert it to MP4.")
    yield VideoInfo(size, stamps, array("q", keys), last_length, tick, stated_rate, counted)


def frames(source: Source, name: str, info: VideoInfo, wanted: Sequence[int]) -> Iterator[Pixels]:
    """Yield a frame for each timestamp. A damaged frame is replaced by the nearest one that decodes."""
    frame, warned, keys = None, False, () if info.counted else info.key_stamps
    with closing(_Seeker(_File(source, name), keys)) as seeker:
        for stamp in wanted:
            key = bisect_right(keys, stamp) - 1
            if frame is None or (key >= 0 and keys[key] > (frame.pts or 0)):
                decoded = seeker.frames_around(key, stamp)
                if info.counted:
                    decoded = map(_stamped, decoded, info.stamps)
            while (frame is None or (frame.pts or 0) < stamp) and (following := next(decoded, None)):
                frame = following
            if frame is None:
                raise MediaError(f"{name} is damaged: its frames do not decode. Copy it again.")
            if (frame.pts != stamp or frame.is_corrupt) and not warned:
                warn(f"{name} is damaged. The model sees the nearest frames that decode.")
                warned = True
            yield displayed(frame, seeker.stream, info.size)


def _packets(container: InputContainer, *streams: VideoStream) -> Packets:
    """A video may be of any length, so the time limit starts again with each megabyte that is read."""
    unreported = 0
    for packet in container.demux(*streams):
        if (unreported := unreported + packet.size) >= _PROGRESS_BYTES:
            unreported = 0
            report_progress()
        yield packet


def _guesses_stamps(container: InputContainer, stream: VideoStream) -> bool:
    """Whether FFmpeg has to guess the timestamps. Its guesses are wrong after a seek or with B-frames."""
    kind = container.format.name
    return kind == "mpeg" or (kind in ("avi", "asf") and bool(stream.codec_context.has_b_frames))


class _PacketList(NamedTuple):
    stamps: Sequence[int]  # of the visible frames, in order
    keys: Sequence[int]
    last_length: int
    restarts: bool  # the clock goes back, as where recordings were joined, so the stamps are counted anew


def _list_packets(container: InputContainer, stream: VideoStream, name: str) -> _PacketList:
    stamps, keys, last = array("q"), array("q"), (-(1 << 63), 0)
    end = 0.0  # of any track, in seconds
    with suppress(av.FFmpegError):  # the file ends early
        for packet in _packets(container):
            if not packet.size or packet.pts is None:
                continue
            end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream_index == stream.index and packet.is_keyframe:
                keys.append(packet.pts)
            if packet.stream_index == stream.index and not packet.is_discard:  # edit lists discard frames
                stamps.append(packet.pts)
                last = max(last, (packet.pts, packet.duration or 0))
    if end + 1 < (promised := (container.duration or 0) / av.time_base):
        warn(f"{name} is cut short, at {end:.1f} of {promised:.1f} seconds. The model sees that part.")
    ordered, length = sorted(set(stamps)), last[1]
    restarts = len(ordered) > 1 and any(later <= earlier for earlier, later in pairwise(keys))
    if restarts:
        length = int(length or statistics.median(later - earlier for earlier, later in pairwise(ordered)))
        ordered = [index * length for index in range(len(stamps))]
    return _PacketList(ordered, sorted(set(keys)), length, restarts)


def _stamped(frame: av.VideoFrame, stamp: int) -> av.VideoFrame:
    frame.pts = stamp
    return frame


class _Seeker:
    def __init__(self, file: _File, keys: Sequence[int]) -> None:
        self._file, self._keys = file, keys
        self._stack = ExitStack()
        self._open()

    def close(self) -> None:
        self._stack.close()

    def frames_around(self, key: int, stamp: int) -> Iterator[av.VideoFrame]:
        """Decode from early enough to reach `stamp`. Intra refresh can need an earlier key frame."""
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
                self._container.seek(self._keys[target], stream=self.stream)
                if packets := self._skip_to(key):
                    return _decoded(self.stream, packets)
        self.close()
        self._open()
        return _decoded(
            self.stream, _packets(self._container, self.stream) if key <= 0 else self._skip_to(key) or ()
        )

    def _open(self) -> None:
        self._container, self.stream = self._stack.enter_context(self._file.stream())
        fitting = _PIXELS_IN_FLIGHT // max(self.stream.width * self.stream.height, 1)
        self.stream.thread_type = "AUTO"
        self.stream.thread_count = max(1, min(fitting, (os.cpu_count() or 1) + 1, _MAX_THREADS))

    def _skip_to(self, key: int) -> Packets | None:
        packets = _packets(self._container, self.stream)
        found = next((each for each in packets if each.pts is not None and each.pts >= self._keys[key]), None)
        return chain([found], packets) if found is not None and found.pts == self._keys[key] else None


def _decoded(stream: VideoStream, packets: "Iterable[av.Packet[Any]]") -> Iterator[av.VideoFrame]:
    with suppress(av.FFmpegError):  # the file ends early
        for packet in packets:
            with suppress(av.FFmpegError):  # the caller sees which frames are missing
                yield from stream.decode(packet)
