"""What a model has read on a page."""

import json
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from foveal.conversion.elements import Element, Region, plain_text_of
from foveal.conversion.markups import MARKUPS


class Part(NamedTuple):
    region: Region  # of the upright page, which the model was shown
    answer: str


@dataclass
class PageResult:
    source_digest: str  # of the page's file
    number: int  # from 1
    markup: str
    size: tuple[float, float] = (0, 0)  # in points for a PDF, and in pixels for an image
    parts: list[Part] = field(default_factory=list)  # none for a blank page
    rotation: int = 0  # in degrees counter-clockwise, which turns the page upright
    error: str | None = None  # why the page, or some of it, is missing
    is_final: bool = True  # False after an error that need not come again, such as a time limit
    warnings: list[str] = field(default_factory=list)
    unsure_numbers: list[str] = field(default_factory=list)
    unmatched_numbers: list[str] = field(default_factory=list)
    missing_numbers: list[str] = field(default_factory=list)

    def elements(self, *, upright: bool = False) -> list[Element]:
        """In reading order. Their boxes are on the whole page as it is stored, or as it is turned upright."""
        found = []
        for region, answer in self.parts:
            for element in MARKUPS[self.markup].elements(answer):
                for each in (element, *element.notes):
                    each.box = each.box and self.on_page(each.box, region, upright=upright)
                found.append(element)
        return found

    def on_page(self, box: Region, shown: Region, *, upright: bool = False) -> Region:
        """A box in the region that the model was shown, as a box on the whole page."""
        return box.within(shown).rotated(0 if upright else -self.rotation)

    @property
    def plain_text(self) -> str:
        """All of the page's text, with its running headers and footers."""
        return plain_text_of(self.elements())

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "PageResult":
        fields = json.loads(text)
        parts = [Part(Region(*region), answer) for region, answer in fields["parts"]]
        return cls(**fields | {"parts": parts, "size": tuple(fields["size"])})
