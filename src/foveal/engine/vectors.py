"""A page or a query inside the engine, and the vectors that it becomes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal.engine.finite import check_finite
from foveal.engine.prompt_job import PromptJob
from foveal.errors import FovealError
from foveal.prompt.inputs import Prompt
from foveal.runtime.devices.backend import Array

Vectors = NDArray[np.float32]  # [tokens, width], each of length 1; an embedding model gives one row


class Embedded(NamedTuple):
    vectors: Vectors
    hidden_states: NDArray[np.float32]  # [layers + 1, tokens, decoder width]


class VectorJob(PromptJob):
    def __init__(self, prompt: Prompt, *, keeps_states: bool, pooled: bool = False) -> None:
        super().__init__(prompt)
        self.shares_prefix = False  # every token must run, for its vector
        self.keeps_states = keeps_states
        self._pooled = pooled  # only the last token's vector is kept
        self._vectors: list[Vectors] = []
        self._states: list[Array] = []

    def add(self, projected: Array, states: list[Array]) -> None:
        """One chunk: [tokens, width], and from each stage [tokens, its layers, decoder width]."""
        if self._pooled:
            projected, self._vectors = projected[-1:], []
        wide = projected.astype(np.float32)
        with np.errstate(all="ignore"):
            unit = wide / np.linalg.norm(wide, axis=1, keepdims=True)
        self._vectors.append(check_finite(unit, "decoder"))
        if states:
            self._states.append(np.concatenate(states, axis=1).swapaxes(0, 1))

    def result(self) -> Embedded:
        """Of a job that has ended. Raises what ended it, if that was an error."""
        if isinstance(self.outcome, FovealError):
            raise self.outcome
        states = np.concatenate(self._states, axis=1) if self._states else np.empty((0, 0, 0), np.float32)
        return Embedded(np.concatenate(self._vectors), states)
