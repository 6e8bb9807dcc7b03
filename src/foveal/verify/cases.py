"""The prompts that are compared. Their media are drawn here, so they are the same everywhere."""

import io
from dataclasses import dataclass
from typing import Any

import av
from PIL import Image, ImageDraw

from foveal.media.outline import Size

FPS = 2.0
MAX_TOKENS = 16


@dataclass(frozen=True)
class Case:
    name: str
    question: str
    pictures: tuple[Image.Image, ...] = ()
    video: bytes | None = None

    @property
    def media(self) -> list[Any]:
        return [*self.pictures, *filter(None, [self.video])]


def cases(*, sees: bool, takes_video: bool, one_medium: bool, retrieves: bool) -> list[Case]:
    text = Case("text", "Explain in a few sentences why the sky is blue.")
    if not sees:
        return [text, Case("long text", "Continue this list: " + ", ".join(map(str, range(100, 180))))]
    # Wide, then tall, in sizes that fill no whole number of attention windows.
    pictures = (_scene((500, 120), 0.2, "OPEN 7 AM"), _scene((90, 380), 0.8, "EXIT"))
    if retrieves:
        return [
            Case("query", text.question),
            Case("wide page", "", pictures[:1]),
            Case("tall page", "", pictures[1:]),
        ]
    still = Case("two pictures", "Describe each of these pictures in detail.", pictures)
    if one_medium:
        still = Case("picture", "Describe this picture in detail.", pictures[:1])
    if not takes_video:
        return [text, still]
    return [text, still, Case("video", "Describe what happens in this video in detail.", video=_film())]


def _scene(size: Size, sun: float, words: str) -> Image.Image:
    width, height = size
    sky = Image.linear_gradient("L").resize(size)
    image = Image.composite(Image.new("RGB", size, "white"), Image.new("RGB", size, "dodgerblue"), sky)
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0.7 * height, width, height), "forestgreen")
    draw.circle((sun * width, 0.25 * height), min(size) / 6, "gold")
    draw.text((width / 2, 0.55 * height), words, "darkred", anchor="mm", font_size=min(size) / 4)
    return image


def _film() -> bytes:
    """The sun crosses the sky in 2.5 seconds, which at 2 frames a second is an odd number of them."""
    file, frames = io.BytesIO(), 25
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=10, width=208, height=144)
        for index in range(frames):
            frame = av.VideoFrame.from_image(_scene((208, 144), index / frames, "DAY"))  # type: ignore[no-untyped-call]
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()
