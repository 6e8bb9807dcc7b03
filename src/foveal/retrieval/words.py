"""The form in which pages and queries are matched, so that a word is found however either spells it."""

import re
import unicodedata

# Each character of these scripts can be a word: Chinese, Japanese and Korean.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3"

_LOOSE_ACCENT = re.compile("[\xa8\xaf\xb4\xb8\u02c6\u02c7\u02d8-\u02dd]")  # TeX sets one beside its letter
_ACCENT = re.compile("[\u0300-\u036f\u064b-\u0652]")  # Latin, Greek and Cyrillic ones, and Arabic's vowels
_DIGIT_GROUPING = re.compile(r"(?<=\d)[,'](?=\d{3}(?!\d))")
# Korean joins particles to its nouns, and LanceDB has no dictionary for it. So each syllable is a word.
_HANGUL = re.compile("[\uac00-\ud7a3]")
_COMPOUND = re.compile(rf"\w[^\w\s]+\w|[{UNSPACED}]{{2}}")
# In a small index even these can be rare, and would then outweigh what a question asks about.
_QUESTION_WORDS = re.compile(
    r"(?<!\S)(?:an?|the|of|in|on|at|to|for|and|or|is|are|was|were|what|which|who|when|where|how|do|does|did)(?!\S)"
)
_QUESTION_WORD_WEIGHT = 0.1


def folded(text: str) -> str:
    """Without case, accents, ligatures or the marks between groups of digits."""
    text = unicodedata.normalize("NFKD", _LOOSE_ACCENT.sub("", text)).casefold()
    text = unicodedata.normalize("NFC", _ACCENT.sub("", text))
    return _HANGUL.sub(r" \g<0> ", _DIGIT_GROUPING.sub("", text))


def weighted_words(query: str) -> list[tuple[str, float]]:
    """The query's words in two groups, each with its weight in a page's score."""
    words = folded(query)
    return [
        (_QUESTION_WORDS.sub("", words), 1.0),
        (" ".join(_QUESTION_WORDS.findall(words)), _QUESTION_WORD_WEIGHT),
    ]


def phrases(query: str) -> list[str]:
    """The whole query, and each of its terms that the index cuts into several words, such as INV-2026-17."""
    return list(dict.fromkeys(map(folded, [query, *filter(_COMPOUND.search, query.split())])))
