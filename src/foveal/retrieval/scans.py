"""MaxSim of one query with many stored pages: on Foveal's kernels, or else in NumPy."""

import ctypes
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.retrieval.codes import Bytes, Floats, decode, padded
from foveal.retrieval.scores import maxsim
from foveal.runtime import kernels

_QUERY_PEAK = 63  # so that AVX2 can add a vector's products with codes in 16 bits
_LANES = 16


def widened(page: Bytes, width: int) -> Floats:
    return page.view("<f2").reshape(-1, width).astype(np.float32)


class Scans:
    """Each method scores the pages that `offsets` delimit in `data`. The kernels release the GIL."""

    def __init__(self, query: Floats) -> None:
        self._query, self._width, build = query, query.shape[1], kernels.chosen()
        self._library = kernels.opened(kernels.library(build)) if build else None
        wide = padded(query)
        scales = np.abs(wide).max(axis=1) / np.float32(_QUERY_PEAK)
        self._coded = (
            *wide.shape,
            np.rint(wide / scales[:, None]).astype(np.int8, order="C"),
            scales,
            wide.sum(axis=0),
        )
        columns = np.ascontiguousarray(np.pad(query, ((0, -len(query) % _LANES), (0, 0))).T)
        self._exact = (*columns.shape[::-1], columns)

    def of_codes(self, data: Bytes, offsets: NDArray[np.int64]) -> Floats:
        if self._library:
            return _run(self._library.score_codes, self._coded, data, offsets)
        return self._in_numpy(decode(data[start:end], self._width) for start, end in pairwise(offsets))

    def of_vectors(self, data: Bytes, offsets: NDArray[np.int64]) -> Floats:
        if self._library:
            return _run(self._library.score_vectors, self._exact, data, offsets)
        return self._in_numpy(widened(data[start:end], self._width) for start, end in pairwise(offsets))

    def _in_numpy(self, pages: Iterable[Floats]) -> Floats:
        return maxsim([self._query], pages).ravel()


def _run(kernel: Any, query: tuple[Any, ...], data: Bytes, offsets: NDArray[np.int64]) -> Floats:
    scores = np.empty(len(offsets) - 1, np.float32)
    arguments = (len(scores), *query, data, offsets, scores)
    kernel(*(ctypes.c_int64(each) if isinstance(each, int) else each.ctypes for each in arguments))
    return scores
