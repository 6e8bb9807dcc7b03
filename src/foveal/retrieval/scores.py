"""MaxSim: each of a query's vectors takes its best match in a page, and those products add up."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from foveal.errors import RequestError


def maxsim(queries: Iterable[ArrayLike], pages: Iterable[ArrayLike]) -> NDArray[np.float32]:
    """Return the MaxSim score of each query against each page, shaped (queries, pages).

    Each query and each page is shaped (tokens, width), as `embed_queries` and `embed_pages` return them.
    """
    asked = [_matrix(each, "query") for each in queries]
    if not asked:
        return np.empty((0, sum(1 for _ in pages)), np.float32)
    stacked = np.concatenate([_matrix(each, "query", asked[0].shape[1]) for each in asked]).T
    starts = np.cumsum([0, *map(len, asked[:-1])])
    best = ((_matrix(page, "page", len(stacked)) @ stacked).max(axis=0) for page in pages)
    return np.array([np.add.reduceat(each, starts) for each in best], np.float32).reshape(-1, len(asked)).T


def heat(query: NDArray[np.float32], places: NDArray[np.float32]) -> NDArray[np.float32]:
    """A heat map of vectors [rows, columns, width]: 1 at a query vector's best match, 0 at its mean match."""
    matches = places @ query.T
    mean, best = matches.mean(axis=(0, 1)), matches.max(axis=(0, 1))
    strength = ((matches - mean) / (best - mean).clip(1e-6)).clip(0, 1)
    return np.asarray(strength.max(axis=2) ** 4)  # the power fades weak matches, so the page stays readable


def _matrix(item: ArrayLike, name: str, width: int | None = None) -> NDArray[np.float32]:
    try:
        vectors = np.asarray(item, np.float32)
    except (TypeError, ValueError) as error:
        raise RequestError(f"A {name} must be an array of vectors: {error}.") from error
    if vectors.ndim != 2 or not vectors.size or width not in (None, vectors.shape[1]):
        raise RequestError(
            f"A {name} must be shaped (tokens, {width or 'width'}), not {vectors.shape}. "
            "Give lists, as embed_queries and embed_pages of one model return them."
        )
    return vectors
