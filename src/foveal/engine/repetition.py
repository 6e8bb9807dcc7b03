"""Detects an answer that has fallen into a loop, and repeats one pattern of tokens."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_validator

LONGEST_PATTERN = 1024  # tokens

# A pattern is a loop once it has come this many times in a row, and has taken this many tokens.
_REPEATS, _TOKENS = 5, 64
# Tables, rules and dot leaders repeat by nature, so they may go on for longer than they could on a page.
_MOST_CELLS, _MOST_ROWS, _MOST_TOKENS_WITHOUT_LETTERS = 64, 128, 256
_MOST_WORDS = 3  # of a value between commas or tabs. A longer one is prose, and no cell.

_CELL_TAG = re.compile(r"<[felux]cel>|<[cr]hed>|<t[dh][ >]")  # in OTSL and HTML
_ROW_TAG = re.compile(r"<nl>|</tr>")
_SEPARATOR = re.compile(r"[|,;&]|(?<=\S)\t")  # in Markdown, CSV, JSON and LaTeX
_LINE_BREAK = re.compile("\n")
_LETTER = re.compile(r"[^\W\d_]")


class RepetitionRule(BaseModel):
    """vLLM's `repetition_detection`: a pattern of these sizes ends the answer when it has come so often."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_pattern_size: Annotated[int, Field(ge=0, le=16 * LONGEST_PATTERN)] = 0  # 0 is off
    min_pattern_size: Annotated[int, Field(ge=0)] = 0
    min_count: Annotated[int, Field(ge=0, le=1 << 20)] = 0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("min_pattern_size must not be above max_pattern_size")
        if (self.max_pattern_size or self.min_count) and not (self.max_pattern_size and self.min_count > 1):
            raise ValueError("it needs a max_pattern_size, and a min_count of 2 or more")
        return self


def _rule_or_switch(given: object) -> RepetitionRule | bool:
    return given if isinstance(given, bool) else RepetitionRule.model_validate(given)


Detection = Annotated[RepetitionRule | bool, PlainValidator(_rule_or_switch)]  # True is Foveal's own rule


class RepetitionDetector:
    """With no `rule`, the repeats that it allows depend on the pattern's text, which `decode` gives."""

    def __init__(self, decode: Callable[[Sequence[int]], str], rule: RepetitionRule | None = None) -> None:
        self._decode, self._rule = decode, rule
        self._sizes = np.arange(1, (rule.max_pattern_size if rule else LONGEST_PATTERN) + 1)
        self._recent = np.full(len(self._sizes), -1)  # the last tokens, newest first
        # For each size of pattern: how many of the last tokens equal the token that many places before.
        self._runs = np.zeros(len(self._sizes), np.int64)

    def __call__(self, token: int, piece: str) -> bool:
        """Take the answer's next token, and return whether the answer is now in a loop."""
        sizes = self._sizes
        self._runs = np.where(self._recent == token, self._runs + 1, 0)
        self._recent = np.concatenate([[token], self._recent])[: len(sizes)]
        lengths = self._runs + sizes
        if rule := self._rule:
            return bool(((lengths >= rule.min_count * sizes) & (sizes >= rule.min_pattern_size)).any())
        repeating = np.flatnonzero((lengths >= _REPEATS * sizes) & (lengths >= _TOKENS))
        if not len(repeating):
            return False
        size, length = int(sizes[repeating[0]]), int(lengths[repeating[0]])  # the others are its multiples
        return _is_loop(self._decode(self._recent[:size][::-1].tolist()), length // size, length)


def _is_loop(pattern: str, repeats: int, tokens: int) -> bool:
    def count(marks: re.Pattern[str]) -> int:
        """The pattern can start in the middle of a tag, so they are counted in a second copy of it."""
        return len(marks.findall(pattern * 2)) - len(marks.findall(pattern))

    if cells := count(_CELL_TAG):
        rows = count(_ROW_TAG)
    else:
        values = re.split(f"{_SEPARATOR.pattern}|\n", pattern * 2)
        is_table = max(len(each.split()) for each in values) <= _MOST_WORDS or pattern.count("|") > 1
        cells, rows = count(_SEPARATOR) * is_table, count(_LINE_BREAK)
    if cells:
        return rows * repeats > _MOST_ROWS if rows else cells * repeats > _MOST_CELLS
    return bool(_LETTER.search(pattern)) or tokens > _MOST_TOKENS_WITHOUT_LETTERS
