"""Turns queries and pages into a retriever's vectors."""

from collections.abc import Iterator

from foveal.engine.engine import Engine
from foveal.engine.prefixes import common_prefix
from foveal.engine.vectors import Embedded, VectorJob
from foveal.errors import ModelError, RequestError
from foveal.manifest import Manifest, RetrievalPrompts
from foveal.media.documents import Document
from foveal.media.opening import Opened
from foveal.prompt.builder import PromptBuilder
from foveal.prompt.inputs import Framing, Prompt
from foveal.prompt.messages import Attachment, checked_text, read_medium, read_pages
from foveal.prompt.vision_inputs import required


class Embedder:
    """Each prompt is read alone, so its vectors cannot depend on another's."""

    def __init__(self, engine: Engine, builder: PromptBuilder, prompts: RetrievalPrompts) -> None:
        self._engine, self._builder, self.prompts = engine, builder, prompts
        self.inputs = required(builder.vision).inputs

    def with_prompts(self, prompts: RetrievalPrompts) -> "Embedder":
        return Embedder(self._engine, self._builder, prompts)

    def query_prompt(self, query: object) -> Prompt:
        if not isinstance(query, str) or not query.strip():
            raise RequestError(f"A query is a string with some text in it, not {query!r:.40}.")
        self._builder.check_characters(len(query))
        typed = self._builder.tokenizer.protect(checked_text(query))
        return self._builder.of_text(self.prompts.before_query + typed + self.prompts.after_query, [])

    def typed_part(self, query: Prompt) -> slice:
        """The tokens that the user typed, without those that the model puts around every query."""
        ids, encode = query.token_ids, self._builder.tokenizer.encode
        start = common_prefix(ids, encode(self.prompts.before_query, framed=True))
        end = common_prefix(ids[::-1], encode(self.prompts.after_query)[::-1])
        return slice(start, len(ids) - end) if start + end < len(ids) else slice(None)

    def page_prompt(self, page: Opened | Attachment, framing: Framing) -> Prompt:
        attachment, inputs = page if isinstance(page, Attachment) else Attachment(page), self.inputs
        text = self.prompts.page.replace(inputs.placeholder("image"), inputs.placeholder(attachment.kind))
        return self._builder.of_text(text, [self._builder.lay_out(attachment, framing)])

    def job(self, prompt: Prompt, *, states: bool = False) -> VectorJob:
        self._engine.budget.fit(len(prompt.token_ids), 0, [span.layout for span in prompt.spans])
        return VectorJob(prompt, keeps_states=states)

    def run(self, prompt: Prompt, *, states: bool = False) -> Embedded:
        job = self.job(prompt, states=states)
        self._engine.submit(job)
        try:
            self._engine.run_until(lambda: job.outcome)
        finally:
            job.cancelled = True
        return job.result()


def retrieval_prompts(manifest: Manifest) -> RetrievalPrompts:
    if manifest.retrieval is None:
        raise ModelError(
            f"{manifest.source} writes answers, and gives no vectors. "
            "Choose a retriever, such as vidore/colSmol-256M."
        )
    return manifest.retrieval


def each_page(medium: object) -> Iterator[Opened]:
    """The pages of a document, or else the medium itself. A list is a video's frames."""
    opened = read_medium(medium, video=True) if isinstance(medium, list | tuple) else read_pages(medium)
    return iter(opened if isinstance(opened, Document) else [opened])
