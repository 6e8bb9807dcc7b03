"""A loaded model."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self, Unpack, overload

import tokenizers

from foveal import manifest as files
from foveal.api.embedding import Embedder, each_page, retrieval_prompts
from foveal.api.settings import EncodeSettings, MediaSettings, RequestSettings, checked, listed, stated
from foveal.api.stream import Stream
from foveal.engine.constraints import Constrained, Vocabulary
from foveal.engine.engine import Engine
from foveal.engine.job import Answer, Job
from foveal.engine.sampling import Logits, Sampler
from foveal.engine.vectors import Embedded, Vectors
from foveal.errors import FovealError, ModelError, RequestError
from foveal.families.registry import inputs_of
from foveal.manifest import Manifest
from foveal.media.encoded import EncodedMedium
from foveal.media.opening import Medium
from foveal.options import DocumentOptions, MediaOptions, Options, PromptOptions
from foveal.progress import log
from foveal.prompt.builder import PromptBuilder
from foveal.prompt.inputs import Prompt
from foveal.prompt.messages import Attachment, Messages, read_medium, read_shown, read_turns
from foveal.prompt.template import ChatTemplate, TemplateOptions
from foveal.prompt.tokenizer import Tokenizer
from foveal.prompt.vision_inputs import VisionInputs

Page = Medium | Sequence[Medium]  # a list is a video's frames


class Model:
    """Made by `foveal.load`. Threads can share one, and their requests are batched."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        engine: Engine,
        arguments: Mapping[str, Any],
        started: float,
        load_again: Callable[[], "Model"],
    ) -> None:
        self._given, self._given_base, context = arguments["model"], arguments["base"], arguments["context"]
        self._load_again = load_again
        self._manifest = manifest
        self._prompts = _prompt_builder(folder, manifest, context or manifest.context)
        self._context_was_chosen = context is not None
        self._open_engine: Engine | None = engine
        self._load_s = time.perf_counter() - started

    def generate(
        self, prompt: str | Messages, media: Sequence[Medium] = (), **options: Unpack[Options]
    ) -> Answer:
        """Answer a prompt, or OpenAI-style messages. `media` go first in the last user turn."""
        with self.stream(prompt, media, **options) as stream:
            return stream.answer

    def stream(
        self, prompt: str | Messages, media: Sequence[Medium] = (), **options: Unpack[Options]
    ) -> Stream:
        """As `generate`, a piece of text at a time."""
        return Stream(self._engine, self._job(prompt, media, options), self._load_s)

    def logits(
        self, prompt: str | Messages, media: Sequence[Medium] = (), **options: Unpack[PromptOptions]
    ) -> Logits:
        """The logits of the answer's first token, shaped (vocabulary,)."""
        return self._forced(prompt, media, options, [0])[0]

    def encode(self, medium: Medium | Sequence[Medium], **options: Unpack[DocumentOptions]) -> EncodedMedium:
        """Run the vision tower alone. The result can be saved, and given in place of the medium."""
        engine, manifest, settings = self._engine, self._manifest, checked(EncodeSettings, stated(options))
        frames = isinstance(medium, list | tuple)
        opened, *others = [read_medium(medium, video=True)] if frames else read_shown(medium, settings)
        if others and settings.pages:
            raise RequestError("An encoded medium is one page. Encode each by itself, as with pages=2.")
        if others:
            log.warning(
                "Only the first of %d pages is encoded. Choose one, as with pages=2.", len(others) + 1
            )
        layout = self._prompts.lay_out(Attachment(opened), settings)
        self._prompts.check_visual(layout.tokens)
        engine.budget.fit(0, 0, [layout])
        return EncodedMedium._made(
            engine.encode(layout), layout.outline, layout.size, manifest.identity, manifest.source
        )

    def batch(
        self, requests: Iterable[Mapping[str, Any]], **options: Unpack[Options]
    ) -> Iterator[tuple[int, Answer | FovealError]]:
        """Yield each request's index and its answer or error, as they finish.

        A request holds the arguments of `generate`, and they override `options`.
        """
        engine, numbered = self._engine, enumerate(requests)
        checked(RequestSettings, stated(options))
        running: dict[int, Job] = {}
        try:
            while True:
                room = engine.max_batch - len(running)
                for index, request in (arrivals := list(islice(numbered, room))):
                    try:
                        running[index] = self._batch_job(request, options)
                        engine.submit(running[index])
                    except RequestError as error:
                        yield index, error
                if not running and not arrivals:
                    return
                engine.run_until(lambda: not running or any(job.outcome for job in running.values()))
                for index in [index for index, job in running.items() if job.outcome]:
                    yield index, self._outcome(running.pop(index))
        finally:
            for job in running.values():
                job.cancelled = True

    @overload
    def embed_queries(
        self, queries: Iterable[str], *, output_hidden_states: Literal[False] = False
    ) -> list[Vectors]: ...

    @overload
    def embed_queries(
        self, queries: Iterable[str], *, output_hidden_states: Literal[True]
    ) -> list[Embedded]: ...

    def embed_queries(
        self, queries: Iterable[str], *, output_hidden_states: bool = False
    ) -> list[Vectors] | list[Embedded]:
        """A retriever's unit vectors for each query, shaped (tokens, width).

        With `output_hidden_states`, each is a pair: the vectors, and states shaped (layers + 1, tokens,
        decoder width). As in transformers, these are each layer's input, and then the normed output.
        """
        embedder = self._embedder
        return self._embed(map(embedder.query_prompt, listed(queries, "queries")), output_hidden_states)

    @overload
    def embed_pages(
        self,
        pages: Iterable[Page],
        *,
        output_hidden_states: Literal[False] = False,
        **options: Unpack[MediaOptions],
    ) -> list[Vectors]: ...

    @overload
    def embed_pages(
        self, pages: Iterable[Page], *, output_hidden_states: Literal[True], **options: Unpack[MediaOptions]
    ) -> list[Embedded]: ...

    def embed_pages(
        self, pages: Iterable[Page], *, output_hidden_states: bool = False, **options: Unpack[MediaOptions]
    ) -> list[Vectors] | list[Embedded]:
        """As `embed_queries`, for pictures and videos. A PDF or a TIFF gives an item for each page."""
        embedder, framing = self._embedder, checked(MediaSettings, stated(options))
        opened = (page for medium in listed(pages, "pages") for page in each_page(medium))
        return self._embed((embedder.page_prompt(page, framing) for page in opened), output_hidden_states)

    def close(self) -> None:
        """Free the model's memory, once no stream of it is left."""
        self._open_engine = None

    def __reduce__(self) -> tuple[Callable[[], "Model"], tuple[()]]:
        """A pickle holds the arguments of `load`, and unpickling loads the model again."""
        return self._load_again, ()

    def __copy__(self) -> Self:
        """The copy shares the loaded graphs."""
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise FovealError("The model is closed. Load it again.")
        return self._open_engine

    @property
    def _embedder(self) -> Embedder:
        return Embedder(self._engine, self._prompts, retrieval_prompts(self._manifest))

    def _embed(self, prompts: Iterable[Prompt], states: bool) -> list[Vectors] | list[Embedded]:
        results = [self._embedder.run(prompt, states=states) for prompt in prompts]
        return results if states else [each.vectors for each in results]

    def _check_generates(self) -> None:
        if self._manifest.retrieval:
            raise ModelError(
                f"{self._manifest.source} is a retriever, and writes no answers. "
                "Use it with foveal index, or embed_pages and embed_queries."
            )

    def _outcome(self, job: Job) -> Answer | FovealError:
        try:
            return job.answer(self._load_s)
        except FovealError as error:
            return error

    def _batch_job(self, request: Mapping[str, Any], options: Mapping[str, Any]) -> Job:
        if not isinstance(request, Mapping) or "prompt" not in request:
            raise RequestError('A request of a batch is a dict with a "prompt".')
        own = stated(request)
        return self._job(own.pop("prompt", None), own.pop("media", ()), {**options, **own})

    def _forced(
        self,
        prompt: str | Messages,
        media: Sequence[Medium],
        options: Mapping[str, Any],
        tokens: Sequence[int],
    ) -> list[Logits]:
        """The logits before each of `tokens`, when the answer is made to be those tokens."""
        seen: list[Logits] = []

        def choose(logits: Logits) -> int:
            seen.append(logits)
            return tokens[len(seen) - 1]

        job = self._job(prompt, media, {**options, "max_tokens": len(tokens)}, choose)
        with Stream(self._engine, job, self._load_s) as stream:
            return seen[: len(stream.answer.token_ids)]

    def _job(
        self,
        prompt: str | Messages,
        media: Sequence[Medium],
        options: Mapping[str, Any],
        choose: Callable[[Logits], int] | None = None,
    ) -> Job:
        self._check_generates()
        started = time.perf_counter()
        settings = checked(RequestSettings, self._manifest.sampling | stated(options))
        built = self._prompts.build(
            read_turns(prompt, media, settings), settings, TemplateOptions(thinking=settings.thinking)
        )
        return self._job_of(built, settings, started, choose)

    def _job_of(
        self,
        built: Prompt,
        settings: RequestSettings,
        started: float,
        choose: Callable[[Logits], int] | None = None,
        *,
        shown: Collection[str] = (),
        raw: bool = False,
        logprobs: int | None = None,
        stops: Collection[int] | None = None,
    ) -> Job:
        if max(built.token_ids) >= self._manifest.decoder.vocabulary:
            raise RequestError(
                f"The prompt has token {max(built.token_ids)}, for which the model has no embedding. "
                "Check that the tokenizer belongs to this model."
            )
        room = self._prompts.room_after(built)
        layouts = [span.layout for span in built.spans]
        max_tokens = self._engine.budget.fit(len(built.token_ids), min(settings.max_tokens, room), layouts)
        choose = choose or Sampler(settings, self._prompts.penalised(built))
        if settings.grammar:
            choose = Constrained(
                choose, settings.grammar, self._vocabulary, self._prompts.opens_reasoning(built)
            )
        detokenizer = self._prompts.detokenizer(
            built,
            settings.stop,
            stop_token_ids=self._manifest.stop_token_ids if stops is None else stops,
            include_stop=settings.include_stop_str_in_output,
            skip_special_tokens=settings.skip_special_tokens,
            shown=shown,
            raw=raw,
        )
        return Job(
            built,
            choose,
            detokenizer,
            partial(self._prompts.boxes, built),
            max_tokens=max_tokens,
            started=started,
            logprobs=logprobs,
        )

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        manifest = self._manifest
        return Vocabulary(
            self._prompts.tokenizer.plain(), manifest.decoder.vocabulary, manifest.stop_token_ids
        )


