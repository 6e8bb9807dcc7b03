"""A loaded model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, Unpack, overload

from foveal.api.settings import LoadSettings
from foveal.engine.engine import Engine
from foveal.engine.sampling import Logits
from foveal.engine.vectors import Embedded, Vectors
from foveal.errors import FovealError, RequestError
from foveal.frontend.answers import Answer
from foveal.frontend.embedding import Embedder, each_page
from foveal.frontend.frontend import Frontend
from foveal.frontend.generation import Choose, Generation
from foveal.frontend.settings import DocumentSettings, MediaSettings, RequestSettings
from foveal.frontend.stream import Stream
from foveal.frontend.validation import checked, listed, stated
from foveal.media.encoded import EncodedMedium
from foveal.media.opening import Medium
from foveal.options import DocumentOptions, ExcerptOptions, Options, PromptOptions
from foveal.progress import log
from foveal.prompt.inputs import Framing, Prompt
from foveal.prompt.messages import Attachment, Messages, read_medium, read_shown, read_turns

Page = Medium | Sequence[Medium]  # a list is a video's frames


class Model:
    """A loaded model, as `foveal.load` returns it. Threads can share it, and their requests are batched."""

    def __init__(self, frontend: Frontend, settings: LoadSettings, load_again: Callable[[], "Model"]) -> None:
        self._frontend: Frontend | None = frontend  # None once the model is closed
        self._manifest, self._prompts = frontend.manifest, frontend.prompts
        self._settings, self._load_again = settings, load_again

    def generate(
        self, prompt: str | Messages, media: Sequence[Medium] = (), **options: Unpack[Options]
    ) -> Answer:
        """Answer a prompt, given as a string or as OpenAI-style messages.

        `media` lists images, videos and PDFs, which are put at the start of the last user message.
        `options` are named after the flags of `foveal run`, such as `max_tokens`, `temperature` and `schema`.
        With `n` above 1, this returns the first answer, and the others are its `alternatives`.
        """
        with self.stream(prompt, media, **options) as stream:
            return stream.answer

    def stream(
        self, prompt: str | Messages, media: Sequence[Medium] = (), **options: Unpack[Options]
    ) -> Stream:
        """Like `generate`, but returns a `Stream` that yields the answer's text as it is generated."""
        return frontend_of(self).stream(prompt, media, RequestSettings.from_options(options))

    def logits(
        self, prompt: str | Messages, media: Sequence[Medium] = (), **options: Unpack[PromptOptions]
    ) -> Logits:
        """Return the logits of the answer's first token, shaped (vocabulary,)."""
        return self._forced(prompt, media, options, [0])[0]

    def encode(self, medium: Medium | Sequence[Medium], **options: Unpack[DocumentOptions]) -> EncodedMedium:
        """Run only the vision encoder on an image, a video or one page of a PDF.

        The result can be saved, and passed in `media` in place of the original to skip the vision encoder.
        """
        engine, manifest, settings = self._engine, self._manifest, checked(DocumentSettings, stated(options))
        frames = isinstance(medium, list | tuple)
        opened, *others = [read_medium(medium, video=True)] if frames else read_shown(medium, settings)
        if others and settings.pages:
            raise RequestError(
                "encode takes one page at a time. Call it once for each page, as with pages=2."
            )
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
        """Answer many requests together, and yield `(index, answer or error)` for each as it finishes.

        Each request is a dict of the arguments of `generate`, which override `options`.
        """
        yield from frontend_of(self).batch(requests, RequestSettings.from_options(options))

    @overload
    def embed_queries(
        self,
        queries: Iterable[str | Messages],
        *,
        instruction: str | None = None,
        output_hidden_states: Literal[False] = False,
    ) -> list[Vectors]: ...

    @overload
    def embed_queries(
        self,
        queries: Iterable[str | Messages],
        *,
        instruction: str | None = None,
        output_hidden_states: Literal[True],
    ) -> list[Embedded]: ...

    def embed_queries(
        self,
        queries: Iterable[str | Messages],
        *,
        instruction: str | None = None,
        output_hidden_states: bool = False,
    ) -> list[Vectors] | list[Embedded]:
        """Embed each query with a retriever, as unit vectors shaped (tokens, width).

        An embedding model gives one vector, shaped (1, width). It also takes an `instruction`, and a query
        can be OpenAI-style messages, to mix text with images and video.
        With `output_hidden_states`, each result is a pair of the vectors and the hidden states, shaped
        (layers + 1, tokens, decoder width). As in transformers, these are each layer's input, and then the
        output of the final norm.
        """
        embedder = self._embedder
        prompts = (
            embedder.chat_prompt(read_turns(each, ()), Framing(), instruction, "query")
            if embedder.prompts.pooled and isinstance(each, list | tuple)
            else embedder.query_prompt(each, instruction)
            for each in listed(queries, "queries")
        )
        return self._embed(prompts, output_hidden_states)

    @overload
    def embed_pages(
        self,
        pages: Iterable[Page],
        *,
        instruction: str | None = None,
        output_hidden_states: Literal[False] = False,
        **options: Unpack[ExcerptOptions],
    ) -> list[Vectors]: ...

    @overload
    def embed_pages(
        self,
        pages: Iterable[Page],
        *,
        instruction: str | None = None,
        output_hidden_states: Literal[True],
        **options: Unpack[ExcerptOptions],
    ) -> list[Embedded]: ...

    def embed_pages(
        self,
        pages: Iterable[Page],
        *,
        instruction: str | None = None,
        output_hidden_states: bool = False,
        **options: Unpack[ExcerptOptions],
    ) -> list[Vectors] | list[Embedded]:
        """Like `embed_queries`, for images and videos. A PDF or a TIFF gives a result for each page."""
        embedder, framing = self._embedder, checked(MediaSettings, stated(options))
        opened = (page for medium in listed(pages, "pages") for page in each_page(medium))
        prompts = (embedder.page_prompt(page, framing, instruction) for page in opened)
        return self._embed(prompts, output_hidden_states)

    def close(self) -> None:
        """Free the model's memory. If some of its streams are still open, that happens when they are gone."""
        self._frontend = None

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
        return frontend_of(self).engine

    @property
    def _embedder(self) -> Embedder:
        return frontend_of(self).embedder

    def _embed(self, prompts: Iterable[Prompt], states: bool) -> list[Vectors] | list[Embedded]:
        results = [self._embedder.run(prompt, states=states) for prompt in prompts]
        return results if states else [each.vectors for each in results]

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

        settings = RequestSettings.from_options({**options, "max_tokens": len(tokens), "n": None})
        with frontend_of(self).stream(prompt, media, settings, choose) as stream:
            return seen[: len(stream.answer.token_ids)]

    def _job(
        self,
        prompt: str | Messages,
        media: Sequence[Medium],
        options: Mapping[str, Any],
        choose: Choose | None = None,
    ) -> Generation:
        """A job that has not been submitted, for tests and benchmarks that drive the engine themselves."""
        return frontend_of(self).jobs_for(prompt, media, RequestSettings.from_options(options), choose)[0]


def frontend_of(model: Model) -> Frontend:
    """How the command line and the server reach a model. It is not part of the public interface."""
    if model._frontend is None:
        raise FovealError("The model is closed. Load it again.")
    return model._frontend
