"""Logits to the next token: penalties, temperature, top-k, top-p, then min-p, in transformers' order."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from foveal.errors import RequestError

Logits = NDArray[np.float32]


class Sampling(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0)] = 0.0  # 0 is greedy
    top_k: Annotated[int, Field(ge=0)] = 0  # 0 keeps all
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0  # 0 keeps only the likeliest token
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0  # over the prompt and the answer
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0  # over the answer
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0  # over the answer
    seed: Annotated[int, Field(ge=0)] | None = None


class Logprobs(NamedTuple):
    """The model's own log probabilities, before any penalty, temperature or schema."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]

    @classmethod
    def of(cls, logits: Logits, token: int, count: int) -> "Logprobs":
        shifted = logits - logits.max()
        total = np.log(np.exp(shifted).sum())
        if not count:
            return cls(token, float(shifted[token] - total), [])
        top = np.argpartition(logs := shifted - total, -count)[-count:]
        return cls(
            token, float(logs[token]), [(at, float(logs[at])) for at in top[np.argsort(-logs[top])].tolist()]
        )


class Sampler:
    """Chooses one answer's tokens. It has its own random numbers, so a seed works alike in any batch."""

    def __init__(
        self, settings: Sampling, prompt: Sequence[int], bias: Mapping[int, float] | None = None
    ) -> None:
        self._settings, self._bias = settings, bias
        self._seen = set(prompt)
        self._counts: Counter[int] = Counter()

    @cached_property
    def _random(self) -> "np.random.Generator":
        """Made on first use, since greedy decoding need not wait for NumPy to import its generators."""
        return np.random.default_rng(self._settings.seed)

    def __call__(self, logits: Logits) -> int:
        if self._settings.temperature == 0:
            token = int(self.penalised(logits).argmax())
        else:
            probabilities = self.probabilities(logits)
            token = int(self._random.choice(len(probabilities), p=probabilities))
        self.note(token)
        return token

    def note(self, token: int) -> None:
        self._seen.add(token)
        self._counts[token] += 1

    def probabilities(self, logits: Logits) -> NDArray[np.float64]:
        settings = self._settings
        scores = self.penalised(logits).astype(np.float64)
        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf
            weights: NDArray[np.float64] = np.exp((scores - scores.max()) / settings.temperature)
        if 0 < settings.top_k < len(weights):
            weights[scores < np.partition(scores, -settings.top_k)[-settings.top_k]] = 0
        if settings.top_p < 1:
            total = weights.sum()
            # Tokens below this cannot add up to what top-p leaves out, so they need no sorting.
            candidates = np.flatnonzero(weights >= total * (1 - settings.top_p) / len(weights))
            ranked = candidates[np.argsort(-weights[candidates], kind="stable")]
            kept = ranked[: np.searchsorted(np.cumsum(weights[ranked]), settings.top_p * total) + 1]
            nucleus = np.zeros_like(weights)
            nucleus[kept] = weights[kept]
            weights = nucleus
        weights[weights < settings.min_p] = 0  # the best token's weight is 1
        weights /= weights.sum()
        return weights

    def penalised(self, logits: Logits) -> Logits:
        settings = self._settings
        if self._bias:
            logits = logits.copy()
            logits[list(self._bias)] += np.fromiter(self._bias.values(), np.float32)
        if settings.repetition_penalty != 1:
            logits, seen = logits.copy(), np.fromiter(self._seen, np.int64)
            scores, penalty = logits[seen], settings.repetition_penalty
            logits[seen] = np.where(scores > 0, scores / penalty, scores * penalty)
        if settings.presence_penalty or settings.frequency_penalty:
            logits, counts = logits.copy(), np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= settings.presence_penalty + settings.frequency_penalty * counts
        return logits


class NoRepeatNgram:
    """Rules out each token that would complete a run of `size` tokens which the answer already has.

    The prompt does not count, as in MinerU's logits processor. In transformers it does.
    """

    def __init__(self, choose: Callable[[Logits], int], size: int) -> None:
        self._choose, self._size = choose, size
        self._tokens = np.empty(0, np.int64)
        # For each token of the answer, how many of those just before it equal the answer's last ones.
        self._matched = np.empty(0, np.int64)

    def __call__(self, logits: Logits) -> int:
        if len(banned := self._tokens[self._matched >= self._size - 1]):
            logits = logits.copy()
            logits[banned] = -np.inf
            if logits.max() == -np.inf:
                raise RequestError(
                    f"With no_repeat_ngram_size {self._size}, no token can continue the answer. "
                    "Raise it or leave it out."
                )
        token = self._choose(logits)
        self._matched = np.append(0, np.where(self._tokens == token, self._matched + 1, 0))
        self._tokens = np.append(self._tokens, token)
        return token
