"""Each format, read back by a parser that we did not write."""

import json
import re

import pytest
from docling_core.types.doc import DoclingDocument
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import html
from markdown_it import MarkdownIt

from foveal.conversion import markdown_text
from foveal.conversion.elements import Region
from foveal.conversion.results import PageResult, Part
from foveal.conversion.writers import WRITERS
from tests.support.page_models import page, tag

RENDERER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
HOSTILE = "<script>alert(1)</script> <img src=x onerror=y> [a](javascript:b) &lt; *c* _d_ `e`"


def reading(number, *elements, **more):
    return PageResult("digest", number, "doctags", (600, 800), [Part(Region(), page(*elements))], **more)


def written(kind, *readings, name="report"):
    return "".join(WRITERS[kind](name, readings, lambda reading, element: None))


FIRST = reading(
    2,
    tag("page_header", "Running head"),
    tag("section_header_level_1", "1. Sales & costs"),
    tag("text", "H$_{2}$O costs $5 and x_y $6, if p < 0.05."),
    f"<ordered_list>{tag('list_item', '7. Pears')}{tag('list_item', '8. Plums')}</ordered_list>",
    tag("otsl", "<ched>Year<lcel><nl><ched>a|b<ched>c<nl><fcel>1<fcel>2<nl>" + tag("caption", "Table 1")),
)
SECOND = reading(
    5,
    f"<unordered_list>{tag('list_item', '• Figs')}</unordered_list>",
    tag("formula", "a<b"),
    tag("code", "<_Python_>if a < b:\n    c_d(*e)"),
    tag("otsl", "<fcel>z<nl>" + tag("caption", "Table 2"), 250, 250, 500, 375),
    error="It looped.",
)


def test_markdown():
    assert written("markdown", FIRST, PageResult("digest", 3, "doctags"), SECOND).split("\n\n") == [
        "## 1. Sales & costs",
        "H$_{2}$O costs $5 and x_y $6, if p < 0.05.",
        "7. Pears\n8. Plums",
        "Table 1",
        "| Year     | Year   |\n|----------|--------|\n| a&#124;b | c      |\n| 1        | 2      |",
        "- Figs",
        "$$a< b$$",
        "```python\nif a < b:\n    c_d(*e)\n```",
        "Table 2",
        "| z   |\n|-----|",
        "[Page 5 is incomplete. It looped.]\n",
    ]


def test_text_has_no_markup_and_no_running_head():
    assert written("text", FIRST).split("\n\n")[2:] == [
        "7. Pears",
        "8. Plums",
        "Year\na|b\tc\n1\t2\nTable 1\n",
    ]
    assert written("text", FIRST).startswith("1. Sales & costs\n")


def test_json_is_one_document_of_docling_with_pages_and_boxes():
    text = written("json", FIRST, SECOND)
    document = DoclingDocument.model_validate_json(text)
    assert json.loads(text) == document.export_to_dict()
    assert (document.name, sorted(document.pages)) == ("report", [2, 5])
    assert [each.caption_text(document) for each in document.tables] == ["Table 1", "Table 2"]
    place = document.tables[1].prov[0]
    assert (place.page_no, place.bbox.as_tuple()) == (5, (300, 400, 600, 600))
    assert [item.prov[0].page_no for item, _ in document.iterate_items()] == [2] * 6 + [5] * 6
    assert (document.texts[0].text, document.texts[0].content_layer) == ("Running head", "furniture")
    assert "Figs" in document.export_to_markdown(page_no=5)


def test_html_has_merged_cells_and_formulas():
    tree = html.fromstring(written("html", FIRST, SECOND))
    assert [each.get("id") for each in tree.find_class("page")] == ["page-2", "page-5"]
    assert tree.xpath("//th[@colspan=2]/text()") == ["Year"]
    assert tree.xpath("//math") and "Running head" not in tree.text_content()


@pytest.mark.parametrize("kind", ["html", "markdown"])
def test_a_pages_text_and_a_files_name_stay_text(kind):
    places = [
        *(
            tag(name, HOSTILE)
            for name in ("text", "title", "section_header_level_1", "list_item", "footnote")
        ),
        tag("otsl", f"<ched>{HOSTILE}<nl><fcel>{HOSTILE}<nl>" + tag("caption", HOSTILE)),
        tag("picture", tag("caption", HOSTILE)),
        tag("code", f"```\n{HOSTILE}"),
        tag("formula", r"\href{javascript:b}{a} \text{</math><script>} [a](b)"),
        tag("text", "$<script>[a](javascript:b)$"),
    ]
    text = written(kind, reading(1, *places, error=HOSTILE), name=f"</title>{HOSTILE}")
    tree = html.fromstring(text if kind == "html" else RENDERER.render(text))
    assert not tree.xpath("//script | //img | //a | //em | //*[@href or @onerror]")
    assert tree.text_content().count(HOSTILE) == 11 + (kind == "html")


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from([*"ab1 \n\\`*_~<>/&;#[]():!=|@.", "amp", "**", "---"]), max_size=12).map("".join)
)
def test_any_paragraph_is_shown_as_it_is(text):
    shown = html.fromstring(f"<div>{RENDERER.render(markdown_text.block_text(text.strip()))}</div>")
    if not re.search(r"^ *[-*]( |$)", text, re.MULTILINE):  # a typed bullet is shown as one
        assert {each.tag for each in shown.iter()} <= {"div", "p", "br"}
        assert shown.text_content().split() == text.split()


@pytest.mark.parametrize("kind", ["html", "markdown"])
def test_signs_numbers_and_ticks_are_neither_lost_nor_invented(kind):
    items = ["2) baz", "(a) foo", "3.1 qux", "- 7 below"]
    texts = ["- 5 degrees", "153. A rocket", "155. A ball"]
    ticks = tag("checkbox_selected", "Yes") + tag("checkbox_unselected", "No")
    listed = "".join(f"<ordered_list>{tag('list_item', each)}</ordered_list>" for each in items[:3])
    listed += f"<unordered_list>{tag('list_item', items[3])}</unordered_list>"
    text = written(
        kind, reading(1, tag("title", "Item #"), *(tag("text", each) for each in texts), listed, ticks)
    )
    tree = html.fromstring(text if kind == "html" else RENDERER.render(text))
    shown = [
        line for each in tree.xpath("//h1 | //p | //li[not(p)]") if (line := each.text_content().strip())
    ]
    assert shown == ["Item #", *texts, *items, "[x] Yes", "[ ] No"] and not tree.xpath("//ol")
