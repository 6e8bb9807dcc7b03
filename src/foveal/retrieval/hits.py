"""A page that a search has found."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Hit:
    """A page that a search found."""

    path: str
    page: int  # from 1
    score: float  # MaxSim for vectors, BM25 for text, or a fusion of the two rankings for both


def best_first(hits: Iterable[Hit], k: int) -> list[Hit]:
    return sorted(hits, key=lambda hit: (-hit.score, hit.path, hit.page))[:k]
