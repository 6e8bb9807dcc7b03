"""The kernels' scans of an index, in every build and in NumPy, against plain MaxSim."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import foveal
from foveal.retrieval import codes
from foveal.retrieval.scans import Scans
from foveal.runtime import kernels
from tests.support.kernel_builds import every_build, library
from tests.support.page_vectors import vectors


def scans_on(build, query):
    path = build and library(build)
    with (
        patch.object(kernels, "chosen", return_value=build),
        patch.object(kernels, "library", return_value=path),
    ):
        return Scans(query)


def joined(blobs):
    return np.frombuffer(b"".join(blobs), np.uint8), np.cumsum([0, *map(len, blobs)])


@pytest.mark.parametrize("build", [*every_build(), None])
@settings(max_examples=30)
@given(
    st.lists(st.integers(1, 150), min_size=1, max_size=3),
    st.integers(1, 70),
    st.sampled_from([24, 40, 128, 320]),
    st.integers(0, 99),
)
def test_every_build_scores_as_maxsim_does(build, counts, asked, width, seed):
    pages, query = [vectors([seed, count], count, width) for count in counts], vectors(seed, asked, width)
    coded, halves = [codes.encode(each) for each in pages], [each.astype("<f2") for each in pages]
    decoded = [codes.decode(each, width) for each in coded]
    for page, back in zip(pages, decoded, strict=True):
        # Eight even levels leave 3.7% of a normal variance, and the padding of a narrow vector adds to it.
        assert np.mean(np.sum((back[: len(page)] - page) ** 2, axis=1)) < 0.05
    scans = scans_on(build, query)
    exact = scans.of_vectors(*joined([each.tobytes() for each in halves]))
    np.testing.assert_allclose(exact, foveal.maxsim([query], halves)[0], rtol=0, atol=1e-4)
    # The query is rounded to 63 levels, which moves a product by 0.002 or so.
    rough = scans.of_codes(*joined(coded))
    np.testing.assert_allclose(rough, foveal.maxsim([query], decoded)[0], rtol=0, atol=0.008 * asked**0.5)


@pytest.mark.parametrize("build", every_build())
def test_the_largest_products_do_not_overflow(build):
    page = np.zeros(320, "<f4").tobytes() + np.ones(16, "<f2").tobytes() + b"\xff" * (16 * 120)
    assert scans_on(build, np.ones((1, 320), np.float32)).of_codes(*joined([page])) == pytest.approx(
        3.5 * 320
    )
