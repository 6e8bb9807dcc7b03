"""Rounding that makes up for its own errors."""

import numpy as np
import pytest

from foveal.calibration import compensation
from foveal.calibration.compensation import Moments, Rounder
from foveal.graph import quantize
from foveal.layers.linear import BLOCK


def restored(codes, scales, bits, inputs):
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*scales.shape, -1)
    return ((codes - np.float32(2 ** (bits - 1))) * scales[..., None]).reshape(len(codes), -1)[:, :inputs]


def rounded(weight, tokens, bits):
    moments = Moments(weight.shape[1], BLOCK[bits])
    for some in np.array_split(tokens, 3):
        moments.add(some)
    return restored(*Rounder(moments, bits)(weight), bits, weight.shape[1])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("inputs", "span"), [(256, 4096), (208, 4096), (464, 256)])
def test_outputs_are_closer_on_inputs_that_it_never_saw(bits, inputs, span, monkeypatch):
    monkeypatch.setattr(compensation, "SPAN", span)
    random = np.random.default_rng(0)
    weight, mixing = (random.standard_normal((rows, inputs), np.float32) for rows in (1100, 32))
    # Nine tenths of the inputs' variance lie in 32 directions, which the rounding can nearly clear of errors.
    tokens = random.standard_normal((3000, 32), np.float32) @ mixing
    seen, unseen = np.split(tokens + 2 * random.standard_normal(tokens.shape, np.float32), [2500])
    plain = restored(*quantize.to_blocks(weight, bits, BLOCK[bits]), bits, inputs)
    ours, theirs = (
        np.square(unseen @ (each - weight).T).sum() for each in (rounded(weight, seen, bits), plain)
    )
    assert ours < theirs / 2


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("size", [0, 1e-8, 1e8])
def test_one_token_of_any_size_and_a_row_of_zeros_do_no_harm(bits, size):
    random = np.random.default_rng(0)
    weight = random.standard_normal((20, 128), np.float32)
    weight[0] = 0
    result = rounded(weight, size * random.standard_normal((1, 128), np.float32), bits)
    assert not result[0].any()
    # Rounding to n bits leaves about 2 / 2**n of a Gaussian's size.
    assert np.linalg.norm(result - weight) < 2.5 / 2**bits * np.linalg.norm(weight)


def test_the_moments_of_a_wide_layer_grow_only_with_its_width():
    sizes = [len(each) for each in Moments(18_944, 32).sums]
    assert sum(sizes) == 18_944
    assert max(sizes) <= 4096
