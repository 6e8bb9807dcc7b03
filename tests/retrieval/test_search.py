"""Codes, scans and the search over them, on vectors that no model made."""

import os
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import foveal
from foveal.retrieval import codes, search
from foveal.retrieval.record import VectorRecord
from foveal.retrieval.scans import Scans
from foveal.retrieval.scores import heat
from foveal.retrieval.store import Page, Store
from foveal.runtime import kernels


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def vectors(seed, count, width=128):
    random = np.random.default_rng(seed)
    return unit(random.standard_normal((count, width)) + 0.6 * random.standard_normal(width))


def joined(blobs):
    return np.frombuffer(b"".join(blobs), np.uint8), np.cumsum([0, *map(len, blobs)])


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


@settings(max_examples=30)
@given(
    st.lists(st.integers(1, 150), min_size=1, max_size=3),
    st.integers(1, 70),
    st.sampled_from([24, 40, 128, 320]),
    st.integers(0, 99),
)
def test_every_build_scores_as_maxsim_does(counts, asked, width, seed):
    pages, query = [vectors([seed, count], count, width) for count in counts], vectors(seed, asked, width)
    coded, halves = [codes.encode(each) for each in pages], [each.astype("<f2") for each in pages]
    decoded = [codes.decode(each, width) for each in coded]
    for page, back in zip(pages, decoded, strict=True):
        # Eight even levels leave 3.7% of a normal variance, and the padding of a narrow vector adds to it.
        assert np.mean(np.sum((back[: len(page)] - page) ** 2, axis=1)) < 0.05
    for build in [*kernels.runnable(), "off"]:
        with patch.dict(os.environ, FOVEAL_KERNELS=build):
            scans = Scans(query)
        exact = scans.of_vectors(*joined([each.tobytes() for each in halves]))
        np.testing.assert_allclose(exact, foveal.maxsim([query], halves)[0], rtol=0, atol=1e-4)
        # The query is rounded to 63 levels, which moves a product by 0.002 or so.
        rough = scans.of_codes(*joined(coded))
        np.testing.assert_allclose(rough, foveal.maxsim([query], decoded)[0], rtol=0, atol=0.008 * asked**0.5)


@pytest.mark.parametrize("build", kernels.runnable())
def test_the_largest_products_do_not_overflow(build, monkeypatch):
    monkeypatch.setenv("FOVEAL_KERNELS", build)
    page = np.zeros(320, "<f4").tobytes() + np.ones(16, "<f2").tobytes() + b"\xff" * (16 * 120)
    assert Scans(np.ones((1, 320), np.float32)).of_codes(*joined([page])) == pytest.approx(3.5 * 320)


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
