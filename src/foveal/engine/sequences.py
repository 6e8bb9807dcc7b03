"""Gives running requests their state, within the memory that there is. It holds no tensors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Generic

from foveal.engine.prefixes import Held, Match, PrefixCache, State
from foveal.engine.work import Piece, W

# Stock attention has another kernel for a lone token, which rounds differently, and int8 magnifies that.
# With two or more, a prompt's result does not depend on where it was cut or how much was cached.
SHORTEST_CHUNK = 2
_HEADROOM = 64  # a request is admitted only if every running one could then gain this many more tokens
_GROWTH_STEP = 16  # a state needs more memory only when its length passes a multiple of this
_MOST_LOST = 128  # tokens at the end of a cached prefix that a request may overwrite, to save a copy
_SHORTEST_BRANCH = 64  # a snapshot where two prompts part must save the next one this many tokens
_ENTRIES_PER_REQUEST = 2  # the prefix cache keeps this many prompts for each request of a full batch
_STATES_PER_PROMPT = 3  # with snapshots, those after the media, after the history and at the end


class Sequences(Generic[W]):
    def __init__(self, state: State, *, max_batch: int, cache_bytes: int) -> None:
        self.running: list[W] = []
        self._takes_snapshots = state.is_recurrent or state.has_window
        entries = _ENTRIES_PER_REQUEST * max_batch * (_STATES_PER_PROMPT if self._takes_snapshots else 1)
        self.cache = PrefixCache(state, max_bytes=cache_bytes, max_entries=entries)
        self._state = state
        self._numbers = count()

    @property
    def in_batch(self) -> list[W]:
        """The running requests, other than those that only encode a medium and so have no tokens."""
        return [each for each in self.running if each.keys]

    def best_match(self, work: W) -> Match:
        if not work.shares_prefix:
            return Match()
        # The end always runs, for its logits.
        end = work.run_around(max(0, len(work.keys) - SHORTEST_CHUNK)).start
        return self.cache.best_match(work.keys[:end], self._running_states())

    def admit(self, work: W, match: Match) -> bool:
        """Starts it from the matched prefix, if there is memory for all prompts that are then in progress.

        A request that would run alone always starts.
        """
        source, reused, sequence = match.source, match.reusable, next(self._numbers)
        growth = self._growth({each: len(each.keys) - each.computed + _HEADROOM for each in self.running})
        rest = len(work.keys) - reused + _HEADROOM
        if not work.keys:
            self._state.start(sequence)
        elif self.in_batch and not self._state.has_room(growth | {sequence: rest}, self.cache.sequences):
            return False  # emptying the cache would not help
        elif source is None:
            if not self._make_room(growth | {sequence: rest}) and self.in_batch:
                return False
            self._state.start(sequence)
        elif not self._fork(source, reused, sequence, growth, rest):
            # The request takes the cached state itself, which needs no memory for a copy.
            growth[source.sequence] = max(0, reused + rest - source.length)
            if source.sequence not in self.cache.sequences or (
                not self._make_room(growth, source) and self.in_batch
            ):
                return False
            self._state.truncate(sequence := self.cache.take(source.sequence), reused)
        work.sequence = sequence
        work.skip_to(reused)
        if match.shared >= reused + _SHORTEST_BRANCH:
            work.branch_points.add(match.shared)
        self.running.append(work)
        return True

    def reserve(self, tokens: Mapping[W, int]) -> bool:
        """Makes room for a step, at the cost of cached prefixes. False if that is not enough."""
        if all(self._stays_in_place(work, tokens.get(work, 0)) for work in self.running):
            return True
        growth = self._growth(tokens)
        while not self._state.reserve(growth):
            if not self.cache.evict():
                return False
        return True

    def next_snapshot(self, work: W) -> int | None:
        """The length at which its prefill must stop next, so that its recurrent state can be saved."""
        if not self._state.is_recurrent:
            return None
        return min((each for each in self._snapshot_lengths(work) if each > work.computed), default=None)

    def with_guesses(self, piece: Piece[W], guesses: list[int]) -> Piece[W]:
        """A recurrent state cannot be cut, so guessing needs a copy to go back to."""
        if not guesses or not self._state.is_recurrent:
            return Piece(piece.work, piece.tokens, guesses)
        rollback = self._copy(piece.work, piece.work.computed)
        return piece if rollback is None else Piece(piece.work, piece.tokens, guesses, rollback)

    @contextmanager
    def branches(self, work: W, tokens: Sequence[int], *, in_place: bool) -> Iterator[list[int]]:
        """Lends a state like the request's for each count of further tokens, or for as many as fit.

        With `in_place` the first is its own state, which is cut back afterwards. Raises MemoryError if not
        even one fits.
        """
        assert work.sequence is not None
        lent, copies = list[int](), list[int]()
        growth = self._growth({})
        del growth[work.sequence]
        try:
            for more in tokens:
                branch = work.sequence if in_place and not lent else self._copy(work, work.computed)
                if branch is None:
                    break
                copies += [branch] * (branch != work.sequence)
                # A request that is alone goes on, as it does in any other step.
                if not self._make_room(growth | {branch: more}) and (lent or len(self.in_batch) > 1):
                    break
                growth[branch] = more
                lent.append(branch)
            if not lent:
                raise MemoryError
            yield lent
        finally:
            for each in copies:
                self._state.free(each)
        self._state.truncate(work.sequence, work.computed)

    def discard_rollback(self, piece: Piece[W]) -> None:
        if piece.rollback is not None:
            self._state.free(piece.rollback)

    def commit(self, piece: Piece[W], accepted: int) -> None:
        """Keeps the piece's tokens and its first `accepted` guesses.

        After a wrong guess a recurrent state goes back to before the step. The next step runs the
        accepted tokens again, along with the new one.
        """
        work = piece.work
        assert work.sequence is not None
        if accepted < len(piece.guesses) and piece.rollback is not None:
            self._state.free(work.sequence)
            work.sequence = piece.rollback
            return
        self.discard_rollback(piece)
        work.computed = piece.tokens.stop + accepted
        self._state.truncate(work.sequence, work.computed)
        for length in self._snapshots_due(work) if self._takes_snapshots and self.cache.is_on else ():
            if (snapshot := self._copy(work, length)) is not None:
                self.cache.add(snapshot, work.keys[:length])
                self.cache.trim()

    def stop(self, work: W, *, keep: bool) -> None:
        """With `keep`, its state goes to the prefix cache."""
        assert work.sequence is not None
        self.running.remove(work)
        if keep and work.shares_prefix and work.computed:
            self.cache.add(work.sequence, work.keys[: work.computed])
            # The next prompt is likelier to go on from one of its snapshots than from the end of the answer.
            for length in sorted(self._snapshot_lengths(work)) if self._takes_snapshots else ():
                self.cache.touch(self.cache.best_match(work.keys[:length]).source)
        else:
            self._state.free(work.sequence)
        work.sequence = None
        self.cache.trim()
        self._state.release()

    def _fork(self, source: Held, tokens: int, target: int, growth: dict[int, int], rest: int) -> bool:
        """Starts `target` as a copy, unless taking over a cached KV cache would lose little of it."""
        loses_little = source.length - tokens <= min(_MOST_LOST, tokens // 4)
        if source.sequence in self.cache.sequences and loses_little and not self._state.is_recurrent:
            return False
        self.cache.touch(source)
        while not self._state.fork(source.sequence, target, tokens, growth):
            if not self.cache.evict(spare=source):
                return False
        if not (fits := self._make_room(growth | {target: rest}, source)):
            self._state.free(target)
        return fits

    @staticmethod
    def _stays_in_place(work: W, tokens: int) -> bool:
        """Whether it is an answer that needs no more memory for those tokens, as in most decode steps."""
        last = work.computed - 1
        return work.computed >= work.prompt_length and last // _GROWTH_STEP == (last + tokens) // _GROWTH_STEP

    def _make_room(self, growth: Mapping[int, int], spare: Held | None = None) -> bool:
        while not self._state.has_room(growth):
            if not self.cache.evict(spare=spare):
                return False
        return True

    def _snapshots_due(self, work: W) -> list[int]:
        """The lengths at which its state can be saved now, but not after its next step."""
        assert work.sequence is not None
        due = range(work.computed, work.computed + 1)
        if not self._state.is_recurrent:
            shortest = partial(self._state.shortest_prefix, work.sequence)
            due = range(shortest(), shortest(after_step=True))
        return sorted(each for each in self._snapshot_lengths(work) if each in due) if due else []

    def _copy(self, work: W, tokens: int) -> int | None:
        assert work.sequence is not None
        copy = next(self._numbers)
        while not self._state.fork(work.sequence, copy, tokens, self._growth({})):
            if not self.cache.evict():
                return None
        return copy

    def _growth(self, tokens: Mapping[W, int]) -> dict[int, int]:
        return {each.sequence: tokens.get(each, 0) for each in self.in_batch if each.sequence is not None}

    def _running_states(self) -> Iterator[Held]:
        for each in self.running:
            if each.sequence is not None and each.shares_prefix:
                yield Held(each.sequence, each.keys, each.computed)

    @staticmethod
    def _snapshot_lengths(work: W) -> set[int]:
        """The same prompt must be able to use them too, so none is at its very end."""
        lengths = {
            work.run_around(min(each, work.prompt_length - SHORTEST_CHUNK)).start
            for each in work.branch_points
        }
        return {each for each in lengths if each >= SHORTEST_CHUNK and work.shares_prefix}
