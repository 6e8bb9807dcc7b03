"""Finds the tokens that spell a text, and those that start with it."""

from bisect import bisect_left
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int64]


class TokenIndex:
    """`tokens` is llguidance's tokenizer, and `size` is the number of the model's logits."""

    def __init__(self, tokens: Any, size: int) -> None:
        self._tokens = tokens
        ids = range(min(size, tokens.vocab_size))
        self._special = {each for each in ids if tokens.is_special_token(each)}
        self.special: TokenIds = np.array(sorted(self._special), np.int64)
        ordered = sorted((tokens.decode_bytes([each]), each) for each in ids if each not in self._special)
        self._texts = [text for text, _ in ordered]
        self._ids = np.array([each for _, each in ordered], np.int64)
        self.of_byte: dict[int, int] = {text[0]: each for text, each in ordered if len(text) == 1}
        self._size = size
        self.any_of = lru_cache(64)(self._any_of)  # most alternatives end alike, and share one array

    def starting_with(self, text: bytes) -> TokenIds:
        first = bisect_left(self._texts, text)
        return self._ids[first : bisect_left(self._texts, text + b"\xff", first)]

    def _any_of(self, first_bytes: bytes, tokens: tuple[int, ...]) -> TokenIds:
        """Those tokens, and all that start with one of those bytes."""
        starting = (self.starting_with(bytes([each])) for each in first_bytes)
        return np.concatenate([np.array(tokens, np.int64), *starting])

    def bytes_of(self, token: int) -> bytes:
        return bytes(self._tokens.decode_bytes([token]))

    def spell(self, text: str) -> tuple[int, ...]:
        """The tokenizer's own tokens, unless it changes the text or finds a control token in it."""
        ids = self._tokens.tokenize_str(text)
        is_plain = all(each < self._size and each not in self._special for each in ids)
        if is_plain and self._tokens.decode_bytes(ids) == text.encode():
            return tuple(ids)
        return tuple(self._tokens.greedy_tokenize(text))
