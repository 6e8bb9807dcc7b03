"""Opens a video file by listing its packets. Only the parts around the sampled frames are decoded."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from foveal.media.files import Source, Version, version_of
from foveal.media.outline import Size
from foveal.media.pictures import check_size
from foveal.media.videos import Timeline, Video
from foveal.media.worker_files import WorkerFile, image_of
from foveal.media.workers.limits import FRAME_MEMORY_FACTOR
from foveal.media.workers.messages import VideoInfo
from foveal.notices import collected_warnings

_REMEMBERED_VIDEOS = 8


class _Listing(NamedTuple):
    stated_size: Size  # in the file's header
    info: VideoInfo
    warnings: tuple[str, ...]


def open_video(source: Source, name: str) -> Video:
    file = WorkerFile(source, name)
    if isinstance(source, bytes):
        stated_size, info, warnings = _list(source, name)
    else:
        stated_size, info, warnings = _list_once(source, name, version_of(source))
    for size in (stated_size, info.size):  # the limit may be lower than when the file was listed
        check_size(size, name)
    stamps, tick = np.asarray(info.stamps), info.seconds_a_tick
    timeline = Timeline((stamps - stamps[0]) * tick, info.last_length * tick, info.stated_rate)

    def decode(indices: Sequence[int]) -> Iterator[Image.Image]:
        wanted = stamps[timeline.on_screen(indices)].tolist()
        frames = file.stream("video_reading.frames", info, wanted, memory_factor=FRAME_MEMORY_FACTOR)
        return map(image_of, frames)

    return Video(info.size, bytes.fromhex(file.digest), timeline.count, timeline.rate, decode, warnings)


def _list(source: Source, name: str) -> _Listing:
    replies = WorkerFile(source, name).stream("video_reading.describe")
    with collected_warnings() as warnings, closing(replies):
        check_size(stated_size := next(replies), name)
        info = next(replies)
    return _Listing(stated_size, info, tuple(warnings))


@lru_cache(maxsize=_REMEMBERED_VIDEOS)
def _list_once(path: Path, name: str, version: Version) -> _Listing:
    """Listing reads the whole file, so the requests about the parts of one video share it."""
    return _list(path, name)
