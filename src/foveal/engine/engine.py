"""Carries out the scheduler's plans."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from itertools import islice

import numpy as np

from foveal.engine import forks
from foveal.engine.compression import CompressedPrefill
from foveal.engine.interrupts import deferred_interrupt
from foveal.engine.job import Job
from foveal.engine.prompt_job import FinishReason, PromptJob
from foveal.engine.sampling import Logits
from foveal.engine.scheduler import Scheduler
from foveal.engine.vectors import VectorJob
from foveal.engine.vision import Vision, check_finite
from foveal.errors import FovealError
from foveal.prompt.inputs import Layout
from foveal.runtime.budget import MemoryBudget
from foveal.runtime.devices.backend import Array, on_host
from foveal.runtime.graphs import Graphs
from foveal.runtime.threads import ThreadPool

_VISION_SHARE = 4  # the vision cache gets a quarter of the budget, and the prefix cache the rest
_PATIENCE_S = 0.1  # how long a step waits for a pass that runs beside it
_STEP_TOKENS = 8  # guesses fill a decode step up to this many; past it, a step is no longer bound by memory


class Engine:
    """It has no thread of its own. Whoever waits for a job runs steps, and each step serves every job."""

    def __init__(
        self, open_graphs: Callable[[], Graphs], *, cache_bytes: int, prompt_lookup: bool | None = None
    ) -> None:
        """By default, prompt lookup is on wherever it is exact."""
        self._open_graphs, self._cache_bytes = open_graphs, cache_bytes
        self._load()
        self._prompt_lookup = self.graphs.rounds_alike if prompt_lookup is None else prompt_lookup
        self._start_with_no_jobs()
        forks.watch(self)

    def _load(self) -> None:
        vision_bytes = self._cache_bytes // _VISION_SHARE
        self.graphs = graphs = self._open_graphs()
        self.budget = MemoryBudget(graphs)
        self.max_batch = len(graphs.memory.lengths)
        self._beside = ThreadPool(1, "foveal-tower") if set(graphs.devices) == {"cpu"} else None
        self.vision = Vision(graphs.see, vision_bytes)
        self._scheduler = Scheduler[PromptJob](
            graphs.memory,
            slots=len(graphs.memory.lengths),
            chunk=graphs.chunk,
            cache_tokens=(self._cache_bytes - vision_bytes) // graphs.memory.token_bytes,
        )
        self._inherited = False

    def _start_with_no_jobs(self) -> None:
        self._arrivals: deque[PromptJob] = deque()
        self._jobs: list[PromptJob] = []
        self._turn = threading.Condition()
        self._stepping = False
        # Of the one prompt that is being read:
        self._passes: Iterator[Array | None] | None = None
        self._pass: Future[Array | None] | None = None
        self._features: dict[int, Array] = {}
        self._compressed: tuple[CompressedPrefill, Iterator[Logits | None]] | None = None

    def after_fork(self) -> None:
        """The parent's graphs and requests are left alone. The child loads its own graphs on first use."""
        forks.never_free(dict(vars(self)))
        for job in (*self._arrivals, *self._jobs):
            job.outcome = FovealError("This request began before the process forked. Make it again.")
        self._start_with_no_jobs()
        self._inherited = True

    def check_usable(self) -> None:
        """Only the CPU can start again after a fork. Other devices' drivers would fail or hang."""
        if self._inherited and (others := set(self.graphs.devices) - {"cpu"}):
            raise FovealError(
                f"This model was loaded on {min(others)} before the process forked, so it cannot run here. "
                'Start processes with the "spawn" method, and load the model in each.'
            )

    def submit(self, job: PromptJob) -> None:
        self.check_usable()
        self._arrivals.append(job)

    def run_until(self, done: Callable[[], object], step: Callable[[], object] | None = None) -> None:
        while not done():
            with deferred_interrupt():
                self._take_turn(done, step or self._step)

    def step(self) -> None:
        """For a thread that does nothing else."""
        self._take_turn(lambda: False, self._step)

    def encode(self, layout: Layout) -> Array:
        """A medium's features, with no prompt. Its passes take turns with other threads' steps."""
        self.check_usable()
        passes, results = None, list[Array | None]([None])

        def step() -> None:
            nonlocal passes
            passes = passes or self.vision.passes(layout)  # after a fork, `vision` is new by now
            features = next(passes)
            results.append(None if features is None else on_host(features))

        self.run_until(lambda: results[-1] is not None, step)
        return np.asarray(results[-1])

    def _take_turn(self, done: Callable[[], object], step: Callable[[], object]) -> None:
        """Run a step, or wait for the one that another thread is running."""
        with self._turn:
            if self._stepping:
                self._turn.wait()
                return
            if done():
                return
            self._stepping = True
        try:
            if self._inherited:
                self._load()
            with self.graphs.backend.active():
                step()
        finally:
            with self._turn:
                self._stepping = False
                self._turn.notify_all()

    def _step(self) -> None:
        while self._arrivals:
            job = self._arrivals.popleft()
            self._jobs.append(job)
            self._scheduler.add(job)
        for job in [job for job in self._jobs if job.cancelled]:
            self._end(job, FovealError("The request was cancelled."))

        plan = self._scheduler.plan()
        if plan.decode:
            with self._ending_on_error(plan.decode):
                self._decode([job for job in plan.decode if isinstance(job, Job)])
        if plan.encode:
            with self._ending_on_error([plan.encode]):
                self._encode(plan.encode)
        if plan.prefill:
            job, chunk = plan.prefill
            with self._ending_on_error([job]):
                if isinstance(job, Job):
                    self._prefill(job, chunk)
                elif isinstance(job, VectorJob):
                    self._project(job, chunk)

    def _encode(self, job: PromptJob) -> None:
        if self._passes is None:
            self._passes = self.vision.passes(job.prompt.spans[job.next_medium].layout, lambda: job.cancelled)
        if self._beside is None:
            features = next(self._passes)
        else:
            self._pass = self._pass or self._beside.submit(next, self._passes)
            if not wait([self._pass], _PATIENCE_S).done:
                return
            finished, self._pass = self._pass, None
            features = finished.result()
        job.passes += 1
        if features is not None:
            self._features[job.next_medium], self._passes = features, None
            self._scheduler.encoded(job)

    def _prefill(self, job: Job, chunk: range) -> None:
        prompt = job.prompt
        if prompt.compressed:
            self._prefill_compressed(job, chunk)
            return
        positions = prompt.positions[:, None, chunk.start : chunk.stop]
        last = chunk.stop == len(prompt.token_ids)
        logits = self.graphs.extend(
            [job.slot], self._embed(job, chunk)[None], positions, [prompt.rope_choice], logits=last
        )
        self._scheduler.computed(job, len(chunk))
        if last:
            self._choose(job, logits[0])

    def _project(self, job: VectorJob, chunk: range) -> None:
        positions = job.prompt.positions[:, None, chunk.start : chunk.stop]
        vectors, *states = self.graphs.project(job.slot, self._embed(job, chunk), positions, job.keeps_states)
        job.add(vectors, states)
        self._scheduler.computed(job, len(chunk))
        if chunk.stop == len(job.prompt.token_ids):
            self._end(job, "stop")

    def _prefill_compressed(self, job: Job, chunk: range) -> None:
        if self._compressed is None:
            prefill = CompressedPrefill(self.graphs, job)
            self._compressed = prefill, prefill.later_stages()
        prefill, later_stages = self._compressed
        if chunk:
            prefill.first_stage(chunk, self._embed(job, chunk))
            self._scheduler.computed(job, len(chunk))
        elif (logits := next(later_stages)) is not None:
            self._compressed = None
            self._choose(job, logits)

    def _embed(self, job: PromptJob, chunk: range) -> Array:
        visual = []
        for medium, features in list(self._features.items()):
            rows = job.prompt.spans[medium].rows
            inside = slice(*np.searchsorted(rows, [chunk.start, chunk.stop]))
            visual.append((rows[inside] - chunk.start, features[inside]))
            if rows[-1] < chunk.stop:
                del self._features[medium]
        return self.graphs.embed(job.prompt.token_ids[chunk.start : chunk.stop], visual)

    def _decode(self, jobs: Sequence[Job]) -> None:
        """Each job's newest token, and its guesses. A guess stands only if it is the token that is chosen."""
        slots, rope_choices = [job.slot for job in jobs], [job.prompt.rope_choice for job in jobs]
        room = _STEP_TOKENS // (max(slots) - min(slots) + 1) - 1 if self._prompt_lookup else 0
        fed = [job.token_ids[-1:] + (job.guess(room) if room > 0 else []) for job in jobs]
        counts = list(map(len, fed))
        width, axes = max(counts), len(jobs[0].prompt.positions)
        embeddings = self.graphs.embed([token for row in fed for token in row + [0] * (width - len(row))])
        embeddings = embeddings.reshape(len(jobs), width, *embeddings.shape[1:])
        positions = np.array([[range(job.position, job.position + width) for job in jobs]] * axes)
        logits = iter(self.graphs.extend(slots, embeddings, positions, rope_choices, counts, logits=True))
        for job, tokens in zip(jobs, fed, strict=True):
            rows, before = list(islice(logits, len(tokens))), job.computed
            for token, row in zip(tokens, rows, strict=True):
                if job.outcome is not None or token != job.token_ids[-1]:
                    break
                self._scheduler.computed(job, 1)
                with self._ending_on_error([job]):
                    self._choose(job, row)
            self.graphs.memory.retract(job.slot, len(tokens) - (job.computed - before))

    def _choose(self, job: Job, logits: Logits) -> None:
        if reason := job.advance(check_finite(logits, "decoder")):
            self._end(job, reason)
        else:
            self._scheduler.generated(job, job.token_ids[-1])

    @contextmanager
    def _ending_on_error(self, jobs: Sequence[PromptJob]) -> Iterator[None]:
        """A failure ends the jobs that it touched, and their callers hear of it. The rest go on."""
        try:
            yield
        except Exception as error:
            if isinstance(error, FovealError):
                outcome = error
            else:
                outcome = FovealError(f"The run failed: {error!r}")
                outcome.__cause__ = error
            for job in jobs:
                if job.outcome is None:
                    self._end(job, outcome)

    def _end(self, job: PromptJob, outcome: FinishReason | FovealError) -> None:
        if job.slot >= 0 and not job.token_ids:  # it was being read
            if self._pass:
                self._pass.cancel()  # one that has begun runs out, and is dropped
            self._passes = self._pass = self._compressed = None
            self._features.clear()
        self._scheduler.remove(job)
        self._jobs.remove(job)
        for span in job.prompt.spans:
            job.warnings += self.vision.warnings_of(span.layout)
        job.outcome = outcome
