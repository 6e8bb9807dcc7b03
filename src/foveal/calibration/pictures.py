"""Draws seeded scenes, charts and pages, for a model to describe."""

from collections.abc import Sequence
from random import Random

from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont

SIDE = 512

_Colour = tuple[int, int, int]


def scene(random: Random) -> Image.Image:
    """Overlapping shapes of all sizes, with blur and grain, which have roughly a photograph's statistics."""
    plain = Image.new("RGB", (SIDE, SIDE), _colour(random))
    picture = Image.blend(plain, _cloud(random, "RGB", random.randint(2, 5)), random.uniform(0, 0.4))
    palette, draw = [_colour(random) for _ in range(random.randint(2, 6))], ImageDraw.Draw(picture, "RGBA")
    horizon = random.choice([0, random.randint(150, 350)])
    if horizon:
        draw.rectangle((0, 0, SIDE, horizon), (random.randint(90, 200), random.randint(160, 210), 240, 220))
    for index in range(random.choice([4, 30, 300, 2000])):
        reach = 200 / (1 + index) ** 0.45
        x, y = random.uniform(0, SIDE), random.uniform(horizon, SIDE)
        shade = random.uniform(0.4, 1.3)
        fill = tuple(min(255, int(each * shade)) for each in random.choice(palette))
        wide, tall = (reach * random.uniform(0.2, 1) for _ in range(2))
        corners = [(x + random.uniform(-reach, reach), y + random.uniform(-reach, reach)) for _ in range(4)]
        match random.randrange(4):
            case 0:
                draw.rectangle((x - wide, y - tall, x + wide, y + tall), fill)
            case 1:
                draw.polygon(corners, fill)
            case _:
                draw.ellipse((x - wide, y - tall, x + wide, y + tall), fill)
    picture = picture.filter(ImageFilter.GaussianBlur(random.uniform(0, 3)))
    for cells in (6, 40, 256):
        lit = ImageChops.overlay(picture, _cloud(random, "L", cells).convert("RGB"))
        picture = Image.blend(picture, lit, random.uniform(0, 0.3))
    return picture


def chart(random: Random, words: Sequence[str]) -> Image.Image:
    """Labelled bars, or a line through their tops, under a title."""
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    draw, font, colour = ImageDraw.Draw(picture), ImageFont.load_default(15), _colour(random)
    draw.text((60, 20), _phrase(random, words, 3).title(), "black", ImageFont.load_default(26))
    unit, count, has_bars = random.choice([1, 5, 20, 100]), random.randint(3, 6), random.random() < 0.7
    for tick in range(6):
        draw.text((15, 442 - 70 * tick), str(tick * unit), "black", font)
        draw.line((55, 450 - 70 * tick, 500, 450 - 70 * tick), "lightgrey")
    tops = [(60 + 440 * (index + 0.5) / count, random.uniform(100, 420)) for index in range(count)]
    for x, y in tops:
        draw.text((x - 25, 460), random.choice(words).title(), "black", font)
        if has_bars:
            draw.rectangle((x - 25, y, x + 25, 450), colour)
    if not has_bars:
        draw.line(tops, colour, 3)
    return picture


def page(random: Random, words: Sequence[str]) -> Image.Image:
    """Headings, paragraphs, lists, tables and figures, from the top to the bottom."""
    picture = Image.new("RGB", (SIDE, SIDE), random.choice(["white", "white", "ivory", "whitesmoke"]))
    draw, size, margin = ImageDraw.Draw(picture), random.randint(9, 17), random.randint(20, 70)
    font, width, pitch = ImageFont.load_default(size), SIDE - 2 * margin, int(size * 1.35)
    top = random.randint(15, 60)
    while top < SIDE - 60:
        kind = random.choice(["heading", "heading", "text", "text", "text", "list", "table", "figure"])
        if kind == "heading":
            heading = _phrase(random, words, random.randint(1, 4)).title()
            draw.text((margin, top), heading, "black", ImageFont.load_default(size * 1.5))
            top += 2 * size
        elif kind == "figure":
            picture.paste(scene(random).resize((width // 2, 110)), (margin + width // 4, top))
            top += 110
        elif kind == "table":
            columns = random.randint(2, 4)
            for row in range(random.randint(3, 5)):
                for column in range(columns):
                    left = margin + column * width // columns
                    cell = _number(random) if row and column else random.choice(words).title()
                    draw.rectangle((left, top, left + width // columns, top + pitch + 4), outline="grey")
                    draw.text((left + 4, top + 2), cell, "black", font)
                top += pitch + 4
        else:
            for row in range(random.randint(2, 5)):
                line = _phrase(random, words, 30)
                line = f"{row + 1}. {line[: random.randint(15, 50)]}" if kind == "list" else line
                while draw.textlength(line, font) > width:
                    line = line.rpartition(" ")[0]
                draw.text((margin, top), line, "black", font)
                top += pitch
        top += size
    return picture


def _phrase(random: Random, words: Sequence[str], length: int) -> str:
    """A run of neighbouring words, so that a phrase from real text reads like it."""
    start = random.randrange(len(words))
    return " ".join(words[(start + index) % len(words)] for index in range(length))


def _number(random: Random) -> str:
    return f"{10 ** random.uniform(0, 4):,.{random.randint(0, 2)}f}"


def _colour(random: Random) -> _Colour:
    grey, spread = random.randint(40, 210), random.choice([25, 50, 110])
    red, green, blue = (min(255, max(0, grey + random.randint(-spread, spread))) for _ in range(3))
    return red, green, blue


def _cloud(random: Random, mode: str, cells: int) -> Image.Image:
    """Smooth noise, with `cells` random values along each side."""
    small = Image.frombytes(mode, (cells, cells), random.randbytes(cells * cells * len(mode)))
    return small.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
