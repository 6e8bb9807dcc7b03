"""A job that writes an answer, one token at a time."""

import time
from collections.abc import Callable
from importlib import import_module

from foveal.engine.drafts import Draft
from foveal.engine.lookup import Lookup
from foveal.engine.prompt_job import FinishReason, PromptJob
from foveal.engine.sampling import Logits, Logprobs
from foveal.engine.scoring import Scoring
from foveal.prompt.detokenizer import Detokenizer
from foveal.prompt.inputs import Prompt

# Takes each token and the text that it adds, and returns whether the answer is now in a loop.
LoopDetector = Callable[[int, str], bool]


class Job(PromptJob):
    """Chooses and decodes tokens. Its lists only grow, so another thread can read them at any time."""

    def __init__(
        self,
        prompt: Prompt,
        choose: Callable[[Logits], int],
        detokenizer: Detokenizer,
        *,
        max_tokens: int,
        started: float,
        top_logprobs: int | None = None,
    ) -> None:
        super().__init__(prompt)
        self.pieces: list[str] = []  # of the answer's text
        self.logprobs: list[Logprobs] = []  # one for each token, unless `top_logprobs` is None
        # These two can be set until the job is submitted.
        self.draft: Draft | None = None
        self.loop_detectors: list[LoopDetector] = []
        self.accepted_guesses = 0  # from the draft or from prompt lookup
        self.accepted_from_draft = self.rejected_from_draft = 0
        self.scoring: Scoring | None = None  # its next token waits for this
        self.held_logits: Logits | None = None  # for that token
        self._guess_is_drafted = False
        self._choose, self._top_logprobs = choose, top_logprobs
        self._lookup = Lookup(prompt.token_ids)
        self._detokenizer = detokenizer
        self._max_tokens = max_tokens
        self._started = self._first = self._last = started

    @property
    def first_token_s(self) -> float:
        return self._first - self._started

    @property
    def decode_s(self) -> float:
        return self._last - self._first

    @property
    def decode_tokens_per_s(self) -> float:
        later = len(self.token_ids) - 1
        return later / self.decode_s if later > 0 else 0

    @property
    def has_draft(self) -> bool:
        return self.draft is not None

    def guess(self, most: int) -> list[int]:
        """Tokens that may follow the newest, and that the answer has room for."""
        if self.scoring:  # a rejected guess would roll a recurrent state back again, before it could score
            return []
        most = min(most, self._max_tokens - len(self.token_ids) - 1)
        drafted = self.draft.guess(most) if self.draft else []
        looked_up = [] if self.draft and self.draft.is_followed else self._lookup.guess(most)
        self._guess_is_drafted = len(drafted) >= len(looked_up)
        return drafted if self._guess_is_drafted else looked_up

    def count_guesses(self, accepted: int, rejected: int) -> None:
        self.accepted_guesses += accepted
        if self._guess_is_drafted:
            self.accepted_from_draft += accepted
            self.rejected_from_draft += rejected

    def must_score(self, logits: Logits) -> bool:
        """Whether whole alternatives must be scored before a token can be chosen from these logits."""
        self.scoring = self._scoring_before(logits)
        self.held_logits = logits.copy() if self.scoring else None
        return self.scoring is not None

    def _scoring_before(self, logits: Logits) -> Scoring | None:
        return None

    def advance(self, logits: Logits) -> FinishReason | None:
        """Choose the next token. Returns why the answer ends with it, if it does."""
        token = self._choose(logits)
        self._last = time.perf_counter()
        if not self.token_ids:
            self._first = self._last
        if self._top_logprobs is not None:
            self.logprobs.append(Logprobs.of(logits, token, self._top_logprobs))
        self.token_ids.append(token)
        self._lookup.add(token)
        piece = self._detokenizer.push(token)
        if self.draft:
            self.draft.add(token, piece)
        reason: FinishReason | None = None
        if self._detokenizer.stopped:
            reason = "stop"
        elif any(is_looping(token, piece) for is_looping in self.loop_detectors):
            reason = "repetition"
        elif len(self.token_ids) == self._max_tokens:
            reason = "length"
        if reason:
            piece += self._detokenizer.flush()
        if piece:
            self.pieces.append(piece)
        return reason


def __getattr__(name: str) -> object:
    """Answers that were pickled with the first release name their classes in this module."""
    if name in ("Answer", "Timings"):
        return getattr(import_module("foveal.frontend.answers"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
