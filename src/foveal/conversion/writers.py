"""Writes a document in each format, a page at a time, so that memory does not grow with its length."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

from docling_core.transforms.serializer.html import HTMLDocSerializer, HTMLParams
from docling_core.transforms.serializer.markdown import (
    MarkdownDocSerializer,
    MarkdownParams,
    MarkdownTextSerializer,
)
from docling_core.types.doc import CodeItem, CodeLanguageLabel, DoclingDocument, ImageRefMode

from foveal.conversion import markdown_text
from foveal.conversion.docling_pages import DoclingPage, Figure
from foveal.conversion.elements import FURNITURE, TICKS, Element, Region
from foveal.conversion.markups import MARKUPS
from foveal.conversion.results import PageResult
from foveal.options import OutputFormat

Figures = Callable[[PageResult, Element], Figure | None]  # saves a picture of a page, and says where
Writer = Callable[[str, Iterable[PageResult], Figures], Iterator[str]]  # takes the document's name first

_POLICY = (
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; img-src 'self' file:; style-src 'unsafe-inline'\"/>\n"
)
_SETS_ATTRIBUTES = re.compile(r"\\(href|style|class|includegraphics)")  # these do, in MathML
_ITEM_LISTS = ("groups", "texts", "pictures", "tables")


class _WithLanguages(MarkdownTextSerializer):
    """Names the language after the fence that opens a block of code."""

    def serialize(self, **arguments: Any) -> Any:
        result, item = super().serialize(**arguments), arguments["item"]
        if isinstance(item, CodeItem) and item.code_language != CodeLanguageLabel.UNKNOWN:
            result.text = result.text.replace("\n", f"{item.code_language.value.lower()}\n", 1)
        return result


def _markdown(name: str, results: Iterable[PageResult], figures: Figures) -> Iterator[str]:
    return _paragraphs(_markdown_page(each, figures) for each in results)


def _markdown_page(result: PageResult, figures: Figures) -> str:
    def link(shown: Region, box: Region) -> str | None:
        figure = figures(result, Element("picture", box=result.on_page(box, shown)))
        return figure.link.as_posix() if figure else None

    own = [MARKUPS[result.markup].as_markdown(answer, partial(link, shown)) for shown, answer in result.parts]
    page = DoclingPage(result.number, result.size, one_header_row=True)
    for element in (*(result.elements() if None in own else ()), *_failure_note(result)):
        page.add(_escaped(element), figures(result, element))
    params = MarkdownParams(
        image_mode=ImageRefMode.REFERENCED,
        escape_html=False,
        escape_underscores=False,
        include_picture_classification=False,
    )
    serializer = MarkdownDocSerializer(doc=page.document, params=params, text_serializer=_WithLanguages())
    written = serializer.serialize().text
    return "\n\n".join(filter(None, [*own, written]))


def _escaped(element: Element) -> Element:
    if element.label == "formula":
        element.text = markdown_text.formula(element.text)
    elif element.label in ("title", "section_header"):
        element.text = markdown_text.heading_text(element.text)
    elif element.label != "code":
        element.text = markdown_text.block_text(element.text)
    for cell in element.cells:
        cell.text = markdown_text.inline_text(cell.text)
    element.notes = list(map(_escaped, element.notes))
    return element


def _text(name: str, results: Iterable[PageResult], figures: Figures) -> Iterator[str]:
    elements = (each for result in results for each in (*result.elements(), *_failure_note(result)))
    return _paragraphs(each.plain_text for each in elements if each.label not in FURNITURE)


def _paragraphs(texts: Iterable[str]) -> Iterator[str]:
    for index, text in enumerate(filter(None, texts)):
        yield f"\n{text}\n" if index else f"{text}\n"


def _html(name: str, results: Iterable[PageResult], figures: Figures) -> Iterator[str]:
    head, _, _ = DoclingDocument(name=name).export_to_html().partition("</head>")
    yield f"{head}{_POLICY}</head>\n<body>\n"
    for result in results:
        document = _docling_page(result, figures)
        for item in (each for each in document.texts if each.label in TICKS):
            item.text = f"{TICKS[item.label]} {item.text}"  # docling-core's HTML does not show a box's state
        params = HTMLParams(
            image_mode=ImageRefMode.REFERENCED,
            allowed_meta_names=set(),
            formula_to_mathml=not any(_SETS_ATTRIBUTES.search(each.text) for each in document.texts),
        )
        parts = [each.text for each in HTMLDocSerializer(doc=document, params=params).get_parts()]
        yield "\n".join([f'<div class="page" id="page-{result.number}">', *filter(None, parts), "</div>\n"])
    yield "</body>\n</html>\n"


def _json(name: str, results: Iterable[PageResult], figures: Figures) -> Iterator[str]:
    """Docling's format lists each kind of item apart, so the lists are gathered in temporary files."""
    with ExitStack() as stack:
        open_list = partial(tempfile.TemporaryFile, "w+", encoding="ascii")
        lists = {key: stack.enter_context(open_list()) for key in (*_ITEM_LISTS, "body", "pages")}
        counts = Counter[str]()
        for result in results:
            page = _renumbered(_docling_page(result, figures).export_to_dict(), counts)
            for key in (*_ITEM_LISTS, "body"):
                items = page["body"]["children"] if key == "body" else page[key]
                lists[key].writelines(f"{json.dumps(each)}\n" for each in items)
                counts[key] += len(items)
            lists["pages"].write(f"{json.dumps(page['pages'])[1:-1]}\n")
        empty = DoclingDocument(name=name).export_to_dict()
        body = {key: value for key, value in empty["body"].items() if key != "children"}
        yield json.dumps({key: value for key, value in empty.items() if key not in lists})[:-1]
        yield from _joined(f',\n"body": {json.dumps(body)[:-1]}, "children": [', lists["body"], "]}")
        for key in _ITEM_LISTS:
            yield from _joined(f',\n"{key}": [', lists[key], "]")
        yield from _joined(',\n"pages": {', lists["pages"], "}}\n")


def _joined(opening: str, lines: IO[str], closing: str) -> Iterator[str]:
    lines.seek(0)
    yield opening
    yield from (f"{',' * bool(index)}\n{line.rstrip()}" for index, line in enumerate(lines))
    yield closing


def _renumbered(value: Any, earlier: Mapping[str, int], key: str = "") -> Any:
    """A page's JSON, whose references count on from the items of the earlier pages."""
    if isinstance(value, dict):
        return {name: _renumbered(each, earlier, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_renumbered(each, earlier) for each in value]
    if key in ("$ref", "self_ref") and (found := re.fullmatch(r"#/(\w+)/(\d+)", value)):
        return f"#/{found[1]}/{int(found[2]) + earlier[found[1]]}"
    return value


def _docling_page(result: PageResult, figures: Figures) -> DoclingDocument:
    page = DoclingPage(result.number, result.size)
    for element in (*result.elements(), *_failure_note(result)):
        page.add(element, figures(result, element))
    return page.document


def _failure_note(result: PageResult) -> list[Element]:
    """A paragraph that says what is missing, so that no reader takes the page for complete."""
    if result.error is None:
        return []
    state = "is incomplete" if result.parts else "could not be converted"
    reason = result.error.encode(errors="backslashreplace").decode()  # a file's name need not be Unicode
    return [Element("text", f"[Page {result.number} {state}. {reason}]")]


WRITERS: dict[OutputFormat, Writer] = {"markdown": _markdown, "html": _html, "json": _json, "text": _text}
