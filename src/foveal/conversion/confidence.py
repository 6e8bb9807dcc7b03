"""How sure the model was of a page's text, and of each number in it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foveal.conversion.markups.markup import Markup
from foveal.frontend.answers import Logprob

NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
SURE_OF_NUMBER = 0.9  # a number is doubtful if one of its tokens had a lower probability than this
# Printed pages are read with a mean above 0.95. Handwriting, and print that is not upright, stay far lower.
SURE_OF_TEXT = 0.85


@dataclass(frozen=True)
class Confidence:
    text: float | None  # the mean probability of the tokens, by letter and digit. None if there are none.
    numbers: list[tuple[str, float]]  # each with the probability of its least likely token

    @classmethod
    def of(cls, logprobs: Sequence[Logprob], markup: Markup) -> "Confidence":
        text = markup.without_tags("".join(each.token for each in logprobs))
        by_character = np.repeat([each.logprob for each in logprobs], [len(each.token) for each in logprobs])
        letters = by_character[np.fromiter(map(str.isalnum, text), bool)]
        return cls(
            float(np.exp(letters).mean()) if len(letters) else None,
            [
                (each[0], math.exp(by_character[each.start() : each.end()].min()))
                for each in NUMBER.finditer(text)
            ],
        )

    @property
    def is_low(self) -> bool:
        return self.text is not None and self.text < SURE_OF_TEXT
