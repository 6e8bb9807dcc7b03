"""Opens a video file by listing its packets. Only the parts around the sampled frames are decoded."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
from PIL import Image

from foveal.media.files import Source
from foveal.media.pictures import check_size
from foveal.media.videos import Timeline, Video
from foveal.media.worker_files import WorkerFile, image_of
from foveal.media.workers.limits import FRAME_MEMORY_FACTOR
from foveal.media.workers.messages import VideoInfo


def open_video(source: Source, name: str) -> Video:
    file = WorkerFile(source, name)
    with closing(file.stream("video_reading.describe")) as replies:
        check_size(next(replies), name)
        info: VideoInfo = next(replies)
    check_size(info.size, name)
    stamps, tick = np.asarray(info.stamps), info.seconds_a_tick
    timeline = Timeline((stamps - stamps[0]) * tick, info.last_length * tick, info.stated_rate)

    def decode(indices: Sequence[int]) -> Iterator[Image.Image]:
        wanted = stamps[timeline.on_screen(indices)].tolist()
        frames = file.stream("video_reading.frames", info, wanted, memory_factor=FRAME_MEMORY_FACTOR)
        return map(image_of, frames)

    return Video(info.size, bytes.fromhex(file.digest), timeline.count, timeline.rate, decode)
