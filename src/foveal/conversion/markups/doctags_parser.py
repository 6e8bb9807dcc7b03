"""Parses DocTags, the markup of granite-docling and SmolDocling.

docling-core's own parser expects well-formed tags. It drops an element that is not closed, text that stands
in no element that it knows, and text after a "<", as in a table's "<0.05". This one keeps them all.
"""

import re

from foveal.conversion.elements import MERGED, UNREAD_TABLE, Cell, CellKind, Element, Label, Region

GRID = 500  # a box's coordinates are in these parts of the image's width and height
BOX = r"(?:<loc_\d{1,4}>){4}"

_TEXTS: dict[str, Label] = {
    "title": "title",
    "section_header_level": "section_header",
    "list_item": "list_item",
    "formula": "formula",
    "code": "code",
    "caption": "caption",
    "footnote": "footnote",
    "checkbox_selected": "checkbox_selected",
    "checkbox_unselected": "checkbox_unselected",
    "page_header": "page_header",
    "page_footer": "page_footer",
    **dict.fromkeys(["text", "paragraph", "key", "value", "smiles"], "text"),
}
_FLOATS: dict[str, Label] = {
    "otsl": "table",
    "document_index": "table",
    "picture": "picture",
    "chart": "picture",
}
_LISTS = ("ordered_list", "unordered_list")
_WRAPPERS = ("doctag", "key_value_region", "form", "references", "group", "inline", "page_break")
_CELLS: dict[str, CellKind] = {
    "fcel": "data",
    "ecel": "data",
    "ched": "column_header",
    "rhed": "row_header",
    "srow": "row_section",
    "lcel": "left",
    "ucel": "up",
    "xcel": "left_and_up",
}
_NAMES = "|".join([*_TEXTS, *_FLOATS, *_LISTS, *_WRAPPERS, *_CELLS, "nl", "link", "loc"])
TAG = re.compile(rf"<(?P<slash>/?)(?P<name>{_NAMES})(?:_(?P<number>\d{{1,4}}))?>(?P<box>{BOX})?")
_PICTURE_CLASS = re.compile(r"<([a-z_]+)>")
_LANGUAGE = re.compile(r"<_([^<>]{1,40})_>")


def parse(answer: str) -> list[Element]:
    parser, done = _Parser(), 0
    for tag in TAG.finditer(answer):
        parser.add_text(answer[done : tag.start()])
        parser.add_tag(tag)
        done = tag.end()
    parser.add_text(answer[done:])
    return [each for each in map(_finished, parser.elements) if each.label == "picture" or each.plain_text]


def region_of(box: str) -> Region:
    x1, y1, x2, y2 = (min(int(each), GRID) / GRID for each in re.findall(r"\d+", box))
    return Region(min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))


class _Parser:
    def __init__(self) -> None:
        self.elements: list[Element] = []
        self._text: Element | None = None  # the text element that is open
        self._text_tag = ""  # its tag's name, which is empty for text that stands in no element
        self._float: Element | None = None  # the table or picture that is open
        self._row: list[Cell] | None = None
        self._list, self._list_is_new = "", False

    def add_text(self, text: str) -> None:
        if self._text:
            self._text.text += text
        elif self._row:
            self._row[-1].text += text
        elif self._float and self._float.label == "picture" and (found := _PICTURE_CLASS.match(text)):
            self._float.kind = self._float.kind or found[1]
            self.add_text(text[found.end() :])
        elif text.strip():
            self._text, self._text_tag = Element("text", text), ""
            self.elements.append(self._text)

    def add_tag(self, tag: re.Match[str]) -> None:
        name, closes = tag["name"], bool(tag["slash"])
        if name in ("loc", "link"):
            return None
        if self._text_tag and not self._ends_text(tag):
            return self.add_text(tag[0])  # the page itself shows this tag, as a page about HTML does
        self._text, self._text_tag = None, ""
        box = region_of(tag["box"]) if tag["box"] else None
        if name in _CELLS or name == "nl":
            return self._add_cell(name)
        self._row = None
        if name in _TEXTS and not closes:
            self._open_text(name, box, int(tag["number"] or 1))
        elif name in _FLOATS and not (name == "otsl" and self._float and not box):  # a chart can hold a table
            self._float = None if closes else Element(_FLOATS[name], box=box)
            self.elements += [self._float] if self._float else []
        elif name == "otsl" and self._float and self._float.label == "table":
            self._float = None if closes else self._float
        elif name in _LISTS:
            self._list, self._list_is_new = "" if closes else name, True
        return None

    def _ends_text(self, tag: re.Match[str]) -> bool:
        name = tag["name"]
        if not tag["slash"]:
            return bool(tag["box"]) or name in _LISTS
        is_header = {name, self._text_tag} <= {"title", "section_header_level"}
        return is_header or name in (self._text_tag, "doctag", *_LISTS, *_FLOATS)

    def _open_text(self, name: str, box: Region | None, level: int) -> None:
        self._text, self._text_tag = Element(_TEXTS[name], box=box, level=min(max(level, 1), 6)), name
        if self._float and name in ("caption", "footnote"):
            self._float.notes.append(self._text)
            return
        self.elements.append(self._text)
        if name == "list_item":
            self._text.kind = "ordered" if self._list == "ordered_list" else ""
            self._text.starts_list, self._list_is_new = self._list_is_new, False
        if name != "smiles":  # which a picture of a molecule holds
            self._float = None

    def _add_cell(self, name: str) -> None:
        if name == "nl":
            self._row = None
            return
        if self._float is None:
            self.elements.append(table := Element("table"))
            self._float = table
        if self._row is None:
            self._float.rows.append(row := list[Cell]())
            self._row = row
        self._row.append(Cell(_CELLS[name]))


def _finished(element: Element) -> Element:
    if element.label == "code":
        if language := _LANGUAGE.match(element.text):
            element.kind, element.text = language[1], element.text[language.end() :]
        element.text = element.text.removeprefix(" ").strip("\n").rstrip()
    else:
        element.text = re.sub(" {2,}", " ", element.text.strip())
    if element.label == "list_item":
        element.split_marker()
    for cell in element.cells:
        cell.text = cell.text.strip()
        if cell.text and cell.kind in MERGED:
            cell.kind = "data"
    if element.label == "table" and element.box and not any(cell.text for cell in element.cells):
        element.label, element.kind, element.rows = "picture", UNREAD_TABLE, []
    element.notes = [each for each in map(_finished, element.notes) if each.text]
    return element
