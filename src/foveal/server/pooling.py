"""A retriever's routes, in vLLM's forms: /pooling, /score and /rerank."""

import re
from collections.abc import Sequence
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from foveal.engine.vectors import VectorJob, Vectors
from foveal.prompt.messages import Attachment, Turn
from foveal.retrieval.scores import maxsim
from foveal.server import protocol
from foveal.server.capacity import Held
from foveal.server.contents import Contents
from foveal.server.embeddings import check_count, encoded, head, jobs_of, pooled_jobs, run_in_turn
from foveal.server.errors import Refusal, as_json
from foveal.server.service import Service


async def pool(service: Service, request: protocol.Pooling, held: Held) -> Response:
    is_pooled = service.frontend.embedder.prompts.pooled is not None
    if request.task not in (None, task := "embed" if is_pooled else "token_embed"):
        raise Refusal(f"This model's task is {task}, not {request.task}. Leave task out.", param="task")
    if is_pooled:
        jobs = await pooled_jobs(service, request, held)
    elif bool(request.input) == bool(request.messages):
        raise Refusal("Give either input, with queries, or messages, with pages.", param="input")
    else:
        parts = [part for message in request.messages for part in message.content]
        items = [protocol.Content.model_validate(each) for each in request.texts]
        embedded = await _embed(service, request, items or [protocol.Content(content=parts)], [], held)
        jobs = [job for item in embedded for job in item]

    def written() -> Response:
        data = [encoded(each[0] if is_pooled else each, request.encoding_format) for each in _vectors(jobs)]
        rows = [{"index": at, "object": "pooling", "data": each} for at, each in enumerate(data)]
        return as_json(head(service, "pool", jobs) | {"data": rows})

    return await run_in_threadpool(written)


async def score(service: Service, request: protocol.Score, held: Held) -> Response:
    scores, jobs = await _scores(service, request, _listed(request.queries), _listed(request.documents), held)
    rows = [{"index": at, "object": "score", "score": each} for at, each in enumerate(scores)]
    return as_json(head(service, "score", jobs) | {"data": rows})


async def rerank(service: Service, request: protocol.Rerank, held: Held) -> Response:
    documents = _listed(request.documents)
    scores, jobs = await _scores(service, request, [request.query], documents, held)
    results: list[dict[str, Any]] = []
    for at in sorted(range(len(scores)), key=lambda at: -scores[at])[: request.top_n or None]:
        results.append({"index": at, "relevance_score": scores[at]})
        if request.return_documents:
            parts = documents[at].content
            plain = parts[0].text if len(parts) == 1 and isinstance(parts[0], protocol.Text) else None
            shown = None if plain else [part.model_dump(exclude_defaults=True) for part in parts]
            results[-1]["document"] = {"text": plain, "multi_modal": shown}
    return as_json(head(service, "rerank", jobs) | {"results": results})


def _listed(given: protocol.Content | list[protocol.Content]) -> list[protocol.Content]:
    return given if isinstance(given, list) else [given]


def _vectors(jobs: Sequence[VectorJob]) -> list[Vectors]:
    return [job.result().vectors for job in jobs]


async def _scores(
    service: Service,
    request: protocol.Score | protocol.Rerank,
    queries: list[protocol.Content],
    documents: list[protocol.Content],
    held: Held,
) -> tuple[list[float], list[VectorJob]]:
    """Score the documents against one query, or one each. A document scores as its best page."""
    if not documents or len(queries) not in (1, len(documents)):
        raise Refusal("Give one or more documents, and one query or one for each of them.", param="documents")
    jobs = await _embed(service, request, queries, documents, held)
    embedded = list(map(_vectors, jobs))
    asked, pages = embedded[: len(queries)], embedded[len(queries) :]
    if any(len(each) > 1 for each in asked):
        raise Refusal("A query must be one text or one image.", param="query")
    scores = [float(maxsim(asked[at % len(asked)], each).max()) for at, each in enumerate(pages)]
    return scores, [job for item in jobs for job in item]


async def _embed(
    service: Service,
    request: protocol.Pooling | protocol.Score | protocol.Rerank,
    queries: Sequence[protocol.Content],
    documents: Sequence[protocol.Content],
    held: Held,
) -> list[list[VectorJob]]:
    """For each query and then each document, the finished job of its text or of each of its pages."""
    embedder = service.frontend.embedder
    # vLLM's clients send the words of the page's prompt along.
    own_words = {"", *(each.strip() for each in re.split(r"<[^<>]+>", embedder.prompts.page))}
    check_count(len(queries) + len(documents))
    contents = Contents(service.settings, service.frontend.prompts.vision, held)
    framing = service.framing(request)

    def jobs_for(parts: Sequence[str | Attachment], is_query: bool) -> list[VectorJob]:
        pages = [each for each in parts if isinstance(each, Attachment)]
        text = "\n".join(each for each in parts if isinstance(each, str))
        instruction = request.instruction if is_query else None
        if embedder.prompts.pooled and (is_query or text.strip() or not pages):
            turns, purpose = [Turn("user", tuple(parts))], "query" if is_query else "document"
            return jobs_of(service, [embedder.chat_prompt(turns, framing, instruction, purpose)])
        if pages and text.strip() not in own_words:
            raise Refusal(
                "A page is embedded with the prompt that the model was trained on. Leave its text out."
            )
        prompts = [embedder.page_prompt(each, framing, instruction) for each in pages]
        return jobs_of(service, prompts or [embedder.query_prompt(text, instruction)])

    jobs = [
        await run_in_threadpool(jobs_for, await contents.read(item.content), at < len(queries))
        for at, item in enumerate([*queries, *documents])
    ]
    await contents.check_pages()
    await run_in_turn(service, [job for each in jobs for job in each], held)
    return jobs
