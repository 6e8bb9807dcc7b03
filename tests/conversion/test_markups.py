"""What the models write, as elements."""

import re

import pytest
from docling_core.types.doc import DoclingDocument
from docling_core.types.doc.doctags import DocTagsDocument
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from foveal.conversion.docling_pages import DoclingPage
from foveal.conversion.markups import MARKUPS
from tests.support.page_models import box, page, tag

DOCTAGS, MARKDOWN = MARKUPS["doctags"], MARKUPS["markdown"]
TABLE = (
    "<ecel><ched>Year<lcel><nl><ucel><ched>2024<ched>2025<nl>"
    "<rhed>Pears<fcel>both<lcel><nl><rhed>Plums<ucel><xcel><nl>"
)
PAGE = page(
    tag("page_header", "Annual report", 10, 5, 90, 12),
    tag("title", "Fruit", 50, 20, 200, 30),
    tag("section_header_level_2", "Sales", 50, 40, 200, 50),
    tag("text", "They rose by 5%.", 50, 60, 450, 80),
    "<unordered_list>" + tag("list_item", "Pears"),
    tag("list_item", "Plums", 50, 110, 90, 120) + "\n</unordered_list>",
    tag("otsl", TABLE + tag("caption", "Table 1", 50, 260, 99, 270), 50, 200, 450, 250),
    tag("formula", r"x ^ { 2 } = \frac { a } { b }", 100, 280, 300, 300),
    tag("code", "<_Python_> if a:\n    b()", 50, 310, 300, 340),
    tag("picture", "<logo>" + tag("caption", "A logo", 50, 410, 99, 420), 50, 350, 150, 400),
    tag("checkbox_selected", "Paid", 50, 430, 90, 440),
    tag("footnote", "1 In tonnes", 50, 450, 150, 460),
)


def contents(document):
    def facts(item):
        cells = item.data.table_cells if item.label == "table" else []
        spans = [(each.text, each.start_row_offset_idx, each.row_span, each.col_span) for each in cells]
        named = (getattr(item, name, None) for name in ("level", "code_language"))
        captions = [each.resolve(document).text for each in getattr(item, "captions", ())]
        place = [round(each) for each in item.prov[0].bbox.as_tuple()]
        return (
            item.label,
            getattr(item, "text", "").strip(),
            item.content_layer,
            *named,
            spans,
            captions,
            place,
        )

    return [facts(each) for each in (*document.texts, *document.tables, *document.pictures)]


def test_a_well_formed_page_gives_what_doclings_own_parser_gives():
    image = Image.new("RGB", (1000, 1500))
    theirs = DoclingDocument.load_from_doctags(DocTagsDocument.from_doctags_and_image_pairs([PAGE], [image]))
    ours = DoclingPage(1, image.size)
    for element in DOCTAGS.elements(PAGE):
        ours.add(element)
    assert contents(ours.document) == contents(theirs)


@pytest.mark.parametrize(
    ("answer", "texts"),
    [
        (
            tag("text", "If a<b and c>d, use List<String> or <title>"),
            ["If a<b and c>d, use List<String> or <title>"],
        ),
        (tag("otsl", "<fcel><0.05<fcel>>7<nl><fcel><fcel>x<nl>"), ["<0.05\t>7\n\tx"]),
        (tag("checkbox_selected") + tag("checkbox_unselected", "No"), ["[x]", "[ ] No"]),
        (f"<text>{box()}It was cut", ["It was cut"]),
        (f"<text>{box()}One<text>{box()}Two</text>", ["One", "Two"]),
        ("Bare words" + tag("paragraph", "More"), ["Bare words", "More"]),
        (
            tag("key_value_region", f"<key_0>{box()}Total<link_1></key_0>" + tag("value_1", "9")),
            ["Total", "9"],
        ),
        (tag("picture", tag("text", "Inside")), ["", "Inside"]),
        (tag("chart", "<bar_chart><otsl><fcel>a<fcel>1<nl></otsl>" + tag("caption", "C")), ["a\t1\nC"]),
        (f"<otsl>{box()}<fcel>a<nl>" + tag("text", "After") + tag("caption", "Own"), ["a", "After", "Own"]),
    ],
)
def test_no_text_is_lost_from_an_odd_page(answer, texts):
    assert [each.plain_text for each in DOCTAGS.elements(page(answer))] == texts


NAMES = ["text", "otsl", "picture", "chart", "caption", "list_item", "ordered_list", "code", "doctag", "form"]
PIECES = [
    *(each for name in NAMES for each in (f"<{name}>", f"<{name}>{box(600, 9, 3, 9)}", f"</{name}>")),
    *("<fcel>", "<ecel>", "<lcel>", "<ucel>", "<xcel>", "<nl>", "<loc_5>", "\n", *[None] * 12),
]


@given(st.lists(st.sampled_from(PIECES), max_size=30))
def test_every_word_of_any_answer_reaches_the_document(pieces):
    answer = "".join(piece or f" W{at}X " for at, piece in enumerate(pieces))
    written = DoclingPage(1, (100, 100))
    for element in DOCTAGS.elements(answer):
        written.add(element)
    for text in (written.document.export_to_markdown(), written.document.export_to_html()):
        assert set(re.findall(r"W\d+X", text)) == set(re.findall(r"W\d+X", answer))


def test_a_loop_inside_an_element_is_skipped_and_one_of_whole_elements_is_not():
    before = "<doctag>" + tag("text", "Fine") + "\n"
    looping = f"{before}<otsl>{box(1, 2, 3, 4)}" + "<ecel>" * 70
    assert DOCTAGS.past_loop(looping) == before + tag("otsl", "<ecel><nl>", 1, 2, 3, 4)
    assert DOCTAGS.past_loop(f"{before}<code>{box(1, 2, 3, 4)}aaaa") == before + tag(
        "picture", "", 1, 2, 3, 4
    )
    assert DOCTAGS.past_loop(before * 5) is DOCTAGS.past_loop(f"{before * 5}<text>{box()}Fi") is None


def test_markdown_becomes_the_same_elements():
    answer = (
        "```markdown\n# Fruit\n\n### Sales\nThey **rose**\nby <b>5%.\n\n3. Pears\n4. Plums\n\n"
        "| a | b |\n|---|---|\n| 1 | 2 |\n\n$$x_1 * y_1 * z$$\n\n~~~python\nb()\n~~~\n\n"
        '<table><tr><th colspan="2">Year</th></tr><tr><td rowspan=2>p<td>q<tr><td>r</table>\n```'
    )
    elements = MARKDOWN.elements(answer)
    assert [(each.label, each.plain_text) for each in elements] == [
        ("title", "Fruit"),
        ("section_header", "Sales"),
        ("text", "They rose by <b>5%."),
        ("list_item", "3. Pears"),
        ("list_item", "4. Plums"),
        ("table", "a\tb\n1\t2"),
        ("formula", "x_1 * y_1 * z"),
        ("code", "b()"),
        ("table", "Year\np\tq\n\tr"),
    ]
    kinds = [[cell.kind for cell in row] for row in elements[-1].rows]
    assert kinds == [["column_header", "left"], ["data", "data"], ["up", "data"]]


def test_formulas_and_extra_cells_survive_markdowns_grammar():
    answer = "So $\\{a\\}\\,*b*$ holds.\n\n$$\nx\n=\ny_1\n$$\n\n| a |\n|---|\n| 1 | 2 |"
    texts = [each.plain_text for each in MARKDOWN.elements(answer)]
    assert texts == ["So $\\{a\\}\\,*b*$ holds.", "x\n=\ny_1", "a\n1\t2"]
