"""Finds what a reader should check against the page: a misread number looks as right as any other."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from foveal.conversion.markups.markup import Markup
from foveal.frontend.answers import Logprob

SURE = 0.9  # a number is doubtful if one of its tokens had a lower probability than this
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_WORD = re.compile(r"[^\W\d_]{4,}")
_FEWEST_WORDS, _LEAST_SHARE = 20, 0.5


def number_confidences(logprobs: Sequence[Logprob], markup: Markup) -> list[tuple[str, float]]:
    """Each number of an answer, with the probability of its least likely token."""
    text = markup.without_tags("".join(each.token for each in logprobs))
    by_character = np.repeat([each.logprob for each in logprobs], [len(each.token) for each in logprobs])
    return [
        (found[0], math.exp(by_character[found.start() : found.end()].min()))
        for found in _NUMBER.finditer(text)
    ]


def numbers_in(text: str) -> list[str]:
    return _NUMBER.findall(text)


def unmatched_numbers(text: str, text_layer: str) -> list[str]:
    """The numbers of the model's text that the text layer does not have, or not as often."""
    surplus = Counter(numbers_in(text)) - Counter(numbers_in(text_layer))
    return list(surplus)


def missed_text(text: str, text_layer: str) -> str | None:
    """A warning if the model's text lacks most of the text layer's words."""
    wanted, found = (
        set(_WORD.findall(unicodedata.normalize("NFKC", each).casefold())) for each in (text_layer, text)
    )
    if len(wanted) < _FEWEST_WORDS or len(wanted & found) >= _LEAST_SHARE * len(wanted):
        return None
    return (
        f"The model's text has only {len(wanted & found):,} of the {len(wanted):,} different words in the "
        "PDF's own text. The others may be in a figure, or the model missed them."
    )
