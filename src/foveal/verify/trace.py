"""What one side computes for a case at each stage, and Foveal's side of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from foveal.api.model import Model
from foveal.prompt.inputs import Framing
from foveal.prompt.messages import read_medium, read_turns
from foveal.verify.cases import FPS, MAX_TOKENS, Case

Array = NDArray[Any]


class Trace(Protocol):
    @property
    def ids(self) -> list[int]: ...

    @property
    def pixels(self) -> Array:
        """Every value that the tower takes, flat and in order."""

    def outputs(self, pixels: Array, rows: Array) -> "Outputs":
        """Run on these pixels instead of its own, so that the resizers' rounding plays no part."""


@dataclass(frozen=True)
class Outputs:
    features: Array  # [visual tokens, width, then any additions]
    logits: Array  # [tokens, vocabulary], before each of the tokens; or a retriever's vectors
    tokens: list[int]  # greedy


class FovealTrace:
    def __init__(self, model: Model, case: Case) -> None:
        self._model, self._case = model, case
        self.retrieves = bool(model._manifest.retrieval)
        if not self.retrieves:
            self._prompt = model._prompts.build(read_turns(case.question, case.media), Framing(fps=FPS))
        elif case.pictures:
            self._prompt = model._embedder.page_prompt(read_medium(case.pictures[0]), Framing())
        else:
            self._prompt = model._embedder.query_prompt(case.question)
        self.layouts = [span.layout for span in self._prompt.spans]
        self.ids = self._prompt.token_ids
        self.rows = _joined([span.rows for span in self._prompt.spans])

    @cached_property
    def pixels(self) -> Array:
        feeds = (feed for layout in self.layouts for feed in layout.feeds())
        return _joined([feed["pixel_values"].ravel() for feed in feeds])

    def features(self) -> Array:
        return _joined([self._model._engine.encode(layout) for layout in self.layouts])

    def logits(self, tokens: Sequence[int]) -> Array:
        """The logits before each of `tokens`, which are forced as the answer, or a retriever's vectors."""
        if self.retrieves:
            return self._model._embedder.run(self._prompt).vectors
        return np.array(self._model._forced(self._case.question, self._case.media, {"fps": FPS}, tokens))

    def greedy(self) -> list[int]:
        plain: dict[str, Any] = {
            "temperature": 0,
            "repetition_penalty": 1,
            "max_tokens": MAX_TOKENS,
            "fps": FPS,
        }
        return self._model.generate(self._case.question, self._case.media, **plain).token_ids

    def outputs(self, pixels: Array, rows: Array) -> Outputs:
        # Its own pixels are the same, or the comparison would have ended.
        tokens = [] if self.retrieves else self.greedy()
        return Outputs(self.features(), self.logits(tokens), tokens)


def _joined(arrays: Sequence[Array]) -> Array:
    return np.concatenate(arrays) if arrays else np.empty(0, np.int64)
