"""Markdown as OCR models write it: with HTML for tables and layout, and a link in place of each figure."""

import re
from collections.abc import Callable, Iterator

from foveal.conversion.elements import Cell, Element, Region
from foveal.conversion.markups.markdown import (
    SCRIPT_END,
    SCRIPTS,
    Markdown,
    elements_in,
    unfenced,
    with_formulas_hidden,
)
from foveal.conversion.markups.markup import FigureLinks

_CODE = r"(?P<code>^ {0,3}(?P<fence>```+|~~~+).*?(?:^ {0,3}(?P=fence)|\Z)|`[^`\n]+`)"
# The link leads to no file. A model that was trained on boxes adds one, in thousandths of the page.
_FIGURE = r"!\[image\]\(image_\d+\.png\)(?P<box>\d{1,4}(?:,\d{1,4}){3})?"
_ATTRIBUTES = r"""(?:\s+[\w-]+=(?:"[^"<>]*"|'[^'<>]*'|[\w%#.-]+))*\s*/?"""
_BLOCKS = "div|p|center|h[1-6]|ul|ol|li|hr|figure|figcaption|caption|table|thead|tbody|tfoot|tr|td|th"
_INLINES = "span|font|strong|b|em|i|u|small|br|sup|sub"
# Only known names with well-formed attributes count, so that "a<b and c>d" stays text.
_TAG = rf"<(?P<closes>/?)(?P<name>{_BLOCKS}|{_INLINES}){_ATTRIBUTES}>"
_TABLE = rf"(?P<table><table{_ATTRIBUTES}>.*?(?:</table>|\Z))"


def _outside_code(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join([_CODE, *patterns]), re.DOTALL | re.MULTILINE)


_FIGURES, _NOT_TEXT = _outside_code(_FIGURE), _outside_code(_FIGURE, _TAG)
_HTML = _outside_code(_TABLE, rf"{_TAG}(?P<space>\s*)")
_OPEN, _CLOSE = "\ufdee", "\ufdef"  # code points that are no characters, around a figure's box
_MARKED_FIGURE = re.compile(rf"{_OPEN}((?:\d+,){{3}}\d+)?{_CLOSE} ?")


class MarkdownWithHtml(Markdown):
    def as_markdown(self, answer: str, links: FigureLinks = lambda box: None) -> str:
        def linked(found: re.Match[str]) -> str:
            link = (box := _region(found["box"])) and links(box)
            return f"![Image]({link})" if link else "<!-- image -->"  # as docling-core writes a figure

        return _replaced(_FIGURES, linked, unfenced(answer))

    def elements(self, answer: str) -> list[Element]:
        text = _replaced(_FIGURES, lambda found: f"{_OPEN}{found['box'] or ''}{_CLOSE}", unfenced(answer))
        text = _replaced(_HTML, _in_markdown, with_formulas_hidden(text))
        return [
            each for element in elements_in(with_formulas_hidden(text)) for each in _with_figures(element)
        ]

    def without_tags(self, answer: str) -> str:
        return _replaced(_NOT_TEXT, lambda found: " " * len(found[0]), answer)


def _replaced(pattern: re.Pattern[str], change: Callable[[re.Match[str]], str], text: str) -> str:
    return pattern.sub(lambda found: found["code"] or change(found), text)


def _in_markdown(found: re.Match[str]) -> str:
    """A table becomes a block of one line. Any other tag becomes what Markdown has for it, if anything."""
    if found["table"]:
        return f"\n\n{' '.join(found['table'].split())}\n\n"
    name, closes, space = found["name"], found["closes"], found["space"]
    if name in SCRIPTS:
        return SCRIPT_END + space if closes else SCRIPTS[name]
    if name == "br":
        return space or " "
    if name in _INLINES.split("|"):
        return space
    # The space after a block's tag is dropped, or Markdown would take the indented text for code.
    if not closes and name[1:].isdecimal():
        return f"\n\n{'#' * int(name[1])} "
    return "\n\n- " if name == "li" and not closes else "\n\n"


def _with_figures(element: Element) -> Iterator[Element]:
    """Figures that start an element come before it, and those that stand in its text or its cells after."""
    while found := _MARKED_FIGURE.match(element.text):
        yield Element("picture", box=_region(found[1]))
        element.text = element.text[found.end() :]
    boxes = []
    holders: list[Element | Cell] = [element, *element.cells]
    for each in holders:
        if more := _MARKED_FIGURE.findall(each.text):
            boxes += more
            each.text = _MARKED_FIGURE.sub("", each.text).strip()
    if element.text or element.rows:
        yield element
    yield from (Element("picture", box=_region(each)) for each in boxes)


def _region(box: str | None) -> Region | None:
    if not box:
        return None
    left, top, right, bottom = (min(int(each) / 1000, 1) for each in box.split(","))
    return Region(left, top, right, bottom) if left < right and top < bottom else None
