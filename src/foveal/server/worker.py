"""The thread that steps the engine while there are jobs, and wakes those who wait for them."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from foveal.allocator import release_freed
from foveal.engine.engine import Engine
from foveal.engine.prompt_job import PromptJob
from foveal.errors import FovealError
from foveal.progress import log
from foveal.runtime.threads import ThreadPool
from foveal.server.capacity import Held
from foveal.server.metrics import Metrics

Waiter = tuple[asyncio.AbstractEventLoop, asyncio.Event]

_RELEASE_EVERY_S = 5


class Worker:
    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self.failure: Exception | None = None  # of the engine itself, after which nothing can run
        self._engine, self._metrics = engine, metrics
        self._waiters: dict[PromptJob, Waiter] = {}
        self._lock, self._thread = threading.Lock(), ThreadPool(1, "foveal-engine")
        self._stepping, self._released = False, time.monotonic()
        metrics.running.set_function(lambda: sum(job.is_running for job in list(self._waiters)))
        metrics.waiting.set_function(lambda: sum(not job.is_running for job in list(self._waiters)))

    async def run(self, jobs: Sequence[PromptJob], held: Held) -> AsyncIterator[None]:
        """Yields when one of them has news, until all have ended. They are cancelled when `held` closes."""
        news = asyncio.Event()
        held.progress.jobs = jobs
        with self._lock:
            for job in jobs:
                held.callback(setattr, job, "cancelled", True)
                self._waiters[job] = asyncio.get_running_loop(), news
                self._engine.submit(job)
            if not self._stepping:
                self._stepping = True
                self._thread.submit(self._step_all)
        ended = False
        while not ended:
            await news.wait()
            news.clear()
            for job in jobs:
                if isinstance(job.outcome, FovealError):
                    raise job.outcome
            ended = all(job.outcome for job in jobs)
            yield

    def _step_all(self) -> None:
        while not self._report():
            try:
                if self.failure is None:
                    self._engine.step()
            except Exception as error:
                log.exception("The engine failed.")
                self.failure = error
            for job in list(self._waiters) if self.failure else ():
                job.outcome = FovealError(f"The engine has failed: {self.failure!r}. Restart the server.")
            if time.monotonic() > self._released + _RELEASE_EVERY_S:
                release_freed()
                self._released = time.monotonic()

    def _report(self) -> bool:
        """Wake the requests that have something new. Returns whether no job is left."""
        with self._lock:
            woken = {waiter for job, waiter in self._waiters.items() if job.token_ids or job.outcome}
            for job in [job for job in self._waiters if job.outcome]:
                del self._waiters[job]
                self._metrics.ended(job)
            self._stepping = stepping = bool(self._waiters)
        for loop in {loop for loop, _ in woken}:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_wake, [news for own, news in woken if own is loop])
        return not stepping


def _wake(events: Sequence[asyncio.Event]) -> None:
    for each in events:
        each.set()
