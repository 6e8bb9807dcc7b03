"""An answer that is still being written."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

from foveal.engine.engine import Engine
from foveal.frontend.answers import Answer, Delta
from foveal.frontend.generation import Generation
from foveal.progress import LateBar


class Stream:
    """An answer that is being generated. Iterate over it to get its text piece by piece.

    Streams that are open at the same time are decoded in one batch. Closing a stream, or dropping the last
    reference to it, cancels its request.
    """

    def __init__(
        self, engine: Engine, job: Generation, load_s: float, alternatives: Sequence[Generation] = ()
    ) -> None:
        self._engine = engine
        self._job, self._jobs = job, [job, *alternatives]
        self._load_s = load_s
        self._pieces_read = 0
        self._cancel = weakref.finalize(self, cancel, self._jobs)
        for each in self._jobs:
            engine.submit(each)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        job = self._job
        if job.gives_label:
            return self._label()
        while not job.cancelled:
            self._read_prompt()
            self._engine.run_until(lambda: len(job.pieces) > self._pieces_read or job.outcome)
            if len(job.pieces) == self._pieces_read:
                job.answer(self._load_s)  # raises, if the request failed
                break
            self._pieces_read += 1
            if text := job.text_of(job.pieces[self._pieces_read - 1]):
                return text
        raise StopIteration

    def deltas(self) -> Iterator[Delta]:
        """Yield the content, reasoning, tool calls and log-probabilities of all `n` answers as they come."""
        waiting = list(self._jobs)
        while waiting and not self._job.cancelled:
            self._read_prompt()
            self._engine.run_until(lambda: any(job.has_news or job.outcome for job in waiting))
            for job in list(waiting):
                if job.outcome:
                    waiting.remove(job)
                if delta := job.next_delta():
                    yield delta

    @property
    def answer(self) -> Answer:
        """The whole answer. Waits for it, if it is not finished."""
        self._read_prompt()
        self._engine.run_until(lambda: have_ended(self._jobs))
        return whole_answer(self._jobs, self._load_s)

    def close(self) -> None:
        """Cancel the request, if it has not finished."""
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _label(self) -> str:
        """A label comes as one piece, without any reasoning before it."""
        if self._pieces_read or self._job.cancelled or not (label := self.answer.text):
            raise StopIteration
        self._pieces_read = 1
        return label

    def _read_prompt(self) -> None:
        job = self._job
        if job.token_ids or job.outcome:
            return
        with LateBar("Reading the prompt", 100) as progress:

            def read() -> object:
                progress.show(int(100 * job.progress))
                return job.token_ids or job.outcome

            self._engine.run_until(read)


def have_ended(jobs: Sequence[Generation]) -> bool:
    return all(job.outcome for job in jobs)


def whole_answer(jobs: Sequence[Generation], load_s: float) -> Answer:
    """The answer of a request whose jobs have all ended."""
    first, *others = (job.answer(load_s) for job in jobs)
    return replace(first, alternatives=tuple(others))


def cancel(jobs: Sequence[Generation]) -> None:
    for job in jobs:
        job.cancelled = True
