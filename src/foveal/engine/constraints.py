"""Keeps an answer within a grammar, by ruling out each token that would leave it."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from foveal.engine.sampling import Logits
from foveal.errors import ModelError, RequestError, explain
from foveal.prompt.grammars import Grammar
from foveal.prompt.marks import THOUGHT_END


class Vocabulary:
    """The bytes of each token, for grammars and log-probabilities. Building it takes up to a second."""

    def __init__(self, tokenizer: str, size: int, stops: Collection[int]) -> None:
        from llguidance import LLTokenizer

        self.stops = [each for each in stops if each < size]
        if not self.stops:
            raise ModelError("This model has no token that ends an answer. Set eos_token_id in its config.")
        try:
            self.tokens: Any = LLTokenizer(tokenizer, eos_token=self.stops)
        except ValueError as error:
            raise ModelError(f"llguidance cannot use this model's tokenizer: {error}.") from error

    def bytes_of(self, token: int) -> bytes:
        return bytes(self.tokens.decode_bytes([token])) if token < self.tokens.vocab_size else b""


class Constrained:
    """With `thinking`, the grammar starts where the reasoning ends, and the answer cannot end before."""

    def __init__(
        self, choose: Callable[[Logits], int], grammar: Grammar, vocabulary: Vocabulary, thinking: bool
    ) -> None:
        from llguidance import LLMatcher

        self._choose, self._grammar, self._vocabulary = choose, grammar, vocabulary
        self._matcher = LLMatcher(vocabulary.tokens, grammar.lark, log_level=0)
        self._thought = b"" if thinking else None
        self._written = b""  # under the grammar
        self._check()

    def __call__(self, logits: Logits) -> int:
        vocabulary, allowed = self._vocabulary, np.zeros(len(logits), bool)
        if self._thought is not None:
            allowed[:] = True
            allowed[vocabulary.stops] = False
        else:
            bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
            allowed[: len(bits)] = bits[: len(allowed)]
            allowed[vocabulary.stops] = self._matcher.is_accepting()  # even one that is ordinary text
            self._check()
        token = self._choose(np.where(allowed, logits, -np.inf))
        if self._thought is not None:
            self._think(vocabulary.bytes_of(token))
        elif token not in vocabulary.stops:
            self._matcher.consume_token(token)
            self._check()
            self._written += vocabulary.bytes_of(token)
        return token

    def parsed(self) -> Any:
        """The value that a finished answer holds."""
        try:
            return self._grammar.parse(self._written)
        except ValueError as error:
            raise RequestError(
                f"The answer fits the schema, but cannot be parsed: {explain(error)}."
            ) from error

    def _think(self, piece: bytes) -> None:
        end, tail = THOUGHT_END.encode(), (self._thought or b"") + piece
        self._thought = None if tail.rstrip().endswith(end) else tail[-len(end) :]

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().splitlines()[0]
            raise RequestError(f"The schema cannot be enforced: {reason:.300}. Simplify it.")
