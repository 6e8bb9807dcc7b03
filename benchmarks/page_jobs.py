"""Records the requests that a conversion makes, for their tokens and their steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from foveal.conversion.attempts import Attempt
from foveal.conversion.reader import PageReader
from foveal.frontend.generation import Generation


@contextmanager
def recorded_jobs() -> Iterator[list[tuple[Attempt, Generation]]]:
    jobs, make_job = [], PageReader._job

    def recording(reader: PageReader, attempt: Attempt) -> Generation:
        jobs.append((attempt, job := make_job(reader, attempt)))
        return job

    with patch.object(PageReader, "_job", recording):
        yield jobs
