"""Search results as one HTML file, with its pictures inside it and no script."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from foveal.retrieval.excerpts import Excerpt
from foveal.retrieval.hits import Hit

_LARGEST = (1200, 1600)
_MAX_OPACITY = 170


@dataclass(frozen=True)
class Card:
    hit: Hit
    page: str = ""  # the page's image and its heat map, as data URLs
    heat: str = ""
    fault: str = ""
    excerpt: Excerpt = field(default_factory=list)

    @classmethod
    def of(cls, hit: Hit, page: Image.Image, heat: NDArray[np.float32] | None, excerpt: Excerpt) -> "Card":
        (small := page.copy()).thumbnail(_LARGEST)
        glow = "" if heat is None else _heat_map(heat)
        return cls(hit, _data_url(small, "jpeg", quality=85), glow, excerpt=excerpt)

    @property
    def link(self) -> str:
        return f"{Path(self.hit.path).as_uri()}#page={self.hit.page}"


def render(query: str, cards: Sequence[Card], answer: str | None) -> str:
    template = jinja2.Environment(autoescape=True).from_string(
        files(__package__).joinpath("results.html").read_text("utf-8")
    )
    # A file's name need not be valid Unicode.
    return template.render(query=query, cards=cards, answer=answer).encode(errors="backslashreplace").decode()


def _heat_map(heat: NDArray[np.float32]) -> str:
    level = Image.fromarray(np.rint(255 * heat).astype(np.uint8))
    glow = ImageOps.colorize(level, "gold", "red")
    glow.putalpha(level.point(lambda value: value * _MAX_OPACITY // 255))
    return _data_url(glow, "png")


def _data_url(image: Image.Image, kind: str, **options: Any) -> str:
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
