"""Keeps an answer within a grammar, by ruling out each token that would leave it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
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


@dataclass(frozen=True, kw_only=True)
class Reasoning:
    """How an answer can reason before its grammar starts."""

    is_open: bool = False  # the prompt has opened it
    start: int | None = None  # the token with which the answer may open it
    end: int | None = None  # the token that ends it. Without one, the text </think> does.
    call: int | None = None  # the token that starts a tool call, if that ends the reasoning too


class Constrained:
    """The grammar starts where the reasoning ends, and the answer cannot end before."""

    def __init__(
        self, choose: Callable[[Logits], int], grammar: Grammar, vocabulary: Vocabulary, reasoning: Reasoning
    ) -> None:
        from llguidance import LLMatcher

        self._choose, self._grammar, self._vocabulary = choose, grammar, vocabulary
        self._matcher = LLMatcher(vocabulary.tokens, grammar.lark, log_level=0)
        self._reasoning = reasoning
        self._thought = b"" if reasoning.is_open else None  # the last bytes of the reasoning, while it lasts
        self._start = None if reasoning.is_open else reasoning.start  # only the first token can open it
        self._written = b""  # under the grammar
        self._check()

    def __call__(self, logits: Logits) -> int:
        vocabulary, allowed = self._vocabulary, np.zeros(len(logits), bool)
        call, start, self._start = self._reasoning.call, self._start, None
        if self._thought is not None:
            allowed[:] = True
            allowed[vocabulary.stops] = False
            if call is not None:
                allowed[call] = self._matcher.validate_tokens([call]) == 1
        else:
            bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
            allowed[: len(bits)] = bits[: len(allowed)]
            allowed[vocabulary.stops] = self._matcher.is_accepting()  # even one that is ordinary text
            self._check()
            if start is not None:
                allowed[start] = True
        token = self._choose(np.where(allowed, logits, -np.inf))
        if token == start:
            self._thought = b""
        elif self._thought is not None and token != call:
            self._think(token)
        elif token not in vocabulary.stops:
            self._thought = None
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

    def _think(self, token: int) -> None:
        end, tail = THOUGHT_END.encode(), (self._thought or b"") + self._vocabulary.bytes_of(token)
        ends = tail.rstrip().endswith(end) if self._reasoning.end is None else token == self._reasoning.end
        self._thought = None if ends else tail[-len(end) :]

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().splitlines()[0]
            raise RequestError(f"The schema cannot be enforced: {reason:.300}. Simplify it.")
