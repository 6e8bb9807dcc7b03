from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

import foveal
from foveal.media import resizing

SIZES = st.tuples(st.integers(1, 150), st.integers(1, 150))


def noise(size):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8))


@settings(max_examples=300)
@given(SIZES, SIZES, st.sampled_from(Image.Resampling), st.integers(2, 5))
@example((3, 400), (2, 399), Image.Resampling.LANCZOS, 2)
@example((50, 100), (40, 80), Image.Resampling.LANCZOS, 2)  # the last shape that starts with its rows
@example((50, 100), (40, 79), Image.Resampling.LANCZOS, 2)
def test_strips_give_the_bytes_of_pillows_resize(old, new, resample, threads):
    image = noise(old)
    with (
        mock.patch.multiple(resizing, _LEAST_PIXELS=1, _MOST_PIXELS=2000),
        ThreadPoolExecutor(threads) as pool,
        resizing.resizing_on(pool, threads),
    ):
        assert resizing.resized(image, new, resample) == image.resize(new, resample)


@pytest.mark.parametrize(("threads", "uses_strips"), [(1, False), (2, True)])
def test_a_model_resizes_on_as_many_threads_as_it_was_given(folder, threads, uses_strips):
    with (
        foveal.load(folder, threads=threads) as model,
        mock.patch.object(resizing, "_one_pass", wraps=resizing._one_pass) as one_pass,
    ):
        model.encode(noise((40, 30)))
    assert one_pass.called == uses_strips
