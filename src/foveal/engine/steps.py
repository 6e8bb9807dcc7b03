"""Carries out the scheduler's plans, one step at a time."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import numpy as np

from foveal.engine.encoder import Encoder
from foveal.engine.finite import check_finite
from foveal.engine.hico import Hico
from foveal.engine.job import Job
from foveal.engine.probes import probe
from foveal.engine.prompt_job import EncodeJob, FinishReason, PromptJob
from foveal.engine.scheduler import Scheduler
from foveal.engine.two_way import visual_runs
from foveal.engine.vectors import VectorJob
from foveal.engine.work import Piece
from foveal.errors import FovealError, RequestError
from foveal.runtime.budget import MemoryBudget
from foveal.runtime.devices.backend import Array, on_host
from foveal.runtime.devices.sessions import is_out_of_memory
from foveal.runtime.graphs import Graphs
from foveal.runtime.runners.runner import Segment

_VISION_SHARE = 4  # the vision cache gets a quarter of the caches' memory, and the prefix cache the rest


class Steps:
    """The jobs of one loaded model. Only one thread uses it at a time."""

    def __init__(
        self, graphs: Graphs, news: threading.Event, *, cache_bytes: int, prompt_lookup: bool | None
    ) -> None:
        """`news` is set when something that a step was waiting for has happened."""
        self.graphs, self.jobs = graphs, list[PromptJob]()
        self.encoder = Encoder(graphs, cache_bytes // _VISION_SHARE, news.set)
        self.guesses = graphs.is_batch_invariant if prompt_lookup is None else prompt_lookup
        self.scheduler = Scheduler[PromptJob](
            graphs.state,
            max_batch=graphs.max_batch,
            chunk=graphs.chunk,
            cache_bytes=cache_bytes - cache_bytes // _VISION_SHARE,
            guesses=self.guesses,
        )
        self.strategy = Hico(graphs)
        self.budget = MemoryBudget(graphs)
        self._budgeted: list[PromptJob] | None = None

    def add(self, job: PromptJob) -> None:
        self.jobs.append(job)
        job.two_way = visual_runs(job.prompt) if self.graphs.shape.has_two_way_pictures else ()
        self.strategy.prepare(job)
        self.scheduler.add(job)
        self._budgeted = None

    def step(self) -> bool:
        """False if there is nothing to do until a medium is decoded or a pass has ended."""
        unfinished = len(self.jobs)
        for job in [job for job in self.jobs if job.cancelled]:
            self._end(job, FovealError("The request was cancelled."))
        self._collect_features()
        self._update_limits()
        plan = self.scheduler.plan(self.encoder.busy_with)
        for job in plan.paused:
            self._pause(job)
        self.encoder.open(plan.awaiting_media)
        if plan.encode:
            with self._ending_on_error(plan.encode):
                self.encoder.start_pass(plan.encode)
        special = [piece for piece in plan.pieces if piece.work.needs_more_prefill]
        ordinary = [piece for piece in plan.pieces if not piece.work.needs_more_prefill]
        # Where a prompt has a run of its own anyway, its failure must not end the others.
        apart = [] if self.graphs.packs else [piece for piece in ordinary if not _segment(piece).decodes]
        for pieces in [[piece for piece in ordinary if piece not in apart], *([piece] for piece in apart)]:
            if pieces:
                self._run(pieces)
        for piece in special:
            with self._ending_on_error(piece.work):
                logits = self.strategy.step(piece.work, piece.tokens)
                self._advance(piece, logits if logits is not None and piece.reaches_end else ())
        for job in plan.scoring:
            assert isinstance(job, Job)
            self._score(job)
        worked = bool(plan.pieces or plan.scoring or plan.paused)
        return self._collect_features() or worked or len(self.jobs) < unfinished

    def _collect_features(self) -> bool:
        """Hands out the media that are ready. Returns whether a job changed."""
        changed = False
        for job in [job for job in self.scheduler.sequences.running if job.needs_encoder]:
            before = (job.next_medium, job.encoded_share, job.has_pixels, None)
            with self._ending_on_error(job):
                while job.needs_encoder and (features := self.encoder.poll(job)) is not None:
                    job.features[job.next_medium] = features
                    self.scheduler.encoded(job)
                if isinstance(job, EncodeJob) and not job.needs_encoder:
                    job.result = on_host(job.features[0])
                    self._end(job, "stop")
            changed |= before != (job.next_medium, job.encoded_share, job.has_pixels, job.outcome)
        return changed

    def _update_limits(self) -> None:
        """Reading the free memory takes a while, so this is done only when the jobs have changed."""
        running = self.scheduler.sequences.running
        if self._budgeted != running:
            layouts = [span.layout for job in running for span in job.prompt.spans]
            self.graphs.state.limits = self.budget.state_limits(layouts, self.encoder.cache.size_bytes)
            self._budgeted = list(running)

    def _run(self, pieces: Sequence[Piece[PromptJob]]) -> None:
        """Runs the pieces as one packed batch."""
        segments = [_segment(piece) for piece in pieces]
        first = pieces[0].work  # a retriever runs one job at a time
        try:
            outputs, *states = self.graphs.run(
                segments,
                *self._inputs(pieces),
                keep_states=isinstance(first, VectorJob) and first.keeps_states,
            )
        except Exception as error:
            self._fail(pieces, error)
            return
        logits = iter(outputs)
        for piece, segment in zip(pieces, segments, strict=True):
            job = piece.work
            with self._ending_on_error(job):
                self._advance(piece, list(islice(logits, segment.logits)))
                if isinstance(job, VectorJob):
                    job.add(outputs, states)
                    if piece.reaches_end:
                        self._end(job, "stop")

    def _fail(self, pieces: Sequence[Piece[PromptJob]], error: Exception) -> None:
        paused = self.scheduler.failed(pieces, out_of_memory=is_out_of_memory(error))
        for piece in pieces:
            if paused:
                self._pause(piece.work)
            else:
                self._end(piece.work, _as_outcome(error))

    def _score(self, job: Job) -> None:
        """Scores some of the job's alternatives, and chooses its next token once all are scored."""
        try:
            probe(job, self.graphs, self.scheduler.sequences)
        except Exception as error:
            self._fail([Piece(job, range(job.computed, job.computed))], error)
            return
        logits = job.held_logits
        assert logits is not None
        with self._ending_on_error(job):
            if not job.must_score(logits):
                reason = job.advance(logits)
                self.scheduler.generated(job, job.token_ids[-1])
                if reason:
                    self._end(job, reason)

    def _inputs(self, pieces: Sequence[Piece[PromptJob]]) -> tuple[Array, Array]:
        """The embeddings and the positions of the pieces' tokens, end to end."""
        ids, visual, positions = list[int](), [], []
        for piece in pieces:
            job, tokens = piece.work, piece.tokens
            visual += [(rows + len(ids), features) for rows, features in job.take_features(tokens)]
            ids += [*job.ids(tokens), *piece.guesses]
            positions.append(job.positions(range(tokens.start, tokens.stop + len(piece.guesses))))
        return self.graphs.embed(ids, visual), np.concatenate(positions, axis=1)

    def _advance(self, piece: Piece[PromptJob], logits: Sequence[Array] | Array) -> None:
        """Chooses a token from each row of logits, for as long as it is the one that was guessed."""
        job, accepted, reason = piece.work, 0, None
        try:
            for row, guess in zip(logits, [*piece.guesses, None], strict=False):
                assert isinstance(job, Job)
                if job.must_score(check_finite(row, "decoder")):
                    self.scheduler.reached_answer(job)
                    break
                reason = job.advance(row)
                self.scheduler.generated(job, job.token_ids[-1])
                if reason or job.token_ids[-1] != guess:
                    break
                accepted += 1
        finally:
            self.scheduler.commit(piece, accepted)
        if isinstance(job, Job):
            job.count_guesses(accepted, len(piece.guesses) - accepted)
        if reason:
            self._end(job, reason)

    @contextmanager
    def _ending_on_error(self, job: PromptJob) -> Iterator[None]:
        """A failure ends the job, and its caller hears of it. The other jobs go on."""
        try:
            yield
        except Exception as error:
            if job.outcome is None:
                self._end(job, _as_outcome(error))

    def _pause(self, job: PromptJob) -> None:
        self._let_go(job)
        self.strategy.prepare(job)

    def _let_go(self, job: PromptJob) -> None:
        self.encoder.drop(job)
        self.strategy.forget(job)
        job.features.clear()

    def _end(self, job: PromptJob, outcome: FinishReason | FovealError) -> None:
        self._let_go(job)
        self.scheduler.remove(job)
        self.jobs.remove(job)
        self._budgeted = None
        for span in job.prompt.spans:
            job.warnings += self.encoder.cache.warnings_of(span.layout)
        job.outcome = outcome


def _segment(piece: Piece[PromptJob]) -> Segment:
    job, guesses = piece.work, len(piece.guesses)
    assert job.sequence is not None
    logits = 1 + guesses if piece.reaches_end and isinstance(job, Job) else 0
    start = piece.tokens.start
    runs = [range(run.start - start, run.stop - start) for run in job.two_way if run.start in piece.tokens]
    return Segment(job.sequence, len(piece.tokens) + guesses, logits, job.prompt.rope_choice, runs)


def _as_outcome(error: Exception) -> FovealError:
    if isinstance(error, FovealError):
        return error
    if is_out_of_memory(error):
        outcome: FovealError = RequestError("There is no memory left for this request. Send a shorter one.")
    else:
        outcome = FovealError(f"The run failed: {error!r}")
    outcome.__cause__ = error
    return outcome
