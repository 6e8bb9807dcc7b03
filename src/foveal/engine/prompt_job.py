"""What every request inside the engine has: a prompt to read, and an outcome."""

from typing import Literal

import numpy as np

from foveal.engine.work import ENCODING_COST, Work
from foveal.errors import FovealError
from foveal.prompt.inputs import Layout, Positions, Prompt, Span
from foveal.runtime.devices.backend import Array

FinishReason = Literal["stop", "length", "repetition"]


class PromptJob(Work):
    def __init__(self, prompt: Prompt) -> None:
        media = [range(span.rows[0], span.rows[-1] + 1) for span in prompt.spans]
        # Another question about the same media parts after them, and the next turn after the history.
        branch_points = {*(each.stop for each in media[-1:]), prompt.history_length or len(prompt.token_ids)}
        super().__init__(prompt.keys(), media, branch_points)
        self.prompt = prompt
        self.token_ids: list[int] = []  # of the answer
        self.warnings = [each for span in prompt.spans for each in span.layout.warnings]
        self.features: dict[int, Array] = {}  # of each medium that is encoded, until its tokens are read
        self.read_share: float | None = None  # of its prefill, if that does not go by tokens alone
        self.wants_throughput = False  # it is part of a long job, where no single answer is waited for
        self.cancelled = False  # anyone may set this; the engine sees it at its next step
        self.outcome: FinishReason | FovealError | None = None
        # Positions go on from the largest so far, which with several axes is not the prompt's length.
        self._answer_offset = int(prompt.positions.max()) + 1 - self.prompt_length

    @property
    def next_layout(self) -> Layout:
        return self.prompt.spans[self.next_medium].layout

    @property
    def progress(self) -> float:
        """The share of the work on its prompt that is done."""
        sizes = [ENCODING_COST * len(each) for each in self.media]
        done, left = sizes[: self.next_medium], sizes[self.next_medium :]
        read = self.computed if self.read_share is None else self.read_share * self.prompt_length
        encoded = sum(done) + self.encoded_share * sum(left[:1])
        return min(1.0, (encoded + read) / (sum(sizes) + self.prompt_length))

    def ids(self, tokens: range) -> list[int]:
        """Some tokens of the prompt and the answer, which are counted as one sequence."""
        start, stop = (max(0, each - self.prompt_length) for each in (tokens.start, tokens.stop))
        return self.prompt.token_ids[tokens.start : tokens.stop] + self.token_ids[start:stop]

    def positions(self, tokens: range) -> Positions:
        if tokens.start >= self.prompt_length:
            later = range(tokens.start + self._answer_offset, tokens.stop + self._answer_offset)
            return np.array([later] * len(self.prompt.positions))
        in_prompt = self.prompt.positions[:, tokens.start : tokens.stop]
        if tokens.stop <= self.prompt_length:
            return in_prompt
        return np.concatenate([in_prompt, self.positions(range(self.prompt_length, tokens.stop))], axis=1)

    def take_features(self, tokens: range) -> list[tuple[Array, Array]]:
        """The visual tokens among these, as indices into `tokens` and their features.

        A medium's features are let go with its last token.
        """
        visual = []
        for medium, features in list(self.features.items()):
            rows = self.prompt.spans[medium].rows
            inside = slice(*np.searchsorted(rows, [tokens.start, tokens.stop]))
            visual.append((rows[inside] - tokens.start, features[inside]))
            if rows[-1] < tokens.stop:
                del self.features[medium]
        return visual


class EncodeJob(PromptJob):
    """Only encodes one medium. The decoder never reads it."""

    def __init__(self, layout: Layout) -> None:
        rows = np.arange(layout.tokens)
        super().__init__(Prompt([0] * layout.tokens, rows[None], [Span(layout, rows)]))
        self.keys, self.prompt_length, self.shares_prefix = [], 0, False
        self.result: Array = np.empty(0)
