"""Keeps an answer within a grammar, by ruling out each token that would leave it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.engine.alternatives import Alternative, Literals, TooManyAlternativesError
from foveal.engine.choices import Choice, Picker
from foveal.engine.sampling import Logits
from foveal.engine.scoring import Scoring
from foveal.engine.token_index import TokenIndex
from foveal.errors import ModelError, RequestError, explain
from foveal.progress import log
from foveal.prompt.grammars import Grammar
from foveal.prompt.marks import THOUGHT_END

# Taken from the logit of a token that leaves a choice. It is written only if the sampler bans the right one.
_LAST_RESORT = np.float32(1e4)


class Vocabulary:
    """The bytes of each token, for grammars and log-probabilities. Building it takes up to a second."""

    def __init__(self, tokenizer: str, size: int, stops: Collection[int]) -> None:
        from llguidance import LLTokenizer

        self._size = size
        self.stops = [each for each in stops if each < size]
        if not self.stops:
            raise ModelError("This model has no token that ends an answer. Set eos_token_id in its config.")
        try:
            self.tokens: Any = LLTokenizer(tokenizer, eos_token=self.stops)
        except ValueError as error:
            raise ModelError(f"llguidance cannot use this model's tokenizer: {error}.") from error

    @cached_property
    def index(self) -> TokenIndex:
        return TokenIndex(self.tokens, self._size)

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
    """The grammar starts where the reasoning ends, and the answer cannot end before.

    With a `picker`, each choice among fixed strings is made by scoring the whole strings.
    """

    def __init__(
        self,
        choose: Callable[[Logits], int],
        grammar: Grammar,
        vocabulary: Vocabulary,
        reasoning: Reasoning,
        picker: Picker | None = None,
    ) -> None:
        from llguidance import LLMatcher

        self._choose, self._grammar, self._vocabulary = choose, grammar, vocabulary
        self._matcher = LLMatcher(vocabulary.tokens, grammar.lark, log_level=0)
        self._reasoning = reasoning
        self._thought = b"" if reasoning.is_open else None  # the last bytes of the reasoning, while it lasts
        self._start = None if reasoning.is_open else reasoning.start  # only the first token can open it
        self._written = b""  # under the grammar
        self._picker = picker
        self._literals = (
            Literals(grammar.lark, vocabulary.index, vocabulary.stops)
            if picker and not picker.labels
            else None
        )
        self.warn: Callable[[str], object] = lambda _: None
        self._choice: Choice | None = None  # that is being written
        self.labels: Choice | None = None  # the choice that is the whole answer, if there is one
        self._has_reasoned, self._opens_reasoning = reasoning.is_open, False
        self._check()

    def scoring(self, logits: Logits, room: int) -> Scoring | None:
        """Call this before each token. The token must wait until the scoring that it returns is finished."""
        if self._thought is not None:
            return None
        if self._choice is None:
            self._choice = self._next_choice()
        if self._choice and self._start is not None:
            # Whether the answer opens with reasoning is settled first, since then no score is needed yet.
            self._opens_reasoning = self._choose(self._masked(logits, self._start)) == self._start
            if self._opens_reasoning:
                self._choice = self.labels = None
            else:
                self._start = None
        return self._choice.scoring(logits, room) if self._choice else None

    def __call__(self, logits: Logits) -> int:
        vocabulary, call, start, self._start = self._vocabulary, self._reasoning.call, self._start, None
        if start is not None and self._opens_reasoning:
            token = start
        elif self._choice:
            token = self._within(self._choice, self._masked(logits, None))
        else:
            token = self._choose(self._masked(logits, start))
        if self._picker:
            self._picker.note(token)
        if token == start:
            self._thought, self._has_reasoned = b"", True
        elif self._thought is not None and token != call:
            self._think(token)
        elif token not in vocabulary.stops:
            self._thought = None
            self._matcher.consume_token(token)
            self._check()
            self._written += vocabulary.bytes_of(token)
        return token

    def _masked(self, logits: Logits, start: int | None) -> Logits:
        vocabulary, call = self._vocabulary, self._reasoning.call
        allowed: NDArray[np.bool_] = np.zeros(len(logits), bool)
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
        return np.where(allowed, logits, -np.inf)

    def _next_choice(self) -> Choice | None:
        if self._picker is None or not (found := self._alternatives(self._picker.labels)):
            return None
        shared = (found, self._picker, self._vocabulary.index, self._vocabulary.stops)
        if self._written or any(each.next_bytes or each.next_tokens for each in found):
            return Choice(*shared)
        self.labels = Choice(*shared, leads=("", "\n", "\n\n") if self._has_reasoned else ("", " "))
        return self.labels

    def _alternatives(self, labels: list[str]) -> list[Alternative]:
        if labels:
            return [] if self.labels else [Alternative(each, may_end=True) for each in labels]
        try:
            found = self._literals.alternatives(self._matcher) if self._literals else []
        except TooManyAlternativesError as error:
            found, self._literals = [], None
            log.warning("%s", error)
            self.warn(str(error))
        return found if len(found) > 1 else []

    def _within(self, choice: Choice, logits: Logits) -> int:
        """The next token of a choice."""
        wanted, steered = choice.next_tokens(), logits - _LAST_RESORT
        steered[wanted] = logits[wanted]
        is_final = self._picker and self._picker.labels  # no setting may change a label that is reported
        token = int(steered.argmax()) if is_final else self._choose(steered)
        if not choice.goes_on_after(token):
            self._choice = None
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
