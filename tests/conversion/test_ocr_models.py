"""The models that write Markdown with HTML in it: what they are asked, and what becomes of their answers."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import foveal
from foveal.conversion.docling_pages import DoclingPage
from foveal.conversion.elements import Region
from foveal.conversion.markups import MARKUPS
from tests.support.document_checkpoints import GLM, LIGHTON, MINISTRAL, document_checkpoint
from tests.support.page_models import dictate_pages, text_pdf

MARKUP = MARKUPS["markdown_with_html"]
ANSWER = """# Sales

<div style="text-align: center;">
    ![image](image_1.png)500,0,1000,250
    <p><strong>Pears</strong><br/>by area in m<sup>2</sup></p>
</div>
<table border="1">
  <thead>
    <tr><th colspan="2">Price</th><th>Year</th></tr>
  </thead>

  <tbody>
    <tr><td>$</td><td>10<sup>3</sup> ![image](image_2.png)</td><td>$</td></tr>
  </tbody>
</table>
If a<b and c>d, then $ \\{x_1\\} * y_{2} * z $ holds."""


def contents(answer, markup=MARKUP):
    return [(each.label, each.plain_text) for each in markup.elements(answer)]


def test_layout_tags_go_and_tables_and_figures_stay():
    assert contents(ANSWER) == [
        ("title", "Sales"),
        ("picture", ""),
        ("text", "Pears by area in m$^{2}$"),
        ("table", "Price\t\tYear\n$\t10$^{3}$\t$"),
        ("picture", ""),
        ("text", "If a<b and c>d, then $ \\{x_1\\} * y_{2} * z $ holds."),
    ]
    boxes = [each.box for each in MARKUP.elements(ANSWER) if each.label == "picture"]
    assert boxes == [Region(0.5, 0, 1, 0.25), None]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("```html\n<p>A</p>\n![image](image_1.png)\n```", [("code", "<p>A</p>\n![image](image_1.png)")]),
        ("Type `<br>` here", [("text", "Type <br> here")]),
        ("<h2>Part</h2><ul><li>One</li></ul>", [("section_header", "Part"), ("list_item", "One")]),
        ("<table><tr><td>a</table><table><tr><td>R&D", [("table", "a"), ("table", "R&D")]),
        ("| a<br>b |\n|---|\n| <b>1</b> |", [("table", "a b\n1")]),
        ("Before ![image](image_1.png)9,9,9,9 after", [("text", "Before after"), ("picture", "")]),
    ],
)
def test_odd_answers(answer, expected):
    assert contents(answer) == expected


def test_a_chat_models_table_keeps_its_dollar_signs_and_its_powers_apart():
    table = "<table><tr><td>$</td><td>2<sup>5</sup></td><td>US$</td></tr></table>"
    assert contents(table, MARKUPS["markdown"]) == [("table", "$\t2$^{5}$\tUS$")]


def test_tags_and_boxes_do_not_count_as_the_pages_text():
    text = MARKUP.without_tags(ANSWER)
    assert (len(text), re.findall(r"\d+", text)) == (len(ANSWER), ["2", "10", "3", "1", "2"])


PIECES = [
    *(f"<{slash}{name}>" for name in ("table", "tr", "td", "div", "li", "h1", "sup") for slash in ("", "/")),
    *(
        "![image](image_1.png)",
        "![image](image_2.png)1,2,30,40 ",
        "<br>",
        "\n",
        "\n\n",
        "$",
        "    ",
        *[None] * 10,
    ),
]


@given(st.lists(st.sampled_from(PIECES), max_size=30))
def test_every_word_and_figure_of_any_answer_reaches_the_document(pieces):
    answer = "".join(piece or f" W{at}X " for at, piece in enumerate(pieces))
    elements, written = MARKUP.elements(answer), DoclingPage(1, (100, 100))
    for element in elements:
        written.add(element)
    assert set(re.findall(r"W\d+X", written.document.export_to_markdown())) == set(
        re.findall(r"W\d+X", answer)
    )
    assert sum(each.label == "picture" for each in elements) == answer.count("![image]")


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        (GLM, "<|end_of_image|>Text Recognition:<|im_start|>assistant\n"),
        (LIGHTON, "<|image_pad|><|im_end|>\n<|im_start|>assistant\n"),
        pytest.param(MINISTRAL, "Answer with only the Markdown.[/INST]", marks=pytest.mark.proof),
    ],
)
def test_each_model_gets_its_own_prompt_and_its_answer_is_written(kind, ending, tmp_path, monkeypatch):
    (source := tmp_path / "a.pdf").write_bytes(text_pdf("Sales of pears\nrose"))
    requests = dictate_pages(monkeypatch, lambda request: ANSWER)
    with foveal.load(document_checkpoint(tmp_path / kind, kind), precision="f32") as model:
        report = foveal.convert(source, tmp_path / "out", model=model)
        foveal.convert(source, tmp_path / "out", model=model, to="json")
        (request,) = requests
        assert model._prompts.tokenizer.decode(request.prompt.token_ids, controls=True).endswith(ending)
    assert not report.errors and not [each for page in report.doubts for each in page.warnings]
    markdown = (tmp_path / "out" / "a.md").read_text()
    if kind == MINISTRAL:
        assert markdown == f"{ANSWER}\n"
        return
    (figure,) = (tmp_path / "out" / "a_figures").iterdir()
    linked = ANSWER.replace("![image](image_1.png)500,0,1000,250", f"![Image](a_figures/{figure.name})")
    assert markdown == linked.replace("![image](image_2.png)", "<!-- image -->") + "\n"
    with Image.open(figure) as saved:
        assert saved.size == pytest.approx((1025 / 2, 1025 / 4), abs=1)
    document = json.loads((tmp_path / "out" / "a.json").read_text())
    assert (len(document["pictures"]), document["tables"][0]["data"]["table_cells"][0]["col_span"]) == (2, 2)
