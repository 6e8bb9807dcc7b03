"""Markdown, which a general chat model is asked for. Its tables can be in HTML too."""

import re
from collections.abc import Iterator
from html.parser import HTMLParser

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from foveal.conversion.elements import Cell, Element
from foveal.conversion.markups.markup import FigureLinks, Markup

_FENCED = re.compile(r"(`{3,})(?:markdown|md)[ \t]*\n(.*?)(?:\n\1)?", re.DOTALL)  # the whole answer
_FORMULA = re.compile(r"\$\$(.+)\$\$|\\\[(.+)\\\]", re.DOTALL)
_IN_CELL = r"(?!</?t[dhr][\s>])"  # the dollar signs in two cells of an HTML table are no formula
_ANY_FORMULA = re.compile(
    rf"\$\$(?:(?!\n\n|```){_IN_CELL}.)+?\$\$"
    rf"|\\\[(?:{_IN_CELL}[^`])+?\\\]"
    rf"|\$(?![\s$])(?:{_IN_CELL}[^$\n|`])*[^\s$|`]\$"
    rf"|\$ (?:{_IN_CELL}[^$\n|`])+ \$",
    re.DOTALL,
)
_SIGNS = "\n\\_*<>[]&|#=-"
_STAND_INS = "".join(chr(0xFDD0 + each) for each in range(len(_SIGNS)))  # code points that are no characters
_HIDE, _SHOW = str.maketrans(_SIGNS, _STAND_INS), str.maketrans(_STAND_INS, _SIGNS)
_TABLE = re.compile(r"^\|.*\n\|[-:| ]*-[-:| ]*(?:\n\|.*)+", re.MULTILINE)
_LONGEST_SPAN = 128
SCRIPTS = {"sup": "$^{", "sub": "$_{"}  # as formulas, since 10<sup>3</sup> without its tags would read 103
SCRIPT_END = "}$"


class Markdown(Markup):
    def as_markdown(self, answer: str, links: FigureLinks = lambda box: None) -> str:
        return unfenced(answer)

    def elements(self, answer: str) -> list[Element]:
        return elements_in(with_formulas_hidden(unfenced(answer)))


def unfenced(answer: str) -> str:
    fenced = _FENCED.fullmatch(answer.strip())
    return (fenced[2] if fenced else answer).strip()


def with_formulas_hidden(text: str) -> str:
    """Formulas are no part of Markdown's grammar, so their signs are hidden until `elements_in` is done."""
    return _ANY_FORMULA.sub(lambda found: found[0].translate(_HIDE), text)


def elements_in(text: str) -> list[Element]:
    tokens = MarkdownIt("commonmark").enable("table").parse(_TABLE.sub(_with_full_header, text))
    return [_finished(each) for block in SyntaxTreeNode(tokens).children for each in _elements_of(block)]


def _with_full_header(table: re.Match[str]) -> str:
    """Markdown drops the cells of a row that lie beyond the header's last."""
    header, _, *rows = lines = table[0].split("\n")
    counts = [len(re.findall(r"(?<!\\)\|", line.rstrip().removesuffix("|"))) for line in lines]
    header = header.rstrip().removesuffix("|") + "| " * (max(counts) - counts[0]) + "|"
    return "\n".join([header, "|-" * max(counts) + "|", *rows])


def _finished(element: Element) -> Element:
    element.text = element.text.translate(_SHOW)
    for cell in element.cells:
        cell.text = cell.text.translate(_SHOW)
    if element.label == "list_item":
        element.split_marker()
    return element


def _elements_of(block: SyntaxTreeNode) -> Iterator[Element]:
    match block.type:
        case "heading":
            level = int(block.tag[1:]) - 1
            yield Element("section_header" if level else "title", _text_of(block), level=max(level, 1))
        case "paragraph" if formula := _FORMULA.fullmatch(block.children[0].content.translate(_SHOW)):
            yield Element("formula", (formula[1] or formula[2]).strip())
        case "paragraph":
            yield Element("text", _text_of(block))
        case "fence" | "code_block":
            yield Element("code", block.content.rstrip("\n"), kind=block.info.strip())
        case "table":
            rows = [row.children for section in block.children for row in section.children]
            yield Element("table", rows=[[_cell(each.tag, _text_of(each)) for each in row] for row in rows])
        case "html_block" if block.content.lstrip().startswith("<table"):
            (table := _HtmlTable()).feed(block.content)
            table.close()  # the parser holds back text that ends in what could be a character's name
            yield Element("table", rows=table.rows)
            yield from [Element("text", table.other_text.strip())] if table.other_text.strip() else []
        case "html_block":
            yield Element("text", block.content.strip())
        case "bullet_list" | "ordered_list":
            yield from _items_of(block)
        case _:
            yield from (each for child in block.children for each in _elements_of(child))


def _items_of(block: SyntaxTreeNode) -> Iterator[Element]:
    for item in block.children:
        elements = list(_elements_of(item))
        if elements and elements[0].label == "text":
            number = f"{item.info}. " if item.info else ""
            starts_list = item is block.children[0] and block.level == 0
            elements[0] = Element("list_item", number + elements[0].text, starts_list=starts_list)
        yield from elements


def _text_of(node: SyntaxTreeNode) -> str:
    if node.type in ("softbreak", "hardbreak"):
        return " " if node.type == "softbreak" else "\n"
    return "".join(map(_text_of, node.children)) if node.children else node.content


def _cell(tag: str, text: str = "") -> Cell:
    return Cell("column_header" if tag == "th" else "data", text)


class _HtmlTable(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.other_text = ""  # that stands in no cell
        self._cells: dict[tuple[int, int], Cell] = {}
        self._row, self._column = -1, 0
        self._open: Cell | None = None

    @property
    def rows(self) -> list[list[Cell]]:
        width = max((column for _, column in self._cells), default=-1) + 1
        return [
            [self._cells.get((row, column), Cell("data")) for column in range(width)]
            for row in range(self._row + 1)
        ]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "tr":
            self._row, self._column = self._row + 1, 0
        elif tag in ("td", "th"):
            self._row = max(self._row, 0)
            while (self._row, self._column) in self._cells:
                self._column += 1
            height, width = (_span(dict(attrs).get(name)) for name in ("rowspan", "colspan"))
            for down, across in ((down, across) for down in range(height) for across in range(width)):
                merged = Cell("left_and_up" if down and across else "up" if down else "left")
                self._cells[self._row + down, self._column + across] = merged
            self._open = self._cells[self._row, self._column] = _cell(tag)
        elif tag in ("br", "p", "div", "li"):
            self.handle_data(" ")
        elif tag in SCRIPTS:
            self.handle_data(SCRIPTS[tag])

    def handle_endtag(self, tag: str) -> None:
        if self._open and tag in ("td", "th", "table"):
            self._open.text, self._open = self._open.text.strip(), None
        elif tag in SCRIPTS:
            self.handle_data(SCRIPT_END)

    def handle_data(self, data: str) -> None:
        if self._open:
            self._open.text += data
        else:
            self.other_text += data


def _span(value: str | None) -> int:
    return min(max(int(value), 1), _LONGEST_SPAN) if value and value.isdecimal() else 1
