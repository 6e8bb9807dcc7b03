"""The part of a page's text that best shows why a query found it."""

import re
from bisect import bisect_left
from functools import cache
from itertools import takewhile

from foveal.retrieval.words import UNSPACED, folded

_LENGTH, _LEAD = 400, 80  # characters in all, and before the first match
_WORD = re.compile(rf"[{UNSPACED}]|\d+(?:,\d{{3}})+|(?:[^\W{UNSPACED}]|[\u0300-\u036f])+")
_ENDING = re.compile(r"(?:e?s|e?d|y|ies|ied|.?ing|e)?")  # the index matches English words by their stem
_SHORTEST_STEM = 3

Excerpt = list[tuple[str, bool]]  # pieces of the text, and whether each matches the query


def excerpt(text: str, query: str) -> Excerpt:
    text, wanted = " ".join(text.split()), {folded(each) for each in _WORD.findall(query)}

    @cache
    def is_wanted(word: str) -> bool:
        word = folded(word)
        return any(_have_one_stem(word, each) for each in wanted)

    matches = [each for each in _WORD.finditer(text) if is_wanted(each[0])]
    starts = [each.start() for each in matches]

    def variety(index: int) -> int:
        """The total length of the different words that match near this match, so rare, long ones count."""
        near = matches[index : bisect_left(starts, starts[index] + _LENGTH - _LEAD)]
        return sum(map(len, {each[0].casefold() for each in near}))

    start = max(0, starts[max(range(len(matches)), key=variety)] - _LEAD) if matches else 0
    stop, done = start + _LENGTH, start
    pieces = [("…", False)] if start else []
    for match in (each for each in matches if start <= each.start() and each.end() <= stop):
        pieces += [(text[done : match.start()], False), (match[0], True)]
        done = match.end()
    return [*pieces, (text[done:stop] + "…" * (stop < len(text)), False)]


def _have_one_stem(one: str, other: str) -> bool:
    stem = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
    return one == other or (
        stem >= _SHORTEST_STEM and all(_ENDING.fullmatch(each, stem) for each in (one, other))
    )
