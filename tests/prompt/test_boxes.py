"""Boxes in an answer, as pixels of the user's picture."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

import foveal
from foveal import Box
from foveal.cli.drawing import draw_boxes
from foveal.cli.main import app
from foveal.engine.sampling import Sampler
from foveal.media.pictures import from_image
from foveal.prompt.boxes import Canvas
from tests.support.checkpoints import copy, edit_json, noise
from tests.support.helpers import assert_refused, cli
from tests.support.remote_checkpoints import QWEN_VL

QWEN2_TAGS = [f"<|{name}_{edge}|>" for name in ("object_ref", "box") for edge in ("start", "end")]
# Each names the same part of a picture of 400x200, which Qwen2.5-VL resizes to 224x112 here.
ANSWERS = {
    QWEN_VL: "There: <ref>a cat</ref><box>(250,500),(750,1000)</box>",
    "qwen2_vl": "{}a cat{}{}(250,500),(750,1000){}".format(*QWEN2_TAGS),
    "qwen2_5_vl": '```json\n[\n\t{"bbox_2d": [56, 56, 168, 112], "label": "a cat"}\n]\n```',
    "qwen3_vl": '[{"label": "a cat", "bbox_2d": [250, 500, 750, 1000]}]',
}
CAT = (100, 100, 300, 200)


@pytest.fixture
def saying(qwen, tmp_path, monkeypatch):
    """Gives a family's checkpoint, and makes every answer the text that the real model would write."""

    def checkpoint(kind):
        folder = copy(qwen(kind), tmp_path / kind)
        if kind == "qwen2_vl":
            declared = {str(900 + at): {"content": tag, "special": True} for at, tag in enumerate(QWEN2_TAGS)}
            edit_json(folder / "tokenizer_config.json", added_tokens_decoder=declared)
        model = foveal.load(folder)
        ids = [*model._prompts.tokenizer.encode(ANSWERS[kind]), model._manifest.stop_token_ids[0]]
        monkeypatch.setattr(
            Sampler, "__call__", lambda self, _: next(vars(self).setdefault("script", iter(ids)))
        )
        return folder

    return checkpoint


@pytest.mark.parametrize("kind", ANSWERS)
def test_each_family_has_its_own_coordinates(kind, saying, tmp_path):
    model, picture = foveal.load(saying(kind)), noise(400, 200)
    assert model.generate("Where?", [noise(50, 60), picture]).boxes == (Box("a cat", CAT, 1),)
    assert model.generate("Where?").boxes == ()

    model.encode(picture).save(path := tmp_path / "encoded.safetensors")
    assert model.generate("Where?", [path]).boxes == (Box("a cat", CAT, 0),)


def test_embeddings_of_unknown_size_give_a_warning_and_no_boxes(saying, caplog):
    model = foveal.load(saying(QWEN_VL))
    answer = model.generate("Where?", [foveal.EncodedMedium(np.ones((256, 256)), (1, 1, 1))])
    assert (answer.text, answer.boxes) == (ANSWERS[QWEN_VL], ())
    assert "does not record its size" in caplog.text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "<ref> dogs</ref><box>(1,2),(3,4)</box> <box>(5, 6), (7, 8)</box>",
            [("dogs", 1, 2, 3, 4), ("dogs", 5, 6, 7, 8)],
        ),
        ("<ref>a</ref> is not at <box>(1,2),(3,4)</box>", [(None, 1, 2, 3, 4)]),
        ("<ref>lost <ref>b</ref><box>(30,40),(10,2000)</box>", [("b", 10, 40, 30, 1000)]),
        ("<ref>sign</ref><quad>(1,5),(9,2),(8,7),(2,8)</quad>", [("sign", 1, 2, 9, 8)]),
        (
            '{"all": [{"bbox_2d": [1, 2, 3.5, 4], "text_content": "{x}"}, {"bbox_2d": [5, 6',
            [("{x}", 1, 2, 3, 4)],
        ),
        ('{"bbox_2d": [-5, 0, 1e999, 4], "label": 7}', [(None, 0, 0, 1000, 4)]),
        ('{"bbox_2d": [1, 2, 3]} {"bbox_2d": [NaN, 1, 2, 3]} <box>(1,2)</box> <box>(1,2),(3,4', []),
    ],
)
def test_the_forms_of_a_box(text, expected):
    assert [(box.label, *box.xyxy) for box in Canvas(0, (1000, 1000), (1000, 1000)).boxes(text)] == expected


def test_a_picture_that_was_not_resized_keeps_every_coordinate():
    text = "".join(f'{{"bbox_2d": [{at}, 0, 644, 9]}}' for at in range(644))
    assert [box.xyxy[0] for box in Canvas(0, (644, 28), (644, 28)).boxes(text)] == list(range(644))


PIECES = [
    "<ref>",
    "</ref>",
    "<box>",
    "</box>",
    "(7,1200),(-3,9)",
    "{",
    "}",
    '"bbox_2d":',
    "[1,2,900,4]",
    "[",
    ",",
    "x",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join), st.integers(1, 5000), st.integers(1, 5000))
def test_any_answer_gives_boxes_inside_the_picture(text, width, height):
    boxes = Canvas(0, (width, height), (1000, 1000)).boxes(f"<box>(7,1200),(-3,9)</box>{text}")
    assert boxes
    for left, top, right, bottom in (box.xyxy for box in boxes):
        assert 0 <= left <= right <= width
        assert 0 <= top <= bottom <= height


def test_draw_marks_the_upright_picture(saying, tmp_path):
    photo, out, sideways = tmp_path / "photo.jpg", tmp_path / "out.png", Image.Exif()
    sideways[274] = 6
    Image.new("RGB", (200, 400), "white").save(photo, exif=sideways)
    arguments = ["run", "Where?", photo, "-m", saying(QWEN_VL), "--draw", out, "--json"]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert json.loads(result.stdout)["boxes"] == [{"label": "a cat", "xyxy": list(CAT), "medium": 0}]

    marked = (np.asarray(Image.open(out)) < 250).any(axis=2)
    assert marked.shape == (200, 400)
    assert marked[100:, [100, 300]].all()
    assert marked[[100, 199], 100:301].all()
    assert not marked[101:199, 101:300].any()
    assert marked[:100].sum() > 100  # the label


def test_draw_is_refused_where_it_cannot_work(qwen, folder, film, tmp_path):
    noise(40, 20).save(photo := tmp_path / "photo.png")
    before, out, run = photo.read_bytes(), tmp_path / "out.png", ("run", "Where?", "-m", qwen("qwen2_vl"))
    assert_refused(cli(*run, film, "--draw", out), "last image")
    assert_refused(cli(*run, photo, "--draw", photo), "overwrite")
    assert_refused(cli(*run, photo, "--draw", tmp_path / "out.txt"), ".png")
    assert_refused(cli("run", "Where?", photo, "-m", folder, "--draw", out), "no bounding box format")
    with pytest.raises(foveal.FovealError, match="PNG"):
        draw_boxes(from_image(noise(2, 17_000)), [], tmp_path / "out.webp")
    assert (photo.read_bytes(), out.exists()) == (before, False)