def _prompt_builder(folder: Path, manifest: Manifest, context: int) -> PromptBuilder:
    inputs = inputs_of(folder, manifest)
    try:
        backend = tokenizers.Tokenizer.from_file(str(folder / files.TOKENIZER))
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{folder / files.TOKENIZER} is damaged: {error}. Export it again.") from error
    decoder, vision, source, template = manifest.decoder, None, None, None
    if inputs is not None:
        vision = VisionInputs(
            inputs, decoder.feature_width, manifest.source, manifest.identity, manifest.sees
        )
    if files.CHAT_TEMPLATE in manifest.files:
        try:
            source = (folder / files.CHAT_TEMPLATE).read_text("utf-8")
        except (OSError, UnicodeError) as error:
            raise ModelError(
                f"{folder / files.CHAT_TEMPLATE} is damaged: {error}. Export it again."
            ) from error
    placeholders, slots = (vision.placeholders, vision.inputs.slots()) if vision else ((), ())
    framing = " ".join([source or "", *manifest.special_tokens.values()])
    tokenizer = Tokenizer(backend, placeholders, slots, framing)
    if source is not None:
        template = ChatTemplate(source, manifest.special_tokens | {"token_break": tokenizer.token_break})
    bucketed = context == manifest.context < decoder.context
    return PromptBuilder(
        tokenizer, template, vision, context, decoder.rope_steps, bool(decoder.drops), bucketed
    )
