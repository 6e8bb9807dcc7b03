"""One request inside the engine, and the answer that it becomes."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from foveal.engine.constraints import Constrained
from foveal.engine.lookup import Lookup
from foveal.engine.prompt_job import FinishReason, PromptJob
from foveal.engine.sampling import Logits, Logprobs
from foveal.errors import FovealError
from foveal.prompt.boxes import Box
from foveal.prompt.detokenizer import Detokenizer
from foveal.prompt.inputs import Prompt


@dataclass(frozen=True)
class Timings:
    load_s: float  # finding, compiling if needed, and loading the model
    first_token_s: float  # from the call, with media decoding
    decode_tokens_per_s: float  # over the tokens after the first; 0 if there are none


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]  # with the token that ended the answer, if one did
    prompt_tokens: int
    finish_reason: FinishReason
    timings: Timings
    cached_tokens: int  # prompt tokens that came from the prefix cache
    boxes: tuple[Box, ...] = ()
    # Under a schema: the JSON's value, or the pydantic model's instance. None if it was cut.
    parsed: Any = None
    warnings: tuple[str, ...] = ()  # about the media, such as a damaged frame or a missing font


class Job(PromptJob):
    def __init__(
        self,
        prompt: Prompt,
        choose: Callable[[Logits], int],
        detokenizer: Detokenizer,
        find_boxes: Callable[[Sequence[int]], tuple[Box, ...]],
        *,
        max_tokens: int,
        started: float,
        logprobs: int | None = None,
    ) -> None:
        super().__init__(prompt)
        self.unread: deque[str] = deque()  # pieces of text that no one has taken yet
        self.chances: deque[Logprobs] = deque()  # with `logprobs`, of the tokens that no one has taken yet
        self._choose, self._logprobs = choose, logprobs
        self._lookup = Lookup(prompt.token_ids)
        self._detokenizer = detokenizer
        self._find_boxes = find_boxes
        self._max_tokens = max_tokens
        self._pieces: list[str] = []
        self._started = self._first = self._last = started

    @property
    def first_token_s(self) -> float:
        return self._first - self._started

    @property
    def decode_s(self) -> float:
        return self._last - self._first

    def guess(self, most: int) -> list[int]:
        """Tokens that may follow the newest, and that the answer has room for."""
        return self._lookup.guess(min(most, self._max_tokens - len(self.token_ids) - 1))

    def advance(self, logits: Logits) -> FinishReason | None:
        """Choose the next token. Returns why the answer ends with it, if it does."""
        token = self._choose(logits)
        self._last = time.perf_counter()
        if not self.token_ids:
            self._first = self._last
        if self._logprobs is not None:
            self.chances.append(Logprobs.of(logits, token, self._logprobs))
        self.token_ids.append(token)
        self._lookup.add(token)
        piece = self._detokenizer.push(token)
        reason: FinishReason | None = None
        if self._detokenizer.stopped:
            reason = "stop"
        elif len(self.token_ids) == self._max_tokens:
            reason = "length"
        if reason:
            piece += self._detokenizer.flush()
        if piece:
            self._pieces.append(piece)
            self.unread.append(piece)
        return reason

    @cached_property
    def _boxes(self) -> tuple[Box, ...]:
        return self._find_boxes(self.token_ids)

    @property
    def decode_tokens_per_s(self) -> float:
        later = len(self.token_ids) - 1
        return later / self.decode_s if later > 0 else 0

    def answer(self, load_s: float) -> Answer:
        """Of a job that has ended. Raises what ended it, if that was an error."""
        assert self.outcome is not None, "the job is still running"
        if isinstance(self.outcome, FovealError):
            raise self.outcome
        whole = self.outcome == "stop"
        return Answer(
            text="".join(self._pieces),
            token_ids=self.token_ids,
            prompt_tokens=len(self.prompt.token_ids),
            finish_reason=self.outcome,
            timings=Timings(load_s, self.first_token_s, self.decode_tokens_per_s),
            cached_tokens=self.reused,
            boxes=self._boxes,
            parsed=self._choose.parsed() if whole and isinstance(self._choose, Constrained) else None,
            warnings=tuple(dict.fromkeys(self.warnings)),
        )
