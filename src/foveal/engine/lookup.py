"""Prompt lookup: when the last few tokens have come before, guess that what followed them follows again.

A step reads every weight whatever its number of tokens, so a few guesses cost little to check.
"""

from collections.abc import Sequence

_SHORTEST_MATCH = 3


class Lookup:
    def __init__(self, prompt: Sequence[int]) -> None:
        self._tokens = list(prompt)
        self._after: dict[tuple[int, ...], int] = {}  # each run of tokens, to the place after its last use
        self._indexed = _SHORTEST_MATCH
        self._source = 0  # where the last guess would go on
        self._matched = 0  # how many tokens before it are the same as the last ones

    def add(self, token: int) -> None:
        held = self._matched and self._tokens[self._source] == token
        self._source, self._matched = (self._source + 1, self._matched + 1) if held else (0, 0)
        self._tokens.append(token)

    def guess(self, most: int) -> list[int]:
        """The longer the copying has gone on, the further it guesses."""
        tokens = self._tokens
        if not self._matched:
            for place in range(self._indexed, len(tokens)):
                self._after[tuple(tokens[place - _SHORTEST_MATCH : place])] = place
            self._indexed = max(self._indexed, len(tokens))
            self._source = self._after.get(tuple(tokens[-_SHORTEST_MATCH:]), 0)
            self._matched = _SHORTEST_MATCH if self._source else 0
        return tokens[self._source : self._source + min(most, max(self._matched - 1, 0))]
