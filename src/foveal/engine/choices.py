"""Chooses among a grammar's fixed strings by the probability of each whole string.

Token by token, a model that starts to write "fox" would have to finish with "food".
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from foveal.engine import spellings
from foveal.engine.alternatives import Alternative
from foveal.engine.sampling import Logits, Sampler, Sampling
from foveal.engine.scoring import Path, Scores, Scoring
from foveal.engine.token_index import TokenIds, TokenIndex

_NEVER_DRAWN = math.log(1e6)  # an alternative this much less likely than the best is not scored to its end
_OWN_SEEDS = 1 << 65  # added to the seed, so that these draws are independent of the tokens'


class Picker:
    """Applies a request's sampling settings to whole alternatives."""

    def __init__(
        self,
        settings: Sampling,
        prompt: Sequence[int],
        bias: Mapping[int, float],
        *,
        labels: Sequence[str] = (),
    ) -> None:
        """With `labels`, the answer is the likeliest of them whatever the settings, and all are scored."""
        self.labels, self._bias = list(dict.fromkeys(labels)), {} if labels else bias
        settings = Sampling() if labels else settings
        self.margin = math.inf if labels else _NEVER_DRAWN * settings.temperature
        self._penalties = Sampler(settings, prompt)
        kept = settings.model_dump(include={"temperature", "top_k", "top_p", "min_p"})
        seed = None if settings.seed is None else settings.seed + _OWN_SEEDS
        self._draw = Sampler(Sampling(**kept, seed=seed), ())

    def note(self, token: int) -> None:
        """Takes each token of the answer, for the penalties."""
        self._penalties.note(token)

    def offsets(self, paths: Sequence[Path], logits: Logits, stops: Sequence[int]) -> Scores:
        """What the settings add to each score: the penalty of its next token, and the bias of them all."""
        penalties = self._penalties.penalised(logits) - logits
        paths = [path or (stops[0],) for path in paths]
        return np.array(
            [float(penalties[path[0]]) + sum(self._bias.get(each, 0) for each in path) for path in paths]
        )

    def pick(self, scores: Scores) -> int:
        return self._draw((scores - scores.max()).astype(np.float32))


class Choice:
    """One choice in an answer: its shared tokens are written, the rest are scored, and one is written."""

    def __init__(
        self,
        alternatives: Sequence[Alternative],
        picker: Picker,
        index: TokenIndex,
        stops: list[int],
        leads: Sequence[str] = (),
    ) -> None:
        """`leads` is given if an alternative is the whole answer. See `spellings.as_free_answer`."""
        self._alternatives, self._picker, self._index, self._stops = alternatives, picker, index, stops
        texts = [each.text for each in alternatives]
        self._paths = [index.spell(text) for text in texts]
        self._spellings = (
            spellings.as_free_answer(texts, leads, index, stops)
            if leads
            else spellings.in_grammar(alternatives, index, stops)
        )
        every = [each.tokens for each in self._spellings]
        first, last = min(every), max(every)
        shared = next((at for at, token in enumerate(first) if token != last[at]), len(first))
        self._shared = 0 if leads else shared  # a label is known from its first token on, even if it is cut
        self._written = 0
        self._scoring: Scoring | None = None
        self._picked: int | None = None

    @property
    def picked(self) -> str:
        assert self._picked is not None
        return self._alternatives[self._picked].text

    @property
    def probabilities(self) -> dict[str, float]:
        assert self._scoring is not None
        weights = np.exp(self._scoring.scores - self._scoring.scores.max())
        texts = (each.text for each in self._alternatives)
        return dict(zip(texts, (weights / weights.sum()).tolist(), strict=True))

    def scoring(self, logits: Logits, room: int) -> Scoring | None:
        """The scoring that must be finished before the next token, if there is any."""
        if self._written == self._shared and self._scoring is None:
            for each in self._spellings:
                each.tokens = each.tokens[self._shared :]
            rests = [path[self._shared :] for path in self._paths]
            offsets = self._picker.offsets(rests, logits, self._stops)
            self._scoring = Scoring(self._spellings, offsets, margin=self._picker.margin, room=room)
            self._scoring.add((), [logits])
        return self._scoring if self._scoring and self._scoring.paths else None

    def next_tokens(self) -> TokenIds:
        """The tokens that keep to the choice. After the string, they are those that end it."""
        if self._scoring is None:
            return np.array([self._paths[0][self._written]])
        if self._picked is None:
            self._picked = self._picker.pick(self._scoring.scores)
        alternative, path = self._alternatives[self._picked], self._paths[self._picked]
        if self._written == len(path):
            return spellings.tokens_after(alternative, self._index, self._stops)
        tokens = np.array([path[self._written]])
        if self._written == len(path) - 1:
            return np.concatenate([tokens, spellings.merged_ends(alternative, path, self._index)])
        return tokens

    def goes_on_after(self, token: int) -> bool:
        path, at = self._paths[self._picked or 0], self._written
        self._written += 1
        return path[at : at + 1] == (token,)
