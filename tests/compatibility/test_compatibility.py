"""What a release stored still opens, and what it offered is still there."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import foveal
from foveal import manifest
from foveal.media import encoded
from foveal.retrieval import record
from tests.compatibility import surface
from tests.compatibility.write import CONVERTING, QUERY, STORED, results
from tests.support.checkpoints import noise
from tests.support.page_models import text_pdf


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize("kernels", ["", "off"])
def test_stored_files_give_what_they_gave(stored, kernels, monkeypatch):
    if kernels:
        monkeypatch.setenv("FOVEAL_KERNELS", kernels)
    found, expected = results(stored), np.load(stored / "results.npz")
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if name.startswith("folder"):  # int8 rounds differently in each build, by half of what verify allows
            assert np.linalg.norm(found[name] - value) < 0.1 * np.linalg.norm(value), name
        else:  # f16, and codes whose query is rounded to 8 bits unless NumPy scans them
            np.testing.assert_allclose(found[name], value, rtol=0, atol=1e-2, err_msg=name)


@pytest.mark.parametrize("name", ["index", "compact"])
def test_a_stored_index_takes_more_pages_and_embeds_none_again(stored, name):
    noise(20, 20, 9).save(stored / "new.png")
    with foveal.Index(stored / name, stored / "retriever") as index:
        assert {hit.path for hit in index.search(QUERY)} == {"/documents/pages.tif"}
        report = index.update([stored / "pages.tif", stored / "new.png"])
        assert (report.files, report.pages, report.added) == (2, 4, 1)
        assert index.html(QUERY, index.search(QUERY)).count("data:image/jpeg") == 4


# Text indexes and conversions are stored from 0.2 on.
SINCE_TEXT = pytest.mark.parametrize(
    "stored", sorted(path.parent for path in STORED.glob("*/text")), ids=lambda path: path.name, indirect=True
)


@SINCE_TEXT
def test_a_stored_text_index_finds_its_words_and_takes_more(stored):
    (stored / "new.pdf").write_bytes(text_pdf("Invoice INV-0043"))
    for name, retriever in (("text", None), ("hybrid", stored / "retriever")):
        with foveal.Index(stored / name, retriever) as index:
            assert index.update([stored / "new.pdf"]).pages == 3
            found = [index.search(query)[0] for query in ("INV-0042", "plum", "INV-0043")]
            assert [(Path(hit.path).stem, hit.page) for hit in found] == [
                ("words", 2),
                ("words", 1),
                ("new", 1),
            ]


@SINCE_TEXT
def test_a_stored_conversion_is_written_again_from_its_stored_pages(stored):
    expected = (output := stored / "converted" / "pages.md").read_bytes()
    output.unlink()
    report = foveal.convert(stored / "pages.tif", output.parent, model=stored / "folder", **CONVERTING)
    assert (report.pages, report.read, output.read_bytes()) == (3, 0, expected)


def test_every_format_is_among_them():
    def formats(pattern):
        return {json.loads(path.read_bytes())["format"] for path in STORED.glob(pattern)}

    media = {foveal.EncodedMedium.load(path)._description.format for path in STORED.glob("*/*.safetensors")}
    assert formats("*/*/foveal.json") == set(range(1, manifest.FORMAT + 1))
    assert formats("*/*/index.json") == set(range(1, record.FORMAT + 1))
    assert media == set(range(1, encoded._FORMAT + 1))


def test_the_public_surface(model):
    recorded, current = surface.recorded(), surface.current(model)
    assert sorted(recorded - current) == [], "Programs that use these would break."
    assert sorted(current - recorded) == [], "To promise these: python -m tests.compatibility.surface"
