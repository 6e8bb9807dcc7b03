"""A loaded model, as Python, the command line and the server all use it."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, takewhile
from typing import Any, Self

from foveal.engine.constraints import Vocabulary
from foveal.engine.drafts import Draft
from foveal.engine.engine import Engine
from foveal.errors import FovealError, ModelError, RequestError
from foveal.frontend.answers import Answer
from foveal.frontend.embedding import Embedder, retrieval_prompts
from foveal.frontend.generation import Choose, Generation
from foveal.frontend.labels import check_labels, with_label_grammar, with_room_to_reason
from foveal.frontend.request import Request, chat_request, text_request
from foveal.frontend.settings import RequestSettings
from foveal.frontend.stream import Stream, cancel, have_ended, whole_answer
from foveal.frontend.validation import OptionError, stated
from foveal.manifest import Manifest
from foveal.media.opening import Medium
from foveal.progress import log
from foveal.prompt.builder import PromptBuilder
from foveal.prompt.messages import Messages, Turn, read_turns

_DRAFT_CHARACTERS_A_TOKEN = 8  # of the context


@dataclass(frozen=True)
class Frontend:
    engine: Engine
    manifest: Manifest
    prompts: PromptBuilder
    load_s: float
    context_was_chosen: bool  # by the user, so the server must not shorten it

    def with_context(self, context: int) -> Self:
        return replace(self, prompts=replace(self.prompts, context=context, bucketed=False))

    @property
    def embedder(self) -> Embedder:
        return Embedder(self.engine, self.prompts, retrieval_prompts(self.manifest))

    @property
    def longest_draft(self) -> int:
        """In characters."""
        return _DRAFT_CHARACTERS_A_TOKEN * self.prompts.context

    def check_generates(self) -> None:
        if self.manifest.retrieval:
            raise ModelError(
                f"{self.manifest.source} is a retriever, and writes no answers. "
                "Use it with foveal index, or with embed_pages and embed_queries in Python."
            )

    def chat_request(self, turns: Sequence[Turn], settings: RequestSettings) -> Request:
        self.check_generates()
        settings = with_label_grammar(settings.with_defaults(self.manifest.sampling))
        return with_room_to_reason(chat_request(self.prompts, turns, settings), self.prompts)

    def text_request(self, text: str | list[int], settings: RequestSettings) -> Request:
        self.check_generates()
        return text_request(self.prompts, text, settings.with_defaults(self.manifest.sampling))

    def jobs(self, request: Request, started: float, choose: Choose | None = None) -> list[Generation]:
        """A job for each of the request's `n` answers, ready to be submitted to the engine.

        The time to the first token counts from `started`. `choose` replaces the sampler.
        """
        prompt, settings = request.prompt, request.settings
        self._check_tokens(request)
        self.engine.check_prompt(prompt)
        if settings.choice:
            check_labels(request, self._vocabulary.index, self.prompts.room_after(prompt))
        longest = min(settings.max_tokens, self.prompts.room_after(prompt))
        max_tokens = self.engine.budget.fit(
            len(prompt.token_ids), longest, [each.layout for each in prompt.spans]
        )
        stop_token_ids = [
            *settings.stop_token_ids,
            *(() if settings.ignore_eos else (*self.manifest.stop_token_ids, *request.end_token_ids)),
        ]
        jobs = [
            Generation(
                request,
                index,
                self.prompts,
                vocabulary=self._vocabulary if request.grammar or settings.wants_logprobs else None,
                stop_token_ids=stop_token_ids,
                max_tokens=max_tokens,
                started=started,
                choose=choose,
            )
            for index in range(settings.n)
        ]
        if settings.draft:
            self._add_draft(jobs, settings.draft)
        return jobs

    def draft_tokens(self, text: str) -> list[int]:
        """The tokens of a guessed text, up to the first for which the model has no embedding."""
        size = self.manifest.decoder.vocabulary
        return list(takewhile(lambda token: token < size, self.prompts.tokenizer.encode(text)))

    def jobs_for(
        self,
        prompt: str | Messages,
        media: Sequence[Medium],
        settings: RequestSettings,
        choose: Choose | None = None,
    ) -> list[Generation]:
        """The jobs for a prompt or messages whose media are still to be opened."""
        self.check_generates()
        started = time.perf_counter()
        return self.jobs(self.chat_request(read_turns(prompt, media, settings), settings), started, choose)

    def stream(
        self,
        prompt: str | Messages,
        media: Sequence[Medium],
        settings: RequestSettings,
        choose: Choose | None = None,
    ) -> Stream:
        first, *others = self.jobs_for(prompt, media, settings, choose)
        return Stream(self.engine, first, self.load_s, others)

    def batch(
        self, requests: Iterable[Mapping[str, Any]], settings: RequestSettings
    ) -> Iterator[tuple[int, Answer | FovealError]]:
        """See `Model.batch`."""
        numbered = enumerate(requests)
        running: dict[int, list[Generation]] = {}
        try:
            while True:
                for index, request in (
                    arrivals := list(islice(numbered, self.engine.max_batch - len(running)))
                ):
                    try:
                        running[index] = self.jobs_for(*split_request(request, settings))
                    except RequestError as error:
                        yield index, error
                    for job in running.get(index, ()):
                        self.engine.submit(job)
                if not running and not arrivals:
                    return
                self.engine.run_until(lambda: not running or any(map(have_ended, running.values())))
                for index in [index for index, jobs in running.items() if have_ended(jobs)]:
                    yield index, self._answer_or_error(running.pop(index))
        finally:
            for jobs in running.values():
                cancel(jobs)

    def _add_draft(self, jobs: Sequence[Generation], text: str) -> None:
        if len(text) > self.longest_draft:
            raise OptionError(
                f"The draft has {len(text):,} characters, and the limit for this context is "
                f"{self.longest_draft:,}. Shorten it.",
                "prediction",
            )
        if self.engine.guesses:
            draft = Draft(text, self.draft_tokens)
            for job in jobs:
                job.draft = copy(draft)
            return
        warning = "The draft is not used, because " + (
            "of --no-prompt-lookup."
            if self.engine.prompt_lookup is False
            else "with this model, precision and device, speculative decoding could change the answer "
            "through rounding. "
            "Load the model with --prompt-lookup to allow that."
        )
        log.warning("%s", warning)
        for job in jobs:
            job.warnings.append(warning)

    def _answer_or_error(self, jobs: Sequence[Generation]) -> Answer | FovealError:
        try:
            return whole_answer(jobs, self.load_s)
        except FovealError as error:
            return error

    def _check_tokens(self, request: Request) -> None:
        size = self.manifest.decoder.vocabulary
        if (token := max(request.prompt.token_ids)) >= size:
            raise RequestError(
                f"The prompt has token {token}, for which the model has no embedding. "
                "Check that the tokenizer belongs to this model."
            )
        if (token := max(request.settings.logit_bias, default=0)) >= size:
            raise OptionError(
                f"logit_bias names token {token}, but the vocabulary has only {size:,} tokens.", "logit_bias"
            )

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        manifest = self.manifest
        return Vocabulary(
            self.prompts.tokenizer.plain(), manifest.decoder.vocabulary, manifest.stop_token_ids
        )


def split_request(
    request: Mapping[str, Any], shared: RequestSettings
) -> tuple[str | Messages, Sequence[Medium], RequestSettings]:
    """The prompt, the media and the settings of one request of a batch. Its options override `shared`."""
    if not isinstance(request, Mapping) or "prompt" not in request:
        raise RequestError('Each request of a batch must be a dict with a "prompt".')
    options = stated(request)
    prompt, media = options.pop("prompt", None), options.pop("media", ())
    return prompt, media, shared.overridden_by(RequestSettings.from_options(options))
