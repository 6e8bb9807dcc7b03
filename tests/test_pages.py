"""PDFs and TIFFs in a prompt: which pages, and passwords."""

import base64
import io
import json
import sys

import numpy as np
import pypdf
import pytest
from PIL import Image, TiffImagePlugin

import foveal
from foveal.cli import chat
from foveal.media.documents import document_in
from tests.checkpoints import noise
from tests.helpers import assert_refused, cli
from tests.oracle import user_turn
from tests.test_documents import one_page
from tests.test_pictures import saved

SCANS = [noise(30 + 10 * seed, 40, seed) for seed in range(4)]
PDF, TIFF = (  # Pillow leaves one format's settings on the images that it saves
    saved(SCANS[0].copy(), kind, append_images=[each.copy() for each in SCANS[1:]])
    for kind in ("PDF", "TIFF")
)


def locked(user, owner="owner"):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(PDF))
    writer.encrypt(user, owner)
    writer.write(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("pages", "indices"),
    [
        (None, [0, 1, 2, 3]),
        ("2", [1]),
        (" 4, 1 - 2,2", [3, 0, 1]),
        ("2\u20133", [1, 2]),
        ("3-", [2, 3]),
        (3, [2]),
        ([4, 2], [3, 1]),
        (range(1, 3), [0, 1]),
        (np.array([1, 3]), [0, 2]),
    ],
)
def test_the_model_sees_the_pages_that_were_chosen(pages, indices, model):
    twins = [SCANS[at] for at in indices]
    np.testing.assert_array_equal(model.logits("What?", [TIFF], pages=pages), model.logits("What?", twins))


def test_every_way_to_give_a_pdf(model, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(PDF)
    url = f"data:application/pdf;base64,{base64.b64encode(PDF).decode()}"
    expected = model.logits("What?", [document_in(PDF, "").page(1).decode(), SCANS[0]])
    for part in (
        {"type": "file", "file": path},
        {"type": "file", "file": {"file_data": url, "filename": "a.pdf"}},
        {"type": "file", "file": {"file_data": url.partition(",")[2].rstrip("=")}},
        {"type": "image", "image": PDF},
    ):
        message = {"role": "user", "content": [part, *user_turn("What?", [SCANS[0]])["content"]]}
        np.testing.assert_array_equal(model.logits([message], pages=2), expected)
    np.testing.assert_array_equal(model.logits("What?", [model.encode(path, pages=2), SCANS[0]]), expected)
    with pytest.raises(foveal.RequestError, match="one page"):
        model.encode(path, pages="1-2")
    with pytest.raises(foveal.MediaError, match="is a PDF"):
        model.logits([user_turn("What?", videos=[path])])


@pytest.mark.parametrize(
    "pages", ["", "0", "3-2", "-2", "1,,2", "two", 1.5, True, [], [0], range(3), {"a": 1}]
)
def test_wrong_pages(pages, model):
    with pytest.raises(foveal.RequestError, match="pages count from 1"):
        model.logits("What?", [PDF], pages=pages)


@pytest.mark.parametrize("pages", ["5", "2-5", "5-", range(1, 10**9)])
def test_pages_past_the_end(pages, model):
    with pytest.raises(foveal.MediaError, match="its last is 4"):
        model.logits("What?", [PDF], pages=pages)


def test_a_tiffs_thumbnail_is_no_page(model):
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for image, kind in ((SCANS[0], 2), (Image.new("RGB", (8, 8)), 1), (SCANS[1], 2)):
            image.save(writer, "TIFF", tiffinfo={254: kind})
            writer.newFrame()
    np.testing.assert_array_equal(model.logits("What?", [file.getvalue()]), model.logits("What?", SCANS[:2]))


def test_passwords(model):
    expected = model.logits("What?", [PDF], pages=1)
    for pdf, password in (
        (locked("pässword"), "pässword"),
        (locked("a"), "owner"),
        (locked(""), "another's"),
    ):
        np.testing.assert_array_equal(model.logits("What?", [pdf], pages=1, password=password), expected)
    with pytest.raises(foveal.MediaError, match="needs a password"):
        model.logits("What?", [locked("secret")])
    with pytest.raises(foveal.MediaError, match=r"does not open The medium given as bytes\. Check it\.$"):
        model.logits("What?", [locked("secret")], password="guess")


def test_a_form_that_cannot_be_drawn_is_reported(caplog):
    document_in(one_page(b"", b"", b"/NeedsRendering true /AcroForm << /Fields [] /XFA [] >>"), "tax.pdf")
    assert "tax.pdf is an XFA form" in caplog.text


def test_run_inspect_and_a_batch(folder, model, tmp_path):
    (path := tmp_path / "보고서 1.pdf").write_bytes(locked("secret"))
    flags, secret = ["-m", folder, "--max-tokens", 4], {"FOVEAL_PDF_PASSWORD": "secret"}
    expected = model.generate("What?", [PDF], pages="2-3", max_tokens=4)
    answer = cli("run", "What?", path, "--pages", "2-3", "--password", "secret", "--json", *flags)
    assert json.loads(answer.stdout)["token_ids"] == expected.token_ids
    (facts,) = json.loads(cli("inspect", folder, path, "--pages", "2-3", "--json", env=secret).stdout)[
        "media"
    ]
    tokens = sum(len(model.encode(PDF, pages=page).embeddings) for page in (2, 3))
    assert (facts["pages"], facts["visual_tokens"]) == (2, tokens)
    assert_refused(cli("run", "What?", path, "--pages", "9", "-m", "not/fetched", env=secret), "no page 9")

    line = {"id": 1, "prompt": "What?", "media": [path.name], "pages": [2, 3]}
    (batch := tmp_path / "in.jsonl").write_text(json.dumps(line))
    answer = cli("run", "--batch", batch, *flags, env=secret)
    assert json.loads(answer.stdout)["token_ids"] == expected.token_ids


def test_chat(folder, model, tmp_path, monkeypatch, capsys, caplog):
    (path := tmp_path / "a b.tif").write_bytes(TIFF)
    lines = f"One\n/clear\n/pages x\n/pages 4\n/file {path}\nTwo\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
    chat.run_chat([str(path)], {"model": folder}, {"max_tokens": 5, "pages": "1-2"})
    answers = [model.generate(*each, max_tokens=5).text for each in (("One", SCANS[:2]), ("Two", SCANS[3:]))]
    assert capsys.readouterr().out == "".join(f"{each}\n" for each in answers)
    assert "pages count from 1" in caplog.text
