"""Vectors like a page's, which no model made."""

import numpy as np


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def vectors(seed, count, width=128):
    random = np.random.default_rng(seed)
    return unit(random.standard_normal((count, width)) + 0.6 * random.standard_normal(width))
