"""Cuts a document's figures out of its pages, and saves them in a folder beside its output."""

import hashlib
import re
from functools import lru_cache
from pathlib import Path

from PIL import Image

from foveal.conversion.docling_pages import Figure
from foveal.conversion.elements import Element
from foveal.conversion.ink import cropped
from foveal.conversion.results import PageResult
from foveal.conversion.sources import FIGURES_SUFFIX, Source
from foveal.conversion.whole_files import replacing
from foveal.media.documents import open_unchanged

_POINTS_AN_INCH = 72
_LONGEST_STEM = 50  # characters, of up to four bytes each, since a file system allows a name 255 bytes


class FigureFolder:
    def __init__(self, source: Source, output: Path, password: str | None) -> None:
        self.saved: list[Path] = []
        self._source, self._output, self._password = source, output, password
        # Only these characters, so that a link to the folder is never read as a URL or as markup.
        self._name = re.sub(r"[^\w.-]", "_", output.stem)[:_LONGEST_STEM] + FIGURES_SUFFIX
        self._page = lru_cache(maxsize=1)(self._render)

    def __call__(self, result: PageResult, element: Element) -> Figure | None:
        if element.label != "picture" or element.box is None:
            return None
        # Outputs in several formats can share a figure, and those of different documents never do.
        key = hashlib.sha256(f"{result.source_digest} {element.box} {result.rotation}".encode()).hexdigest()[
            :8
        ]
        link = Path(self._name, f"page-{result.number}-{key}.png")
        figure = cropped(page := self._page(result.number), element.box).rotate(result.rotation, expand=True)
        with replacing(self._output.parent / link) as unfinished:
            figure.save(unfinished, "PNG", compress_level=3)
        self.saved.append(self._output.parent / link)
        return Figure(link, figure.size, round(_POINTS_AN_INCH * page.width / result.size[0]))

    def close(self) -> None:
        self._page.cache_clear()

    def _render(self, number: int) -> Image.Image:
        source = self._source
        return open_unchanged(str(source.path), source.digest, self._password).page(number - 1).decode()
