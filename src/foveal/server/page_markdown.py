"""An answer's Markdown as a tree of elements for the page at /.

The tree has no HTML and no attribute that holds a URL, so an answer cannot run a script or cause a fetch.
"""

import re
from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

Node = str | dict[str, Any]  # text, or an element with `tag`, `children` and perhaps `align` or `number`

_MAX_NESTING = 20
_LINE_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
_CELL_BORDER = re.compile(r"(?<!\\)\|")

# A link's definition, such as "[1]: page", would not be shown at all, so it stays text.
_parser = MarkdownIt("commonmark", {"html": False, "maxNesting": _MAX_NESTING})
_parser.enable(["table", "strikethrough"]).disable(["reference", "autolink"])


def markdown_tree(text: str) -> list[Node]:
    tokens = _parser.parse(text)
    inline = (each for token in tokens for each in token.children or ())
    # The parser drops blocks past its depth, and has no limit for emphasis.
    if any(each.level >= _MAX_NESTING - 1 for each in (*tokens, *inline)):
        return [_element("p", [text])]
    return _children(SyntaxTreeNode(tokens), re.split(r"\r\n?|\n", text))


def _element(tag: str, children: Sequence[Node] = (), **more: object) -> Node:
    return {"tag": tag, "children": list(children), **more}


def _children(parent: SyntaxTreeNode, lines: Sequence[str]) -> list[Node]:
    return [each for child in parent.children for each in _nodes(child, lines)]


def _nodes(node: SyntaxTreeNode, lines: Sequence[str]) -> list[Node]:
    children = _children(node, lines)
    match node.type:
        case "text" | "text_special":
            return [_LINE_BREAK.sub("\n", node.content) if _is_in_cell(node) else node.content]
        case "softbreak" | "hardbreak":
            return ["\n"]
        case "inline":
            return children
        case "paragraph" if node.hidden:  # in a list with no blank lines
            return children
        case "link" | "image":
            address = _parser.normalizeLinkText(str(node.attrs.get("href", node.attrs.get("src"))))
            return children if children == [address] else [*children, f" ({address})"]
        case "code_inline":
            return [_element("code", [node.content])]
        case "fence" | "code_block":
            return [_element("pre", [node.content])]
        case "list_item" if node.info:  # keeps the model's own numbers
            return [_element("li", children, number=int(node.info))]
        case "th" | "td" if style := node.attrs.get("style"):
            return [_element(node.tag, children, align=str(style).removeprefix("text-align:"))]
        case "table" if node.map and _loses_cells(node, lines):
            return [_element("pre", ["\n".join(lines[slice(*node.map)])])]
    return [_element(node.tag, children)]


def _is_in_cell(node: SyntaxTreeNode | None) -> bool:
    return node is not None and (node.type in ("th", "td") or _is_in_cell(node.parent))


def _loses_cells(table: SyntaxTreeNode, lines: Sequence[str]) -> bool:
    """Whether a row has more cells than the header. Markdown drops those."""
    rows = (row for section in table.children for row in section.children)
    return any(
        len(_CELL_BORDER.split(lines[row.map[0]].lstrip("> \t").removeprefix("|").rstrip("| \t")))
        > len(row.children)
        for row in rows
        if row.map
    )
