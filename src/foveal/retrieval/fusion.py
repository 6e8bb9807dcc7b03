"""Reciprocal rank fusion: one ranking from several, whose scores cannot be compared."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from foveal.retrieval.hits import Hit, best_first

# The usual constant is 60, with which a page that is fair in two rankings beats the best page of either.
# Here one ranking often has the only right page: the one with an invoice's number, or with a chart.
_RANK_OFFSET = 1


def fused(rankings: Iterable[Sequence[Hit]], k: int) -> list[Hit]:
    """Pages with equal scores share a rank, so copies of a file are not told apart."""
    scores = defaultdict[tuple[str, int], float](float)
    for ranking in rankings:
        ranks = {score: rank for rank, score in enumerate(dict.fromkeys(hit.score for hit in ranking), 1)}
        for hit in ranking:
            scores[hit.path, hit.page] += 1 / (_RANK_OFFSET + ranks[hit.score])
    return best_first((Hit(path, page, score) for (path, page), score in scores.items()), k)
