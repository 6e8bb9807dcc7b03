"""Questions with known answers: from a file, and about seeded documents, charts and scenes."""

import io
import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import av
import pypdfium2
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFilter, ImageFont

Asked = list[tuple[str, str]]  # questions and their answers

_NAMES = ("Alder", "Birch", "Cedar", "Hazel", "Juniper", "Laurel", "Maple", "Poplar", "Rowan", "Willow")
_GOODS = (
    "Paper",
    "Cables",
    "Lamps",
    "Chairs",
    "Brushes",
    "Folders",
    "Gloves",
    "Batteries",
    "Towels",
    "Hooks",
)
_CITIES = ("Lisbon", "Oslo", "Dublin", "Madrid", "Vienna", "Prague", "Athens", "Warsaw", "Berlin", "Rome")
_COLOURS = ("red", "blue", "yellow", "purple", "orange", "black", "pink")
_CORNERS = {"circle": 64, "square": 4, "triangle": 3}


@dataclass(frozen=True)
class Question:
    kind: str
    medium: Path
    text: str
    answers: Sequence[str]

    def is_answered(self, reply: str) -> bool:
        """One of the answers is in the reply, as whole words."""
        return any(re.search(rf"\b{re.escape(each)}\b", reply, re.IGNORECASE) for each in self.answers)

    @property
    def is_video(self) -> bool:
        return self.medium.suffix in (".mp4", ".mov", ".webm")

    def picture(self) -> Path | Image.Image:
        """A PDF gives the page that the question names, or its first. A video gives its middle frame."""
        if self.medium.suffix == ".pdf":
            named = re.search(r"page (\d+)", self.text)
            with pypdfium2.PdfDocument(self.medium) as document:
                document.init_forms()
                return document[int(named[1]) - 1 if named else 0].render(scale=2).to_pil().copy()
        if self.is_video:
            with av.open(self.medium) as video:
                frames = list(video.decode(video=0))
            frame = frames[len(frames) // 2]
            return frame.to_image().rotate(frame.rotation, expand=True)
        return self.medium


def read_questions(path: Path) -> Iterator[Question]:
    """JSON lines with `media`, a path from the file's folder, `question` and `answers`."""
    for line in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        yield Question("real", path.parent / line["media"], line["question"], line.get("answers", ()))


def generated_questions(folder: Path, pictures: int, seed: int = 0) -> Iterator[Question]:
    """That many media of each kind, with two questions about each."""
    makers: dict[str, Callable[[random.Random], tuple[Image.Image, Asked]]]
    makers = {"documents": _invoice, "charts": _chart, "scenes": _scene}
    for kind, make in makers.items():
        for index in range(pictures):
            picture, asked = make(random.Random(f"{seed} {kind} {index}"))
            picture.convert("RGB").save(path := folder / f"{kind}-{index}.png")
            yield from (Question(kind, path, text, [answer]) for text, answer in asked)
    for index in range(pictures):
        asked = _film(random.Random(f"{seed} videos {index}"), path := folder / f"videos-{index}.mp4")
        yield from (Question("videos", path, text, [answer]) for text, answer in asked)


def _film(dice: random.Random, path: Path) -> Asked:
    """A grey screen, and then a scene that stands still. Each key frame brings new noise from the codec."""
    scene, asked = _scene(dice)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 4, {"g": "6"}, width=scene.width, height=scene.height)
        for picture in [Image.new("RGB", scene.size, "grey")] * 4 + [scene] * 20:
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
    return asked


def _invoice(dice: random.Random) -> tuple[Image.Image, Asked]:
    """A Letter page with type of 10 to 12 points, at the resolution of a screenshot or a light scan."""
    scale, points = dice.choice([72, 100, 150]) / 72, dice.choice([10, 11, 12])
    page = Image.new("RGB", (round(612 * scale), round(792 * scale)), "white")
    draw = ImageDraw.Draw(page)

    def write(x: int, y: int, text: object, size: int = points) -> None:
        draw.text((x * scale, y * scale), str(text), "black", ImageFont.load_default(size * scale))

    number, city = dice.randrange(10_000, 100_000), dice.choice(_CITIES)
    write(72, 60, f"{dice.choice(_NAMES)} Trading Company", 22)
    write(72, 110, f"Invoice number: {number}")
    write(72, 130, f"Customer: {dice.choice(_NAMES)} Studio")
    write(72, 150, f"Deliver to: {city}")
    prices = {name: dice.randrange(100, 1000) for name in dice.sample(_GOODS, dice.randint(4, 8))}
    for row, cells in enumerate([("Item", "Price"), *prices.items(), ("Total", sum(prices.values()))]):
        draw.line([72 * scale, (214 + 26 * row) * scale, 540 * scale, (214 + 26 * row) * scale], "grey")
        for x, cell in zip((80, 460), cells, strict=True):
            write(x, 220 + 26 * row, cell)
    item = dice.choice(list(prices))
    asked = [
        ("What is the invoice number?", str(number)),
        ("Which city is it delivered to?", city),
        (f"What is the price of {item}?", str(prices[item])),
        ("What is the total?", str(sum(prices.values()))),
    ]
    return page, dice.sample(asked, 2)


def _chart(dice: random.Random) -> tuple[Image.Image, Asked]:
    cities = dice.sample(_CITIES, dice.randint(3, 6))
    values = dict(zip(cities, dice.sample(range(11, 99, 7), len(cities)), strict=True))
    figure = Figure((6.4, 4.8), dice.choice([70, 100, 150]))
    axes = figure.subplots()
    axes.bar_label(
        dice.choice([axes.bar, axes.barh])(cities, values.values(), color=f"C{dice.randrange(10)}")
    )
    axes.set_title(f"Sales of {dice.choice(_GOODS).lower()}")
    figure.savefig(file := io.BytesIO(), format="png")
    city, (word, pick) = dice.choice(cities), dice.choice([("highest", max), ("lowest", min)])
    asked = [(f"What is the value for {city}?", str(values[city]))]
    return Image.open(file), [*asked, (f"Which city has the {word} value?", pick(cities, key=values.get))]


def _scene(dice: random.Random) -> tuple[Image.Image, Asked]:
    """Three shapes and a signpost in a field, at the size of a small photo."""
    scene = Image.new("RGB", (1200, 900), "lightcyan")
    draw = ImageDraw.Draw(scene)
    draw.rectangle([0, dice.randrange(380, 480), 1200, 900], "darkseagreen")
    colours = dict(zip(_CORNERS, dice.sample(_COLOURS, 3), strict=True))
    *places, post = dice.sample(range(150, 1200, 300), 4)
    for x, (shape, colour) in zip(places, colours.items(), strict=True):
        circle = x, dice.randrange(500, 760), dice.randrange(50, 130)
        draw.regular_polygon(circle, _CORNERS[shape], fill=colour)
    city, shape = dice.choice(_CITIES), dice.choice(list(colours))
    draw.rectangle([post - 8, 330, post + 8, 640], "saddlebrown")
    draw.rectangle([post - 130, 240, post + 130, 340], "white", "black", 4)
    draw.text((post, 290), city, "black", ImageFont.load_default(dice.randrange(36, 60)), "mm")
    width = dice.choice([320, 400, 480])
    photo = scene.filter(ImageFilter.GaussianBlur(1)).resize((width, width * 3 // 4))
    return photo, [(f"What colour is the {shape}?", colours[shape]), ("What does the sign say?", city)]
