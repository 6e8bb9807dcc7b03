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
from foveal.api.settings import LoadSettings
from foveal.cli import chat
from foveal.frontend.settings import RequestSettings
from foveal.media.documents import document_in
from tests.support.checkpoints import noise
from tests.support.helpers import assert_refused, cli
from tests.support.oracle import user_turn
from tests.support.pdf_files import one_page
from tests.support.picture_files import saved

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


@pytest.mark.parametrize("big", [False, True])
def test_a_tiffs_thumbnails_and_masks_are_no_pages(big, model):
    thumbnail, mask = noise(8, 8), Image.new("1", (8, 8))
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for image, kind in ((thumbnail, 1), (SCANS[0], 2), (mask, 4), (SCANS[1], 2)):
            image.save(
                writer, "TIFF", tiffinfo={254: kind, **({262: 4} if image is mask else {})}, big_tiff=big
            )
            writer.newFrame()
    for pages, twins in ((None, SCANS[:2]), ("1-", SCANS[:2]), ("1,4", [thumbnail, SCANS[1]])):
        np.testing.assert_array_equal(
            model.logits("?", [file.getvalue()], pages=pages), model.logits("?", twins)
        )


def test_a_tiff_whose_chain_breaks_keeps_its_pages(model, caplog):
    data = bytearray(saved(SCANS[0].copy(), "TIFF"))
    link = 10 + 12 * data[8]
    data[link : link + 4] = (len(data) + 99).to_bytes(4, "little")
    np.testing.assert_array_equal(model.logits("?", [bytes(data)]), model.logits("?", SCANS[:1]))
    assert "no page past 1" in caplog.text


def test_a_part_has_pages_of_its_own(model):
    def asking(*parts):
        return [{"role": "user", "content": [*parts, {"type": "text", "text": "?"}]}]

    parts = [{"type": "file", "file": TIFF, "pages": "3-"}, {"type": "file", "file": TIFF}]
    np.testing.assert_array_equal(
        model.logits(asking(*parts), pages=1), model.logits("?", [*SCANS[2:], SCANS[0]])
    )
    with pytest.raises(foveal.RequestError, match="pages count from 1"):
        model.logits(asking({"type": "file", "file": TIFF, "pages": 0}))


def test_a_pillow_image_has_no_pages(model, caplog):
    model.logits("?", [Image.open(io.BytesIO(TIFF))], pages=3)
    assert "Only the current frame" in caplog.text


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
    with pytest.raises(foveal.MediaError, match=r"does not open The file given as bytes\. Check it\.$"):
        model.logits("What?", [locked("secret")], password="guess")
    for odd in ("p\udce4ss", 123456):
        with pytest.raises(foveal.RequestError, match="password is not shown"):
            model.logits("What?", [locked("secret")], password=odd)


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
    (cut := tmp_path / "cut.tif").write_bytes(TIFF[:-2000])
    lines = ["One", "/clear", "/pages", f"/file {cut}", "Lost", f"/file {path}"]
    lines += ["/pages x", "/pages 9", "None", "/pages 3", "Two"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    chat.run_chat([str(path)], LoadSettings(model=folder), RequestSettings(max_tokens=5, pages="1-2"))
    answers = [model.generate(*each, max_tokens=5).text for each in (("One", SCANS[:2]), ("Two", SCANS[2:3]))]
    assert capsys.readouterr().out == "".join(f"{each}\n" for each in answers)
    assert all(words in caplog.text for words in ("media are left out", "pages count from 1", "no page 9"))
