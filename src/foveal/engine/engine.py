"""Lets any number of threads share one loaded model."""

import threading
from collections import deque
from collections.abc import Callable

from foveal.engine import forks
from foveal.engine.interrupts import deferred_interrupt
from foveal.engine.prompt_job import EncodeJob, PromptJob
from foveal.engine.steps import Steps
from foveal.engine.two_way import check_runs
from foveal.errors import FovealError
from foveal.prompt.inputs import Layout, Prompt
from foveal.runtime.devices.backend import Array
from foveal.runtime.graphs import Graphs

_IDLE_S = 0.05  # how long a step with nothing to do waits, before it looks for Ctrl-C and cancelled jobs


class Engine:
    """It has no thread for its steps. Whoever waits for a job runs them, and each step serves every job."""

    def __init__(
        self,
        graphs: Graphs,
        open_again: Callable[[], Graphs],
        *,
        cache_bytes: int,
        prompt_lookup: bool | None = None,
    ) -> None:
        """`open_again` gives a forked child its own graphs.

        By default, prompt lookup is on wherever it is exact.
        """
        self._open_again, self._cache_bytes, self.prompt_lookup = open_again, cache_bytes, prompt_lookup
        self._start_with_no_jobs()
        self._use(graphs)
        forks.watch(self)

    def _use(self, graphs: Graphs) -> None:
        self.graphs = graphs
        self._steps = Steps(
            graphs, self._news, cache_bytes=self._cache_bytes, prompt_lookup=self.prompt_lookup
        )
        self.budget, self.max_batch = self._steps.budget, graphs.max_batch
        self.vision_cache, self.guesses = self._steps.encoder.cache, self._steps.guesses
        self._inherited = False

    def _start_with_no_jobs(self) -> None:
        self._arrivals: deque[PromptJob] = deque()
        self._news = threading.Event()
        self._lock = threading.Condition()
        self._stepping = False

    def after_fork(self) -> None:
        """The parent's graphs and requests are left alone. The child loads its own graphs on first use."""
        forks.never_free(dict(vars(self)))
        for job in (*self._arrivals, *self._steps.jobs):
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

    def check_prompt(self, prompt: Prompt) -> None:
        """Raises if it cannot be read in the way that the folder's decoder needs."""
        if self.graphs.shape.has_two_way_pictures:
            check_runs(prompt)
        self._steps.strategy.check(prompt)

    def submit(self, job: PromptJob) -> None:
        self.check_usable()
        self._arrivals.append(job)
        self._news.set()

    def run_until(self, done: Callable[[], object]) -> None:
        while not done():
            with deferred_interrupt():
                self._step_or_wait(done)

    def step(self) -> None:
        """For a thread that does nothing else."""
        self._step_or_wait(lambda: False)

    def encode(self, layout: Layout) -> Array:
        """A medium's features, with no prompt."""
        self.submit(job := EncodeJob(layout))
        try:
            self.run_until(lambda: job.outcome)
        finally:
            job.cancelled = True
        if isinstance(job.outcome, FovealError):
            raise job.outcome
        return job.result

    def _step_or_wait(self, done: Callable[[], object]) -> None:
        """Runs a step, or waits for the one that another thread is running."""
        with self._lock:
            if self._stepping:
                self._lock.wait()
                return
            if done():
                return
            self._stepping = True
        try:
            self._step()
        finally:
            with self._lock:
                self._stepping = False
                self._lock.notify_all()

    def _step(self) -> None:
        if self._inherited:
            self._use(self._open_again())
        self._news.clear()
        with self.graphs.backend.active():
            while self._arrivals:
                self._steps.add(self._arrivals.popleft())
            worked = self._steps.step()
        if not worked:
            self._news.wait(_IDLE_S)
