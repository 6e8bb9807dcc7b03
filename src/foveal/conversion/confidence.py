"""How sure the model was of a page's text, and of each number in it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foveal.conversion.markups.markup import Markup
from foveal.frontend.answers import Logprob

NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
SURE_OF_NUMBER = 0.9  # a number is doubtful if one of its tokens had a lower probability than this
# Printed pages are read with a mean above 0.95. Handwriting, and print that is not upright, stay far lower.
SURE_OF_TEXT = 0.85
_GROUPED, _UNDECIDED = re.compile(r"\d{1,3}([.,])\d{3}"), 0.65


@dataclass(frozen=True)
class Confidence:
    text: float | None  # the mean probability of the tokens, by letter and digit. None if there are none.
    letters: int
    numbers: list[tuple[str, float]]  # each with the probability of its least likely token

    @classmethod
    def of(cls, logprobs: Sequence[Logprob], markup: Markup) -> "Confidence":
        text = markup.without_tags("".join(each.token for each in logprobs))
        by_character = np.repeat([each.logprob for each in logprobs], [len(each.token) for each in logprobs])
        letters = by_character[np.fromiter(map(str.isalnum, text), bool)]
        mean = float(np.exp(letters).mean()) if len(letters) else None
        return cls(mean, len(letters), list(_numbers(text, np.exp(by_character))))

    @property
    def is_low(self) -> bool:
        return self.text is not None and self.text < SURE_OF_TEXT


def _numbers(text: str, chances: NDArray[np.float64]) -> Iterator[tuple[str, float]]:
    """Once the model has chosen between 1,250 and 1.250, it repeats its choice with ever more certainty.

    So a number is no surer than an earlier separator that the model was undecided about.
    """
    undecided: dict[str, float] = {}
    for number in NUMBER.finditer(text):
        chance = float(chances[number.start() : number.end()].min())
        if grouped := _GROUPED.fullmatch(number[0]):
            if (own := float(chances[number.start() + grouped.start(1)])) < _UNDECIDED:
                undecided[grouped[1]] = own
            chance = min(chance, undecided.get(grouped[1], 1))
        yield number[0], chance
