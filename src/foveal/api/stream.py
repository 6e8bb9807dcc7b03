"""An answer that is still being written."""

import weakref
from typing import Self

from foveal.engine.engine import Engine
from foveal.engine.job import Answer, Job
from foveal.progress import bar


class Stream:
    """Iterate for pieces of text. Streams that are open at once share the engine's steps.

    Closing a stream, or dropping it, cancels its request.
    """

    def __init__(self, engine: Engine, job: Job, load_s: float) -> None:
        self._engine = engine
        self._job = job
        self._load_s = load_s
        self._cancel = weakref.finalize(self, setattr, job, "cancelled", True)
        engine.submit(job)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        job = self._job
        if job.cancelled:
            raise StopIteration
        self._read_prompt()
        self._engine.run_until(lambda: job.unread or job.outcome)
        if job.unread:
            return job.unread.popleft()
        job.answer(self._load_s)  # raises, if the request failed
        raise StopIteration

    @property
    def answer(self) -> Answer:
        """The whole answer. Waits for it, if it is not finished."""
        self._read_prompt()
        self._engine.run_until(lambda: self._job.outcome)
        return self._job.answer(self._load_s)

    def close(self) -> None:
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read_prompt(self) -> None:
        job = self._job
        if job.token_ids or job.outcome:
            return
        with bar("Reading the prompt", 100) as progress:

            def read() -> object:
                progress.update(int(100 * job.progress) - progress.n)
                return job.token_ids or job.outcome

            self._engine.run_until(read)
