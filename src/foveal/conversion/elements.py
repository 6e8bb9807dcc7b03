"""What a page holds, whichever markup the model wrote it in."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Label = Literal[
    "title",
    "section_header",
    "text",
    "list_item",
    "formula",
    "code",
    "caption",
    "footnote",
    "checkbox_selected",
    "checkbox_unselected",
    "page_header",
    "page_footer",
    "table",
    "picture",
]  # Docling's names
FURNITURE = ("page_header", "page_footer")  # these are left out of every output but JSON
# A cell has its own text, or it is merged with its neighbour on the left, above, or both.
CellKind = Literal["data", "column_header", "row_header", "row_section", "left", "up", "left_and_up"]
MERGED = ("left", "up", "left_and_up")
UNREAD_TABLE = "table"  # the class of a picture that the model saw to be a table, and wrote no cell of
TICKS = {"checkbox_selected": "[x]", "checkbox_unselected": "[ ]"}

_NUMBER_OR_BULLET = re.compile(r"(?:(?P<number>\d{1,9}\.)|[-*](?! *\d)|[·•◦▪■●\uf0b7])\s+(?=\S)")
_OTHER_MARKER = re.compile(r"(?:\(?\w{1,4}[.)]|\[\w+\]|\d+(?:\.\d+)+\.?)\s")  # as in (a), ii. or 3.1


class Region(NamedTuple):
    """A rectangle, in fractions of a page's width and height from its top left corner."""

    left: float = 0.0
    top: float = 0.0
    right: float = 1.0
    bottom: float = 1.0

    def within(self, outer: "Region") -> "Region":
        """Takes this as fractions of `outer`, and returns it as fractions of the page."""
        width, height = outer.right - outer.left, outer.bottom - outer.top
        corners = (
            *(outer.left + self.left * width, outer.top + self.top * height),
            *(outer.left + self.right * width, outer.top + self.bottom * height),
        )
        return Region(*(min(max(each, 0.0), 1.0) for each in corners))

    def rotated(self, degrees: int) -> "Region":
        """Where this lies once the page is turned counter-clockwise by a multiple of 90 degrees."""
        left, top, right, bottom = self
        for _ in range(degrees // 90 % 4):
            left, top, right, bottom = top, 1 - right, bottom, 1 - left
        return Region(left, top, right, bottom)

    def scaled(self, size: tuple[float, float]) -> tuple[float, float, float, float]:
        width, height = size
        return self.left * width, self.top * height, self.right * width, self.bottom * height


@dataclass
class Cell:
    kind: CellKind
    text: str = ""


@dataclass
class Element:
    label: Label
    text: str = ""
    box: Region | None = None
    level: int = 1  # of a section header
    kind: str = ""  # the language of code, the class of a picture, or "ordered" for a list's item
    starts_list: bool = False
    marker: str = ""  # the number of a list's item, such as "7."
    rows: list[list[Cell]] = field(default_factory=list)  # of a table, or of the data that a chart shows
    notes: list["Element"] = field(default_factory=list)  # the captions and footnotes of a table or picture

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows for cell in row]

    @property
    def plain_text(self) -> str:
        """A table has a line for each row, with tabs between its cells."""
        own = " ".join(filter(None, [TICKS.get(self.label, self.marker), self.text]))
        rows = ("\t".join(cell.text for cell in row).rstrip() for row in self.rows)
        return "\n".join(filter(None, [own, *rows, *(each.text for each in self.notes)]))

    def split_marker(self) -> None:
        """Take a list item's number or bullet out of its text. An item that has a marker gets no other."""
        if found := _NUMBER_OR_BULLET.match(self.text):
            self.marker, self.text = found["number"] or "", self.text[found.end() :]
            self.kind = "ordered" if self.marker else ""
        elif _OTHER_MARKER.match(self.text):
            self.kind = ""


def plain_text_of(elements: Iterable[Element]) -> str:
    return "\n".join(filter(None, (each.plain_text for each in elements)))
