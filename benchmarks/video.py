"""Time and memory to sample frames from longer and longer videos, beside a reader that decodes them all."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image

from benchmarks.machine import describe_machine
from benchmarks.measured import measured
from foveal.media.video_files import open_video
from foveal.media.videos import spread

SIZE, RATE, KEY_EVERY, FRAMES = (1280, 720), 30, 60, 32
READERS = ["foveal", "transformers"]


def write_video(path: Path, minutes: int) -> None:
    """A panning shot of two seconds, encoded once and repeated."""
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 200, 3), np.uint8))
    scene = np.asarray(noise.resize((SIZE[0] + 4 * KEY_EVERY, SIZE[1]), Image.Resampling.BICUBIC))
    shot = path.with_name("shot.mp4")
    with av.open(shot, "w") as container:
        stream = container.add_stream("libx264", rate=RATE, width=SIZE[0], height=SIZE[1])
        for index in range(KEY_EVERY):
            view = np.ascontiguousarray(scene[:, 4 * index : 4 * index + SIZE[0]])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view)))
        container.mux(stream.encode())
    with av.open(path, "w") as container:
        for repeat in range(minutes * 60 * RATE // KEY_EVERY):
            with av.open(shot) as source:
                own = source.streams.video[0]
                if repeat == 0:
                    stream = container.add_stream_from_template(own)
                for packet in filter(lambda each: each.size, source.demux(own)):
                    shift = repeat * own.duration
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    container.mux(packet)


def time_reader(name: str, path: Path) -> tuple[float, float]:
    """Seconds from the file's path to the last frame, and the most megabytes that worker processes held."""
    held = [0]
    if name == "transformers":
        from transformers.video_utils import load_video

        started = time.perf_counter()
        count = len(load_video(str(path), num_frames=FRAMES, backend="pyav")[0])
    else:
        started = time.perf_counter()
        video = open_video(path, path.name)
        workers = psutil.Process().children()
        frames = video.decode(spread(video.count, FRAMES))
        count = len(held := [sum(each.memory_info().rss for each in workers) for _ in frames])
    assert count == FRAMES
    return time.perf_counter() - started, max(held) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", nargs="+", type=int, default=[1, 10, 60])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--read", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.read:
        print(*time_reader(given.read[0], Path(given.read[1])))
        return

    print(f"{describe_machine()}; {FRAMES} frames of H.264 at {SIZE[0]}x{SIZE[1]}\n")
    print("| Minutes | File, MB | Foveal, s | transformers, s | Times sooner | Foveal, MB |\n|" + "---|" * 6)
    for minutes in given.minutes:
        with tempfile.TemporaryDirectory() as scratch:
            write_video(path := Path(scratch) / "video.mp4", minutes)
            runs = [measured("benchmarks.video", "--read", name, path) for name in READERS * given.rounds]
            seconds, workers_mb = zip(*(map(float, run.output.split()) for run in runs), strict=True)
            ours, theirs = (statistics.median(seconds[side::2]) for side in (0, 1))
            size, peak = path.stat().st_size / 1e6, max(run.peak_mb for run in runs[::2]) + max(workers_mb)
            print(
                f"| {minutes} | {size:,.0f} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f} | {peak:.0f} |"
            )


if __name__ == "__main__":
    main()
