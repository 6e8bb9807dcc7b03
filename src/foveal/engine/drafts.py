"""Speculative decoding from a draft: a text that the answer is expected to resemble.

The answer is matched with the draft by its characters, and not by its tokens. White space is ignored, so a
draft whose lines break in other places still matches.
"""

import re
from collections.abc import Callable

import numpy as np

_ANCHORS = (32, 12, 6, 3)  # lengths of the answer's end that are searched for in the draft, longest first
_NEARBY = 64  # characters. An answer that has left the draft often comes back to it within this distance.
_CHARACTERS_A_TOKEN = 8  # few tokens are longer
_CONTEXT = 12  # characters before a guess, which can change how it is tokenised
_FEWEST_GUESSES = 3
_PATIENCE = 16  # after this many misses in a row, the draft is searched only at every such miss

_WORD = re.compile(r"\S+")


class Draft:
    """A shallow copy of a new one follows another answer through the same text."""

    def __init__(self, text: str, encode: Callable[[str], list[int]]) -> None:
        self._text, self._encode = text, encode
        self._letters = "".join(text.split())  # the draft without its white space
        words = np.array([each.span() for each in _WORD.finditer(text)], np.int64).reshape(-1, 2)
        self._word_ends, self._letters_by_word = words[:, 1], np.cumsum(words[:, 1] - words[:, 0])
        self._cursor = 0  # how many of the letters the answer has passed
        self._matched = 0  # how many letters before the cursor are the same as the answer's last ones
        self._misses = 0  # pieces of the answer since it last followed the draft
        self._written = self._written_letters = ""  # the end of the answer
        self._expected: list[int] = []  # the rest of the last guess
        self._streak = 0  # guessed tokens that were right since the last that was wrong
        self._pending: list[int] = []  # tokens whose text is held back, such as the start of a character

    @property
    def is_followed(self) -> bool:
        """Whether the answer has just been copying the draft."""
        return self._matched >= _ANCHORS[-2]

    def add(self, token: int, piece: str) -> None:
        """`piece` is the text that the token has added to the answer."""
        if self._expected:
            is_right = self._expected.pop(0) == token
            self._expected, self._streak = (self._expected, self._streak + 1) if is_right else ([], 0)
        self._pending = [] if piece else [*self._pending, token]
        self._written = (self._written + piece)[-_ANCHORS[0] :]
        self._follow(piece)

    def guess(self, most: int) -> list[int]:
        """A wrong guess costs as much to check as a right one, so guesses grow only while they are right."""
        if self._misses > 1:
            return []
        count = min(most, _FEWEST_GUESSES + self._streak // 3)
        self._expected = self._tokens_of(self._rest(count * _CHARACTERS_A_TOKEN))[:count]
        return self._expected.copy()

    def _follow(self, piece: str) -> None:
        if not (letters := "".join(piece.split())):
            return
        self._written_letters = (self._written_letters + letters)[-_ANCHORS[0] :]
        if self._letters.startswith(letters, self._cursor):
            self._cursor += len(letters)
            self._matched, self._misses = self._matched + len(letters), 0
        else:
            self._find_place()

    def _find_place(self) -> None:
        """Move the cursor to where the draft has the end of the answer, if it does anywhere."""
        for length in _ANCHORS if self._misses < _PATIENCE or self._misses % _PATIENCE == 0 else ():
            anchor = self._written_letters[-length:]
            start = max(0, self._cursor - len(anchor) + 1)
            # A short anchor occurs by chance, so it counts only close by.
            stop = self._cursor + _NEARBY if len(anchor) <= _ANCHORS[-1] else None
            place = self._letters.find(anchor, start, stop)
            if place < 0 and stop is None:
                place = self._letters.rfind(anchor, 0, self._cursor)
            if place >= 0:
                self._cursor, self._matched, self._misses = place + len(anchor), len(anchor), 0
                return
        self._matched, self._misses = 0, self._misses + 1

    def _rest(self, length: int) -> str:
        """The next characters of the draft, without white space that the answer already has."""
        start = 0
        if self._cursor:
            word = int(np.searchsorted(self._letters_by_word, self._cursor))
            start = int(self._word_ends[word] - self._letters_by_word[word]) + self._cursor
        spaces = self._written[len(self._written.rstrip()) :]
        rest = self._text[start : start + len(spaces) + length]
        return rest.removeprefix(spaces) if rest.startswith(spaces) else rest.lstrip()

    def _tokens_of(self, text: str) -> list[int]:
        """The tokens of a text that continues the answer."""
        context = self._written[-_CONTEXT:]
        before, tokens = self._encode(context), self._encode(context + text)
        tokens = tokens[len(before) :] if tokens[: len(before)] == before else self._encode(text)
        return tokens[len(self._pending) :] if tokens[: len(self._pending)] == self._pending else []
