"""One ranking from those by text and by vectors, whose scores cannot be compared."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from foveal.retrieval.hits import Hit, best_first

# Reciprocal rank fusion usually adds 60, with which a page that is fair in both rankings beats the best page
# of either. Here one ranking often has the only right page: the one with an invoice's number, or a chart.
_RANK_OFFSET = 1


def fused(by_text: Sequence[Hit], by_vectors: Sequence[Hit], k: int) -> list[Hit]:
    """Each page's reciprocal ranks, plus its share of a softmax over the text's scores.

    That share is near 1 for a page that alone has a rare word of the query, and near 0 where many have it.
    """
    scores = defaultdict[tuple[str, int], float](float)
    for ranking in (by_text, by_vectors):
        ranks = {hit.score: rank for rank, hit in enumerate(ranking, 1)}  # pages that tie get their last rank
        for hit in ranking:
            scores[hit.path, hit.page] += 1 / (_RANK_OFFSET + ranks[hit.score])
    weights = np.exp([hit.score - by_text[0].score for hit in by_text])
    for hit, weight in zip(by_text, weights, strict=True):
        scores[hit.path, hit.page] += float(weight / weights.sum())
    return best_first((Hit(path, page, score) for (path, page), score in scores.items()), k)
