"""Rounds a layer's weights so that its outputs change least, where plain rounding changes the weights least.

This is GPTQ (Frantar et al., 2022) with a search for each block's scale. The columns are rounded one after
another. The layer's inputs are correlated, so the later columns can make up for most of each error.
"""

import numpy as np
from numpy.typing import NDArray

from foveal.checkpoint.weight import Floats
from foveal.graph.quantize import packed

# Only inputs in the same span make up for each other, so memory grows with a layer's width and not with its
# square. The samples have too few tokens to show the correlations among many more.
SPAN = 4096
_DAMPING = 0.08  # of the inputs' mean square. It stands for the inputs that the samples lack.
# The codes to try for a block's largest value. Twice as many gain under 1% of the error.
_PEAK_CODES = {4: (-7, -7.3, -7.6, -7.9, -8.2, -8.5, -8.8, 7.2), 8: (-128,)}
_ROWS_AT_ONCE = 1024


class Moments:
    """The sum of the outer products of a layer's inputs, for each span of them."""

    def __init__(self, inputs: int, block: int) -> None:
        blocks = np.arange(0, inputs, block)
        runs = np.array_split(blocks, -(-inputs // SPAN))
        self.block = block
        self.spans = [slice(run[0], run[-1] + block) for run in runs]  # the last may end past the inputs
        self.sums = [np.zeros((len(run) * block,) * 2, np.float32) for run in runs]

    def add(self, rows: Floats) -> None:
        """Count the inputs of some tokens, [tokens, inputs]."""
        for span, total in zip(self.spans, self.sums, strict=True):
            part = np.ascontiguousarray(rows[:, span])
            total[: part.shape[1], : part.shape[1]] += part.T @ part


class Rounder:
    """Quantises the rows of one layer's weights."""

    def __init__(self, moments: Moments, bits: int) -> None:
        self._bits, self._block = bits, moments.block
        self._spans = [
            (span, _SpanRounder(total, bits, moments.block))
            for span, total in zip(moments.spans, moments.sums, strict=True)
        ]

    def __call__(self, rows: Floats) -> tuple[NDArray[np.uint8], Floats]:
        """The codes and scales, as `quantize.to_blocks` lays them out."""
        block, half = self._block, 1 << (self._bits - 1)
        rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % block)))
        codes, scales = np.empty(rows.shape, np.uint8), np.empty(rows[:, ::block].shape, np.float32)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            for span, rounder in self._spans:
                levels, steps = rounder(rows[some, span].T)
                codes[some, span] = (levels + half).T
                scales[some, span.start // block : span.stop // block] = steps.T
        return packed(codes.reshape(len(rows), -1, block), self._bits), scales


class _SpanRounder:
    """For a row with the errors e, in the order of rounding, the output's squared error is |factor @ e|².

    The factor is lower triangular. So term j depends only on the columns up to j, and column j is rounded to
    make it as small as it can be.
    """

    def __init__(self, moments: Floats, bits: int, block: int) -> None:
        self._bits, self._block = bits, block
        # The largest inputs go first, while most columns are left to make up for them. Blocks stay whole.
        squares = moments.diagonal().reshape(-1, block)
        self._block_order = np.argsort(-squares.sum(axis=1), kind="stable")
        inside = np.argsort(-squares[self._block_order], axis=1, kind="stable")
        self._order = (block * self._block_order[:, None] + inside).ravel()

        backwards = self._order[::-1]
        damped = moments[np.ix_(backwards, backwards)] / (squares.mean() or np.float32(1))
        damped[np.diag_indices_from(damped)] += _DAMPING
        self._factor = np.ascontiguousarray(np.linalg.cholesky(damped)[::-1, ::-1].T, np.float32)

    def __call__(self, columns: Floats) -> tuple[Floats, Floats]:
        """From weights [inputs, rows], the signed levels [inputs, rows] and the steps [blocks, rows]."""
        exact = columns[self._order]
        levels, errors = np.empty_like(exact), np.empty_like(exact)
        steps = np.empty((len(self._block_order), exact.shape[1]), np.float32)
        for index, place in enumerate(self._block_order):
            own = slice(start := index * self._block, start + self._block)
            factor = self._factor[own, own]
            # These values would cancel all that this block can of the errors so far.
            wanted = exact[own] + np.linalg.inv(factor) @ (self._factor[own, :start] @ errors[:start])
            chosen, steps[place] = _best_fit(wanted, factor, self._bits)
            levels[self._order[own]], errors[own] = chosen, exact[own] - chosen * steps[place]
        return levels, steps


def _best_fit(wanted: Floats, factor: Floats, bits: int) -> tuple[Floats, Floats]:
    """Round one block [inputs, rows] with several scales, and keep each row's best levels and step."""
    half, (block, count) = 1 << (bits - 1), wanted.shape
    rows, peak_codes = np.arange(count), np.array(_PEAK_CODES[bits], np.float32)
    peaks = wanted[np.abs(wanted).argmax(axis=0), rows]
    normalised = wanted / np.where(peaks == 0, np.float32(1), peaks)
    errors = (normalised[:, None] * peak_codes[:, None]).reshape(block, -1)  # once the levels are taken off
    levels, feedback = np.empty_like(errors), factor / factor.diagonal()[:, None]
    for column, level in enumerate(levels):
        np.rint(errors[column] + feedback[column, :column] @ errors[:column], out=level)
        errors[column] -= level.clip(-half, half - 1, out=level)

    outputs = (factor @ levels).reshape(block, -1, count)  # [inputs, trials, rows]
    overlap = np.einsum("itr,ir->tr", outputs, factor @ normalised)
    steps = overlap / np.maximum(np.einsum("itr,itr->tr", outputs, outputs), 1e-30)  # by least squares
    best = (overlap * steps).argmax(axis=0)
    return np.asarray(levels.reshape(block, -1, count)[:, best, rows], np.float32), steps[best, rows] * peaks
