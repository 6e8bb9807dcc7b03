"""Codes, scans and the search over them, on vectors that no model made."""

from functools import partial

import numpy as np
import pytest

import foveal
from foveal.retrieval import codes, search
from foveal.retrieval.record import VectorRecord
from foveal.retrieval.scores import heat
from foveal.retrieval.store import Page, Store
from tests.support.page_vectors import unit, vectors

POOLED = dict.fromkeys(("before_instruction", "before_input", "after_input", "picture"), "") | {
    "instructions": {}
}


def filled(folder, pages, compact=False, pooled=None):
    prompts = {"page": "", "before_query": "", "after_query": "", "pooled": pooled}
    row = Page.without_codes if pooled else partial(Page.of, compact=compact)
    names = {"model": "", "revision": None, "identity": "", "precision": "f32", "prompts": prompts}
    seen = {"inputs": {}, "position_axes": 1, "dpi": 1, "detail": "full", "max_pixels": None}
    record, store = VectorRecord(**names, **seen, width=pages[0].shape[1], compact=compact), Store(folder)
    with store.alone(), store.changing(record):
        store.set_files({str(at): f"{at:064x}" for at in range(len(pages))})
        store.add([row(f"{at:064x}", 1, page) for at, page in enumerate(pages)])
        store.tidy()
    return store, record


@pytest.fixture(scope="module")
def crowd():
    """Near copies of a few pages, which the codes alone cannot rank."""
    random = np.random.default_rng(0)
    return [unit(vectors(at % 4, 60) + 0.02 * random.standard_normal((60, 128))) for at in range(400)]


@pytest.mark.parametrize("in_memory", [True, False])
def test_the_hits_are_brute_forces(in_memory, crowd, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "available_bytes", lambda: in_memory << 40)
    store, record = filled(tmp_path / "exact", crowd)
    small, small_record = filled(tmp_path / "compact", crowd, compact=True)
    missed = 0
    for seed in range(5):
        query = unit(crowd[seed][:12] + 0.1 * np.random.default_rng(seed).standard_normal((12, 128)))
        (scores,) = foveal.maxsim([query], [each.astype(np.float16) for each in crowd])
        hits, best = search.Searcher(store).search(record, query, 10), np.argsort(-scores)[:10].tolist()
        assert [int(hit.path) for hit in hits] == best
        np.testing.assert_allclose([hit.score for hit in hits], scores[best], atol=1e-4)
        rough = {int(hit.path) for hit in search.Searcher(small).search(small_record, query, 10)}
        assert {at % 4 for at in rough} == {seed % 4}
        missed += len(set(best) - rough)
    assert missed > 5
    assert len(search.Searcher(store).search(record, query, 1000)) == len(crowd)


def test_a_compact_page_takes_under_40_kb(tmp_path):
    filled(tmp_path, [vectors(seed, 750) for seed in range(30)], compact=True)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 30 * 40_000


def test_a_search_starts_again_when_a_writer_clears_its_version_away(crowd, tmp_path, monkeypatch):
    writer, record = filled(tmp_path, crowd[:50])
    searcher, query = search.Searcher(reader := Store(tmp_path), threads=1), crowd[7][:9]
    assert searcher.search(record, query, 1)[0].path == "7"

    def take(*arguments):
        monkeypatch.undo()
        with writer.changing(record):
            writer.set_files({"renamed": f"{7:064x}"})
            writer.remove([f"{at:064x}" for at in range(50) if at != 7])
            writer.tidy()
        return reader.take(*arguments)

    monkeypatch.setattr(reader, "take", take)
    assert [hit.path for hit in searcher.search(record, query, 5)] == ["renamed"]


def test_heat_is_where_the_query_matches():
    places = vectors(0, 6 * 9).reshape(6, 9, -1)
    warm = heat(places[[1, 4], [7, 2]], places)
    assert np.argwhere(warm > 0.1).tolist() == [[1, 7], [4, 2]]


@pytest.mark.parametrize(
    ("width", "count", "in_memory"),
    [
        (320, 40, True),
        *(pytest.param(width, 20, True, marks=pytest.mark.proof) for width in (2048, 4096)),
        (2048, 1, True),
        (4096, 1, False),
    ],
)
def test_wide_vectors_and_one_vector_a_page(width, count, in_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "available_bytes", lambda: in_memory << 40)
    random = np.random.default_rng(0)
    pages = [
        unit(vectors(at % 4, count, width) + random.normal(0, 0.3 * width**-0.5, (count, width)))
        for at in range(150)
    ]
    store, record = filled(tmp_path, pages, pooled=POOLED if count == 1 else None)
    (scores,) = foveal.maxsim([query := pages[7][:12]], [each.astype(np.float16) for each in pages])
    hits, best = search.Searcher(store).search(record, query, 10), np.argsort(-scores)[:10].tolist()
    assert [int(hit.path) for hit in hits] == best
    np.testing.assert_allclose([hit.score for hit in hits], scores[best], atol=1e-4)


@pytest.mark.parametrize("width", [2048, 4096])
def test_the_codes_of_one_vector_are_only_a_larger_copy_of_it(width):
    """This is why such a page has none. Codes are relative to the page's mean, which they hold in f32."""
    coded = codes.encode(vector := vectors(0, 1, width))
    np.testing.assert_allclose(codes.decode(coded, width)[:1], vector, rtol=0, atol=1e-6)
    assert len(coded) > 5 * vector.astype(np.float16).nbytes
