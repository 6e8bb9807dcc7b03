"""Adds up the probabilities of whole alternatives, and says which tokens the model must read for that."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foveal.engine.sampling import Logits
from foveal.engine.token_index import TokenIds

Path = tuple[int, ...]  # tokens that follow the answer so far
Scores = NDArray[np.float64]  # a log-probability for each alternative

_NEGLIGIBLE = math.log(1e-4)  # a spelling that could add only this share to its alternative is not read
_FIRST_ROUND, _LARGEST_ROUND = 4, 16  # paths


@dataclass(eq=False)
class Spelling:
    """One way to write an alternative: these tokens, and then any one of `ends`."""

    alternative: int
    tokens: Path
    ends: TokenIds
    logprob: float = 0.0  # of the tokens that are scored so far, so it can only fall


class Scoring:
    """Reads the likeliest spellings first, in rounds.

    A round is chosen only when the last one is complete. So the scores do not depend on how many paths the
    engine runs in a step.
    """

    def __init__(self, spellings: Sequence[Spelling], offsets: Scores, *, margin: float, room: int) -> None:
        """`offsets` are added to the scores. An alternative that is sure to end more than `margin` below the
        best is dropped, and scores -inf. Only `room` more tokens fit in the context.
        """
        self.scores: Scores = np.full(len(offsets), -np.inf)
        self.paths: list[Path] = []  # the rest of this round. Scoring is complete when there are none.
        self._margin, self._room, self._round = margin, room, _FIRST_ROUND
        self._waiting = defaultdict[Path, list[Spelling]](list)  # by the path whose logits they need next
        for each in spellings:
            each.logprob = offsets[each.alternative]
            self._waiting[()].append(each)

    def add(self, path: Path, logits: Sequence[Logits]) -> None:
        """Takes the logits after each token of a path. The empty path comes first, with one row."""
        for length, row in enumerate(logits, bool(path)):
            if spellings := self._waiting.pop(path[:length], None):
                self._advance(spellings, length, row)
        if path:
            self.paths.remove(path)
        if not self.paths:
            self._plan_round()

    def _advance(self, spellings: Sequence[Spelling], depth: int, logits: Logits) -> None:
        total = _log_sum(logits)
        for each in spellings:
            is_whole = depth == len(each.tokens)
            each.logprob += (_log_sum(logits[each.ends]) if is_whole else logits[each.tokens[depth]]) - total
            if is_whole or depth == self._room:
                self.scores[each.alternative] = np.logaddexp(self.scores[each.alternative], each.logprob)
            else:
                self._waiting[each.tokens[: depth + 1]].append(each)

    def _plan_round(self) -> None:
        unread = [each for some in self._waiting.values() for each in some]
        bounds = self.scores.copy()
        np.logaddexp.at(bounds, [each.alternative for each in unread], [each.logprob for each in unread])
        in_reach = bounds >= self.scores.max() - self._margin
        self.scores[~in_reach] = -np.inf
        if self._margin < math.inf and in_reach.sum() == 1:
            self.scores[in_reach] = bounds[in_reach]  # it has won, whatever its exact score is
            return
        wanted = {
            each
            for each in unread
            if in_reach[each.alternative] and each.logprob > self.scores[each.alternative] + _NEGLIGIBLE
        }
        for some in self._waiting.values():
            some[:] = [each for each in some if each in wanted]
        for each in sorted(filter(wanted.__contains__, unread), key=lambda each: -each.logprob):
            path = each.tokens[: self._room]
            if not any(other[: len(path)] == path for other in self.paths):
                self.paths = [*(other for other in self.paths if path[: len(other)] != other), path]
            if len(self.paths) == self._round:
                break
        self._round = min(2 * self._round, _LARGEST_ROUND)


def _log_sum(logits: Logits) -> np.float64:
    top = logits.max()
    return np.float64(top + np.log(np.exp(logits - top).sum(dtype=np.float64)))
