"""Input past a stated limit is refused before any pixel is decoded. benchmarks/refusals.py times this."""

import pypdfium2
import pytest
from PIL import ImageFile

import foveal
from tests.support.engine import count_work
from tests.support.helpers import assert_refused, cli
from tests.support.oversized import blank_tiff, nested, oversized


def test_each_limit(model, tmp_path, monkeypatch):
    cases, work = oversized(tmp_path), count_work(model)
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda _: pytest.fail("It was decoded."))
    monkeypatch.setattr(pypdfium2.PdfPage, "render", lambda *_: pytest.fail("It was rendered."))
    for medium, options, words in cases.values():
        with pytest.raises(foveal.RequestError, match=words):
            model.generate("What?", [medium], **options)
    assert work == {"passes": 0, "runs": []}


def test_input_within_them_is_taken(model, film):
    assert (
        model.generate("What?", [blank_tiff(2049)], pages=2049, schema=nested(62), max_tokens=1).text == "["
    )
    everything = model.generate("What?", [film], fps=1000, max_frames=10**12, max_tokens=1)
    assert everything.prompt_tokens == model.generate("What?", [film], fps=10, max_tokens=1).prompt_tokens


def test_a_schema_file_too_deep_for_the_parser(tmp_path):
    (path := tmp_path / "deep.json").write_text('{"items":' * 100_000 + "{}" + "}" * 100_000)
    assert_refused(cli("run", "What?", "--schema", path), "more than 64 deep")
