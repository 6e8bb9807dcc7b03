"""Turns queries and pages into a retriever's vectors."""

import unicodedata
from collections.abc import Iterator, Sequence

from foveal.engine.engine import Engine
from foveal.engine.prefixes import common_prefix
from foveal.engine.vectors import Embedded, VectorJob
from foveal.errors import ModelError, RequestError
from foveal.manifest import Manifest, PooledPrompts, RetrievalPrompts
from foveal.media.documents import Document
from foveal.media.opening import Opened
from foveal.prompt.builder import PromptBuilder
from foveal.prompt.inputs import Framing, Prompt
from foveal.prompt.messages import Attachment, Turn, checked_text, read_medium, read_pages
from foveal.prompt.vision_inputs import required


class Embedder:
    """Each prompt is read alone, so its vectors cannot depend on another's."""

    def __init__(self, engine: Engine, builder: PromptBuilder, prompts: RetrievalPrompts) -> None:
        self._engine, self._builder, self.prompts = engine, builder, prompts
        self.inputs = required(builder.vision).inputs

    def with_prompts(self, prompts: RetrievalPrompts) -> "Embedder":
        return Embedder(self._engine, self._builder, prompts)

    def query_prompt(self, query: object, instruction: str | None = None) -> Prompt:
        if not isinstance(query, str) or not query.strip():
            raise RequestError(f"A query must be a string with some text in it, not {query!r:.40}.")
        before = self._instructed(instruction) or self.prompts.before_query
        return self._builder.of_text(before + self._typed(query) + self.prompts.after_query, [])

    def chat_prompt(
        self, turns: Sequence[Turn], framing: Framing, instruction: str | None = None, purpose: str = "input"
    ) -> Prompt:
        """An embedding model's prompt for a user's message.

        A system message can give the instruction. Without one, the model's own for this `purpose` is used.
        """
        form, turns = self._pooled("messages"), list(turns)
        if turns and turns[-1].role == "assistant" and not (turns[-1].text or turns[-1].attachments):
            turns.pop()  # vLLM's clients send an empty answer, to get the header that every prompt has here
        if [turn.role for turn in turns] not in (["user"], ["system", "user"]):
            raise RequestError(
                "The input to embed must be one user message, after at most one system message."
            )
        *systems, user = turns
        for system in systems:
            if system.attachments or instruction is not None:
                raise RequestError(
                    "The system message is used as the instruction, so it must hold only text, and cannot "
                    "be combined with the instruction option."
                )
            instruction = system.text
        if not user.attachments and not user.text.strip():
            raise RequestError("An input is empty. Give it some text, an image or a video.")
        self._builder.check_characters(len(user.text))
        parts = (
            self._typed(part) if isinstance(part, str) else self._with_slot(form.picture, part)
            for part in user.parts
        )
        text = (self._instructed(instruction) or form.before(form.instructions[purpose])) + "".join(parts)
        layouts = [self._builder.lay_out(each, framing) for each in user.attachments]
        return self._builder.of_text(text + form.after_input, layouts)

    def typed_part(self, query: Prompt) -> slice:
        """The tokens that the user typed, without those that the model puts around every query."""
        ids, encode = query.token_ids, self._builder.tokenizer.encode
        start = common_prefix(ids, encode(self.prompts.before_query, framed=True))
        end = common_prefix(ids[::-1], encode(self.prompts.after_query)[::-1])
        return slice(start, len(ids) - end) if start + end < len(ids) else slice(None)

    def page_prompt(
        self, page: Opened | Attachment, framing: Framing, instruction: str | None = None
    ) -> Prompt:
        attachment = page if isinstance(page, Attachment) else Attachment(page)
        if self._instructed(instruction):
            return self.chat_prompt([Turn("user", (attachment,))], framing, instruction)
        text = self._with_slot(self.prompts.page, attachment)
        return self._builder.of_text(text, [self._builder.lay_out(attachment, framing)])

    def job(self, prompt: Prompt, *, states: bool = False) -> VectorJob:
        self._engine.budget.fit(len(prompt.token_ids), 0, [span.layout for span in prompt.spans])
        return VectorJob(prompt, keeps_states=states, pooled=self.prompts.pooled is not None)

    def run(self, prompt: Prompt, *, states: bool = False) -> Embedded:
        job = self.job(prompt, states=states)
        self._engine.submit(job)
        try:
            self._engine.run_until(lambda: job.outcome)
        finally:
            job.cancelled = True
        return job.result()

    def _typed(self, text: str) -> str:
        self._builder.check_characters(len(text))
        return self._builder.tokenizer.protect(checked_text(text))

    def _with_slot(self, text: str, medium: Attachment) -> str:
        """`text` has a picture's placeholder, which becomes that of the medium's kind."""
        return text.replace(self.inputs.placeholder("image"), self.inputs.placeholder(medium.kind))

    def _instructed(self, instruction: object) -> str | None:
        """The start of a prompt with this instruction, or None for the model's own.

        An instruction is a sentence in training, so one that ends without punctuation gets a full stop.
        """
        if instruction is None:
            return None
        form = self._pooled("instruction")
        if not isinstance(instruction, str):
            raise RequestError(f"An instruction must be a string, not {instruction!r:.40}.")
        if not (sentence := instruction.strip()):
            return None
        is_ended = unicodedata.category(sentence[-1]).startswith("P")
        return form.before(self._typed(sentence if is_ended else f"{sentence}."))

    def _pooled(self, asked: str) -> PooledPrompts:
        if self.prompts.pooled is None:
            raise RequestError(
                f"This retriever was trained with fixed prompts, so it takes no {asked}. "
                "For that, choose an embedding model, such as Qwen/Qwen3-VL-Embedding-2B."
            )
        return self.prompts.pooled


def retrieval_prompts(manifest: Manifest) -> RetrievalPrompts:
    if manifest.retrieval is None:
        raise ModelError(
            f"{manifest.source} writes answers, and gives no vectors to search with. "
            "Choose a retriever, such as vidore/colSmol-256M."
        )
    return manifest.retrieval


def each_page(medium: object) -> Iterator[Opened]:
    """The pages of a document, or else the medium itself. A list is a video's frames."""
    opened = read_medium(medium, video=True) if isinstance(medium, list | tuple) else read_pages(medium)
    return iter(opened if isinstance(opened, Document) else [opened])
