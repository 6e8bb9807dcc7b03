"""Finds the six seconds of a ten-minute film in which a rabbit appears, with --each and --choice.

The film is put together from the clips and pictures in ../shared/media, some of which show other animals.
"""

import argparse
import csv
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import av
from PIL import Image, ImageOps

import foveal

MEDIA = Path(__file__).parents[2] / "shared" / "media"
MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUESTION, LABELS = "Is there a rabbit in this video? Answer Yes or No.", ["Yes", "No"]
RATE, SIZE, LENGTH_S, SCENE_S = 5, (480, 270), 600, 13
RABBIT, RABBIT_FROM_S, RABBIT_TO_S = "videos/bunny_1s.webm", 373, 379
OTHERS = [
    "videos/bottles.mp4",
    "images/cat.png",
    "videos/flower.webm",
    "images/fox.avif",
    "videos/phone_rotated_bracelet.mp4",
    "images/elephant_progressive.jpg",
    "videos/vfr_city.mp4",
    "images/rocket.jpg",
    "images/coffee.webp",
    "images/exif_landscape_1.jpg",
]


def scene(name: str) -> Iterator[Image.Image]:
    """A clip in a loop, or a picture that stands still, at the film's rate and size."""
    if name.startswith("images"):
        return cycle([ImageOps.pad(Image.open(MEDIA / name).convert("RGB"), SIZE)])
    frames: list[Image.Image] = []
    with av.open(MEDIA / name) as clip:
        for frame in clip.decode(video=0):
            if frame.time >= len(frames) / RATE:
                frames.append(ImageOps.pad(frame.to_image(), SIZE))
    return cycle(frames)


def write_film(path: Path) -> None:
    rabbit, others = scene(RABBIT), [scene(name) for name in OTHERS]
    with av.open(path, "w") as film:
        stream = film.add_stream("libx264", RATE, {"preset": "ultrafast", "g": "25"})
        stream.width, stream.height = SIZE
        for second in range(LENGTH_S):
            shown = (
                rabbit if RABBIT_FROM_S <= second < RABBIT_TO_S else others[second // SCENE_S % len(others)]
            )
            for image in islice(shown, RATE):
                film.mux(stream.encode(av.VideoFrame.from_image(image)))
        film.mux(stream.encode())


def scan(model: foveal.Model, film: Path, table: Path, **options: Any) -> list[tuple[float, float, float]]:
    """Each window's start, its end, and the probability of a rabbit."""
    foveal.run_each(QUESTION, film, table, model, choice=LABELS, detail="low", **options)
    with table.open(newline="", encoding="utf-8") as file:
        return [
            (float(row["start"]), float(row["end"]), float(row["p(Yes)"])) for row in csv.DictReader(file)
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--work", type=Path, help="keeps the film and the tables, so that a run can resume")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.work or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        if not (film := work / "film.mp4").exists():
            write_film(film)
        with foveal.load(arguments.model, threads=arguments.threads) as model:
            windows = scan(model, film, work / "windows.csv", each=10, max_frames=3)
            windows.sort(key=lambda window: -window[2])
            start, end, _ = windows[0]
            seconds = scan(model, film, work / "seconds.csv", each=1, start=start, end=end, max_frames=1)
    print(f"The rabbit appears from {RABBIT_FROM_S} to {RABBIT_TO_S} s.")
    print(f"Windows in which the answer is Yes: {sum(each[2] > 0.5 for each in windows)} of {len(windows)}.")
    for title, rows in (("The likeliest windows", windows[:5]), ("Each second of the likeliest", seconds)):
        print(f"\n{title}:")
        for first, last, probability in rows:
            print(f"  {first:3.0f} to {last:3.0f} s  p(Yes) = {probability:.3f}")
    likeliest = sorted(seconds, key=lambda second: -second[2])[: RABBIT_TO_S - RABBIT_FROM_S]
    if sorted(second[0] for second in likeliest) != list(range(RABBIT_FROM_S, RABBIT_TO_S)):
        raise SystemExit("The six likeliest seconds are not the rabbit's.")


if __name__ == "__main__":
    main()
