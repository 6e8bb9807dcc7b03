"""Pages whose text is known: a heading, a sentence and a table, as a born-digital PDF or as a scan."""

import io
import random
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter

from foveal.media.documents import document_in

_REGIONS = ["North", "South", "East", "West", "Central", "Coastal", "Upland", "Harbour", "Valley", "Island"]
_GOODS = ["apples", "timber", "wool", "copper"]
_LEFT, _WIDTH, _TABLE_TOP = 72, 468, 660  # in points, on a US Letter page


@dataclass(frozen=True)
class KnownPage:
    heading: str
    sentence: str
    rows: list[list[str]]  # the first is the header
    font_size: float  # of the table

    def pdf(self) -> bytes:
        height, step = 1.8 * self.font_size, _WIDTH / len(self.rows[0])
        bottom = _TABLE_TOP - height * len(self.rows)
        drawn = [_text("B", 18, _LEFT, 720, self.heading), _text("R", 11, _LEFT, 690, self.sentence), "0.5 w"]
        for at, row in enumerate(self.rows):
            baseline = _TABLE_TOP - height * (at + 0.7)
            for column, cell in enumerate(row):
                drawn.append(
                    _text("R" if at else "B", self.font_size, _LEFT + 4 + step * column, baseline, cell)
                )
        for y in (_TABLE_TOP - height * at for at in range(len(self.rows) + 1)):
            drawn.append(f"{_LEFT} {y:.1f} m {_LEFT + _WIDTH} {y:.1f} l S")
        for x in (_LEFT + step * at for at in range(len(self.rows[0]) + 1)):
            drawn.append(f"{x:.1f} {_TABLE_TOP} m {x:.1f} {bottom:.1f} l S")
        return _pdf("\n".join(drawn))

    def scan(self, dpi: int = 150, seed: int = 0) -> Image.Image:
        """Grey, a little askew and blurred, with noise and JPEG's loss."""
        page = document_in(self.pdf(), "page.pdf").page(0).decode().convert("L")
        page = page.rotate(0.4, Image.Resampling.BICUBIC, fillcolor=255).filter(ImageFilter.GaussianBlur(0.6))
        page = page.resize((round(8.5 * dpi), 11 * dpi), Image.Resampling.LANCZOS)
        noisy = 0.92 * np.asarray(page) + 8 + np.random.default_rng(seed).normal(0, 4, page.size[::-1])
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=75)
        return Image.open(file)


def known_page(seed: int, rows: int = 5, columns: int = 3, font_size: float = 11) -> KnownPage:
    dice = random.Random(seed)
    names = [f"{region} {good}" for good in _GOODS for region in _REGIONS]
    forms = (
        lambda: f"{dice.randint(1000, 99999):,}",
        lambda: f"{dice.uniform(0, 100):.2f}",
        lambda: str(dice.randint(10, 999)),
    )
    return KnownPage(
        f"Sales Report {dice.randint(2011, 2029)}",
        f"The {dice.choice(_REGIONS).lower()} office sold {dice.randint(120, 980)} crates before March.",
        [
            ["Product", *(f"Week {at + 1}" for at in range(columns))],
            *([name, *(forms[at % 3]() for at in range(columns))] for name in dice.sample(names, rows)),
        ],
        font_size,
    )


def _text(font: str, size: float, x: float, y: float, text: str) -> str:
    return f"BT /{font} {size} Tf {x:.1f} {y:.1f} Td ({text}) Tj ET"


def _pdf(content: str) -> bytes:
    """It has no table of its objects, which readers rebuild."""
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 /MediaBox [0 0 612 792] >>",
        "<< /Type /Page /Parent 2 0 R /Contents 4 0 R /Resources << /Font << /R 5 0 R /B 6 0 R >> >> >>",
        f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        *(f"<< /Type /Font /Subtype /Type1 /BaseFont /{each} >>" for each in ("Helvetica", "Helvetica-Bold")),
    ]
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.7\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF\n".encode()
