"""Decides what each step does. It holds no tensors, so it is tested without a model.

A step decodes every running answer, and spends a budget of tokens on prompts. The prompt with the least work
left goes first, so a short one passes a long one. The oldest prompt is never passed more than a few times
in a row, so none starves.
"""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Generic

from foveal.engine.prefixes import State, common_prefix
from foveal.engine.sequences import SHORTEST_CHUNK, Sequences
from foveal.engine.work import Piece, Plan, W

_MOST_PASSES = 3  # how often in a row the oldest prompt can be passed
_PROMPTS_AHEAD = 2  # a prompt starts only behind fewer than this many, unless they fit in one step
_WORTH_WAITING = 16  # tokens that a request must save by waiting for another to read their common prefix
_GUESSING_TOKENS = 8  # guesses fill a decode step up to this many; past it, a step is not bound by memory
_DRAFTING_TOKENS, _LONGEST_DRAFT = 128, 15  # the same for guesses from a draft, and the most for one request
_LONG_PROMPT_CHUNKS = 4
_DECODES_BETWEEN_CHUNKS = 7  # steps in which a long prompt waits, so that answers do not crawl beside it


class Scheduler(Generic[W]):
    def __init__(
        self, state: State, *, max_batch: int, chunk: int, cache_bytes: int, guesses: bool = False
    ) -> None:
        self.sequences = Sequences[W](state, max_batch=max_batch, cache_bytes=cache_bytes)
        self._max_batch, self._chunk, self._guesses = max_batch, chunk, guesses
        self._arrivals = count()
        self._arrival: dict[W, int] = {}  # of every request, oldest first
        self._waiting: list[W] = []
        self._prompts: list[W] = []  # the running requests that are not decoding yet
        # A prompt for which others wait: how many of its tokens they need, and the most urgent of them.
        self._awaited: dict[W, tuple[int, float]] = {}
        self._batch_limit = max_batch  # it is lower after a step has run out of memory, until a request ends
        self._lacks_memory = (
            False  # for the next admission, which is not tried again until a request comes or goes
        )
        self._admissions_past_oldest = self._steps_past_oldest = self._decode_steps_owed = 0

    def add(self, work: W) -> None:
        self._arrival[work] = next(self._arrivals)
        self._wait(work)

    def plan(self, encoding: W | None = None) -> Plan[W]:
        """`encoding` is the request whose pass of the vision encoder is running beside the steps."""
        paused: list[W] = []
        self._admit()
        while True:
            answers = [each for each in self.sequences.running if each not in self._prompts]
            scoring = [each for each in answers if each.computed == len(each.keys)]
            plan = Plan(
                self._decodes([each for each in answers if each not in scoring]), scoring, paused=paused
            )
            if self._prompts:
                self._add_prompts(plan, encoding if encoding in self._prompts else None)
            tokens = {piece.work: len(piece.tokens) + len(piece.guesses) for piece in plan.pieces}
            # A request that is alone goes on, since it was checked against the memory when it was made.
            if self.sequences.reserve(tokens) or len(self.sequences.in_batch) <= 1:
                self._count_turns(plan, encoding)
                return plan
            for piece in plan.pieces:
                self.sequences.discard_rollback(piece)
            paused.append(youngest := max(self.sequences.in_batch, key=self._arrival.__getitem__))
            self._stop(youngest, keep=False)
            self._wait(youngest)

    def encoded(self, work: W) -> None:
        work.next_medium, work.encoded_share, work.has_pixels = work.next_medium + 1, 0.0, False

    def generated(self, work: W, token: int) -> None:
        work.keys.append(token)
        self.reached_answer(work)

    def reached_answer(self, work: W) -> None:
        """Its prompt is read. If it has no new token, the next plans list it under `scoring`."""
        if work in self._prompts:
            self._prompts.remove(work)

    def commit(self, piece: Piece[W], accepted: int = 0) -> None:
        """Call this once a piece has run, with the number of its guesses that were right."""
        self.sequences.commit(piece, accepted)

    def failed(self, pieces: Sequence[Piece[W]], *, out_of_memory: bool) -> bool:
        """Call this in place of `commit` if the pieces' run failed, which leaves their states unusable.

        Returns True if their requests are paused, to try again with more memory. Otherwise they must end.
        """
        for piece in pieces:
            self.sequences.discard_rollback(piece)
        batch, cache = len(self.sequences.in_batch), self.sequences.cache
        if not out_of_memory or (batch == 1 and not cache.sequences):
            for piece in pieces:
                piece.work.shares_prefix = False
            return False
        self._batch_limit = max(1, batch - 1)
        while cache.evict():
            pass
        for piece in pieces:
            self._stop(piece.work, keep=False)
            self._wait(piece.work)
        return True

    def remove(self, work: W) -> None:
        """Ends a request, at any stage."""
        if work.is_running:
            self._stop(work, keep=True)
        else:
            self._waiting.remove(work)
        del self._arrival[work]
        self._batch_limit, self._lacks_memory = self._max_batch, False

    def _wait(self, work: W) -> None:
        work.skip_to(self.sequences.best_match(work).reusable)  # an estimate, which ranks it in the queue
        self._waiting.append(work)
        self._lacks_memory = False

    def _stop(self, work: W, *, keep: bool) -> None:
        self.sequences.stop(work, keep=keep)
        if work in self._prompts:
            self._prompts.remove(work)

    def _oldest(self, among: Iterable[W]) -> W | None:
        return min(among, key=self._arrival.__getitem__, default=None)

    def _urgency(self, work: W) -> tuple[float, int]:
        """The lowest goes first. A prompt for which others wait is as urgent as they are."""
        _, inherited = self._awaited.get(work, (0, work.remaining))
        return min(work.remaining, inherited), self._arrival[work]

    def _admit(self) -> None:
        self._awaited = {}
        while self._waiting and self._admit_one():
            pass

    def _admit_one(self) -> bool:
        is_full = self._lacks_memory or len(self.sequences.in_batch) >= self._batch_limit
        if not (candidates := [each for each in self._waiting if not (is_full and each.keys)]):
            return False
        oldest = self._oldest([*self._waiting, *self._prompts])
        paused = self._oldest(each for each in self._waiting if len(each.keys) > each.prompt_length)
        overdue = oldest if self._admissions_past_oldest >= _MOST_PASSES else paused
        for work in sorted(candidates, key=lambda each: (each is not overdue, self._urgency(each))):
            match = self.sequences.best_match(work)
            work.skip_to(match.reusable)
            if self._awaits_prefix(work):
                continue
            ahead = [each.remaining for each in self._prompts if each.remaining <= work.remaining]
            if work is not overdue and len(ahead) >= _PROMPTS_AHEAD and sum(ahead) >= self._chunk:
                return False
            if not self.sequences.admit(work, match):
                self._lacks_memory = True
                return False
            passed = work is not oldest and oldest in self._waiting
            self._admissions_past_oldest = self._admissions_past_oldest + 1 if passed else 0
            work.reused = work.computed if len(work.keys) == work.prompt_length else work.reused
            self._waiting.remove(work)
            self._prompts.append(work)
            return True
        return False

    def _awaits_prefix(self, work: W) -> bool:
        """Whether a prompt in progress is about to read a prefix of this one, which is then computed once."""
        keys = work.keys[:-SHORTEST_CHUNK]
        for other in self._prompts if work.shares_prefix else ():
            shared = min(common_prefix(other.keys, keys), other.prompt_length - SHORTEST_CHUNK)
            shared = other.run_around(shared).start
            if other.shares_prefix and shared > other.computed and shared >= work.computed + _WORTH_WAITING:
                tokens, urgency = self._awaited.get(other, (0, work.remaining))
                self._awaited[other] = max(tokens, shared), min(urgency, work.remaining)
                other.branch_points.add(shared)
                return True
        return False

    def _decodes(self, decoding: Sequence[W]) -> list[Piece[W]]:
        pieces = [Piece(each, range(each.computed, len(each.keys))) for each in decoding]
        return [self._with_guesses(piece, len(pieces)) for piece in pieces] if self._guesses else pieces

    def _with_guesses(self, piece: Piece[W], batch: int) -> Piece[W]:
        step_tokens = _DRAFTING_TOKENS if piece.work.has_draft else _GUESSING_TOKENS
        most = min(step_tokens // batch - 1, _LONGEST_DRAFT)
        # Tokens that run again after a rollback get no guesses, or they might never be kept.
        if most < 1 or len(piece.tokens) != 1:
            return piece
        return self.sequences.with_guesses(piece, piece.work.guess(most))

    def _add_prompts(self, plan: Plan[W], encoding: W | None) -> None:
        """Prefill and the vision encoder compete for the device, so both go by one order of urgency."""
        overdue = self._oldest(self._prompts) if self._steps_past_oldest >= _MOST_PASSES else None
        ranked = sorted(self._prompts, key=lambda each: (each is not overdue, self._urgency(each)))
        plan.awaiting_media = [each for each in ranked if each.needs_encoder]
        budget, yields_to_decodes = self._chunk, (plan.pieces or plan.scoring) and self._decode_steps_owed
        for work in ranked:
            if encoding and work is not overdue and self._urgency(work) > self._urgency(encoding):
                break
            tokens = self._next_chunk(work)
            if tokens is None:
                if work.has_pixels and encoding is None:
                    plan.encode = work if budget == self._chunk else None
                    break
            elif not (yields_to_decodes and self._is_long(work)):
                cost = min(len(tokens), self._chunk) or self._chunk
                if cost > budget:
                    break
                plan.pieces.append(Piece(work, tokens))
                budget -= cost

    def _next_chunk(self, work: W) -> range | None:
        """None while it waits for its media. Until all are encoded, it reads only what others wait for."""
        end = work.prompt_length if work.needs_more_prefill else len(work.keys)
        if work.needs_encoder:
            awaited, _ = self._awaited.get(work, (0, 0))
            end = min(awaited, work.media[work.next_medium].start)
            if end < min(awaited, work.computed + SHORTEST_CHUNK) or end <= work.computed:
                return None
        end = min(end, self.sequences.next_snapshot(work) or end)
        run = work.run_around(work.computed + self._chunk)
        stop = run.start if run.start >= work.computed + SHORTEST_CHUNK else run.stop
        return range(work.computed, stop if stop + SHORTEST_CHUNK <= end else end)

    def _is_long(self, work: W) -> bool:
        return len(work.keys) - work.reused > _LONG_PROMPT_CHUNKS * self._chunk

    def _count_turns(self, plan: Plan[W], encoding: W | None) -> None:
        prefilled = [piece.work for piece in plan.pieces if piece.work in self._prompts]
        if self._oldest(self._prompts) in (*prefilled, plan.encode, encoding):
            self._steps_past_oldest = 0
        elif prefilled or plan.encode:
            self._steps_past_oldest += 1
        owed = max(0, self._decode_steps_owed - 1)
        self._decode_steps_owed = _DECODES_BETWEEN_CHUNKS if any(map(self._is_long, prefilled)) else owed
