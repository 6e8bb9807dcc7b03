"""Codes, scans and the search over them, on vectors that no model made."""

import numpy as np
import pytest

import foveal
from foveal.retrieval import search
from foveal.retrieval.record import VectorRecord
from foveal.retrieval.scores import heat
from foveal.retrieval.store import Page, Store
from tests.support.page_vectors import unit, vectors


def filled(folder, pages, compact=False):
    prompts = {"page": "", "before_query": "", "after_query": ""}
    names = {"model": "", "revision": None, "identity": "", "precision": "f32", "prompts": prompts}
    seen = {"inputs": {}, "position_axes": 1, "dpi": 1, "detail": "full", "max_pixels": None}
    record, store = VectorRecord(**names, **seen, width=128, compact=compact), Store(folder)
    with store.alone(), store.changing(record):
        store.set_files({str(at): f"{at:064x}" for at in range(len(pages))})
        store.add([Page.of(f"{at:064x}", 1, page, compact) for at, page in enumerate(pages)])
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
