"""Has a model read pages, with several in flight, so that their answers are decoded in batches."""

import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice

from foveal.conversion.attempts import Attempt, PageAttempts
from foveal.conversion.markups import MARKUPS
from foveal.conversion.results import PageResult
from foveal.errors import FovealError, MediaError
from foveal.families.family import CHAT_PAGE_FORM
from foveal.families.registry import page_form_of
from foveal.frontend.answers import Answer
from foveal.frontend.frontend import Frontend
from foveal.frontend.generation import Generation
from foveal.frontend.settings import RequestSettings
from foveal.frontend.stream import cancel
from foveal.media.documents import PageOfFile, open_unchanged
from foveal.media.text_layers import TextLayer
from foveal.prompt.inputs import Framing
from foveal.prompt.messages import Attachment, Turn

# Yields each of a page's jobs, and goes on once that has ended.
_Page = Generator[Generation, None, PageResult]


class PageReader:
    def __init__(self, frontend: Frontend, framing: Framing, password: str | None = None) -> None:
        self._frontend, self._detail = frontend, framing.detail
        self._form = page_form_of(frontend.manifest, frontend.prompts.tokenizer)
        self._open = lru_cache(maxsize=1)(partial(open_unchanged, password=password))
        template = frontend.prompts.template
        # A model that was trained to read pages gets the prompt that it was trained on, with no switch set.
        can_think = self._form is CHAT_PAGE_FORM and template is not None and bool(template.switches)
        self._settings = RequestSettings(
            max_pixels=framing.max_pixels,
            max_tokens=frontend.prompts.context,
            # A checkpoint's own sampling and penalties would change a table's equal cells.
            temperature=0,
            repetition_penalty=1,
            presence_penalty=0,
            frequency_penalty=0,
            thinking=False if can_think else None,
            repetition_detection=True,
            logprobs=True,
        )

    def read(self, pages: Iterable[PageOfFile]) -> Iterator[PageResult]:
        """Yield each page's result as it is finished. A page that fails has its error in its result."""
        engine, waiting = self._frontend.engine, map(self._page, pages)
        running: dict[Generation, _Page] = {}
        try:
            while True:
                ready = [running.pop(job) for job in list(running) if job.outcome]
                ready += islice(waiting, engine.max_batch - len(running) - len(ready))
                for page in ready:
                    try:
                        running[job := next(page)] = page
                    except StopIteration as finished:
                        yield finished.value
                    else:
                        engine.submit(job)
                if not ready and not running:
                    return
                if not ready:
                    engine.run_until(lambda: any(job.outcome for job in running))
        finally:
            cancel(list(running))

    def _page(self, page: PageOfFile) -> _Page:
        result, index = PageResult(page.digest, page.number, self._form.markup), page.number - 1
        try:
            document, layer = self._open(page.path, page.digest), TextLayer()
            picture, result.size = document.page(index), document.page_size(index)
            with suppress(MediaError):  # then rendering fails too, and says why
                layer = document.text_layer(index)
            attempts = PageAttempts(result, picture, layer, self._detail).run()
            with suppress(StopIteration):
                attempt = next(attempts)
                while True:
                    yield (job := self._job(attempt))
                    result.warnings += [each for each in job.warnings if each not in result.warnings]
                    attempt = _resumed(attempts, job)
        except FovealError as error:
            result.error, result.is_final = str(error), False
        return result

    def _job(self, attempt: Attempt) -> Generation:
        frontend, markup = self._frontend, MARKUPS[self._form.markup]
        text = [self._form.prompt] if self._form.prompt else []  # an empty part can still add a line break
        turns = [Turn("user", (Attachment(attempt.picture), *text))]
        turns += [Turn("assistant", (attempt.start,))] if attempt.start else []
        own = RequestSettings(detail=attempt.detail, continue_final_message=bool(attempt.start))
        request = frontend.chat_request(turns, self._settings.overridden_by(own))
        # A page's empty tiles have the same pixels, so the vision encoder runs on only one of them.
        spans = [
            replace(each, layout=replace(each.layout, skips_repeats=True)) for each in request.prompt.spans
        ]
        (job,) = frontend.jobs(
            replace(request, prompt=replace(request.prompt, spans=spans)), time.perf_counter()
        )
        job.draft = markup.draft(attempt.text_layer[: frontend.longest_draft], frontend.draft_tokens)
        job.wants_throughput = True
        job.loop_detectors += markup.loop_detectors()
        return job


def _resumed(attempts: Generator[Attempt, Answer, None], ended: Generation) -> Attempt:
    if isinstance(ended.outcome, FovealError):
        return attempts.throw(ended.outcome)
    return attempts.send(ended.answer(load_s=0))
