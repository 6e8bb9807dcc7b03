"""The part of a page's text that best shows why a query found it."""

import re
from bisect import bisect_left

_LENGTH, _LEAD = 400, 80  # characters in all, and before the first match
_STEM = 5  # the index matches a word by its stem, for which its first letters stand here
_MOST_WORDS = 64

Excerpt = list[tuple[str, bool]]  # pieces of the text, and whether each matches the query


def excerpt(text: str, query: str) -> Excerpt:
    text, words = " ".join(text.split()), re.findall(r"\w+", query)[:_MOST_WORDS]
    matches = list(re.finditer("|".join(map(_pattern, words)) or "(?!)", text, re.IGNORECASE))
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


def _pattern(word: str) -> str:
    if not word.isascii():  # it may be in a script that has no spaces
        return re.escape(word)
    return rf"\b{word[:_STEM]}[a-z]*" if word.isalpha() and len(word) >= _STEM else rf"\b{word}s?\b"
