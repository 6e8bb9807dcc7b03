"""A retriever's routes, in vLLM's forms: /pooling, /score and /rerank."""

import base64
import re
import secrets
import time
from collections.abc import Sequence
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from foveal.engine.vectors import VectorJob, Vectors
from foveal.prompt.messages import Attachment
from foveal.retrieval.scores import maxsim
from foveal.server import protocol
from foveal.server.answering import warnings_of
from foveal.server.capacity import Held
from foveal.server.contents import Contents
from foveal.server.errors import Refusal, as_json
from foveal.server.service import Service


async def pool(service: Service, request: protocol.Pooling, held: Held) -> Response:
    if bool(request.input) == bool(request.messages):
        raise Refusal("Give either input, with queries, or messages, with pages.", param="input")
    texts = [request.input] if isinstance(request.input, str) else request.input
    parts = [part for message in request.messages for part in message.content]
    items = [protocol.Content.model_validate(each) for each in texts] or [protocol.Content(content=parts)]
    jobs = [job for item in await _embed(service, request, items, held) for job in item]

    def written() -> Response:
        data = [
            each.tolist()
            if request.encoding_format == "float"
            else base64.b64encode(each.astype("<f4").tobytes()).decode()
            for each in _vectors(jobs)
        ]
        rows = [{"index": at, "object": "pooling", "data": each} for at, each in enumerate(data)]
        return as_json(_head(service, "pool", jobs) | {"data": rows})

    return await run_in_threadpool(written)


async def score(service: Service, request: protocol.Score, held: Held) -> Response:
    scores, jobs = await _scores(service, request, _listed(request.queries), _listed(request.documents), held)
    rows = [{"index": at, "object": "score", "score": each} for at, each in enumerate(scores)]
    return as_json(_head(service, "score", jobs) | {"data": rows})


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
    return as_json(_head(service, "rerank", jobs) | {"results": results})


def _listed(given: protocol.Content | list[protocol.Content]) -> list[protocol.Content]:
    return given if isinstance(given, list) else [given]


def _vectors(jobs: Sequence[VectorJob]) -> list[Vectors]:
    return [job.result().vectors for job in jobs]


def _head(service: Service, kind: str, jobs: Sequence[VectorJob]) -> dict[str, Any]:
    tokens = sum(len(job.prompt.token_ids) for job in jobs)
    return {
        "id": f"{kind}-{secrets.token_hex(16)}",
        "object": "list",
        "created": int(time.time()),
        "model": service.name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        **warnings_of(jobs),
    }


async def _scores(
    service: Service,
    request: protocol.Request,
    queries: list[protocol.Content],
    documents: list[protocol.Content],
    held: Held,
) -> tuple[list[float], list[VectorJob]]:
    """Score the documents against one query, or one each. A document scores as its best page."""
    if not documents or len(queries) not in (1, len(documents)):
        raise Refusal("Give one or more documents, and one query or one for each of them.", param="documents")
    jobs = await _embed(service, request, [*queries, *documents], held)
    embedded = list(map(_vectors, jobs))
    asked, pages = embedded[: len(queries)], embedded[len(queries) :]
    if any(len(each) > 1 for each in asked):
        raise Refusal("A query is one text or one picture.", param="query")
    scores = [float(maxsim(asked[at % len(asked)], each).max()) for at, each in enumerate(pages)]
    return scores, [job for item in jobs for job in item]


async def _embed(
    service: Service, request: protocol.Request, items: Sequence[protocol.Content], held: Held
) -> list[list[VectorJob]]:
    """For each item, the finished job of its text or of each of its pages."""
    embedder = service.frontend.embedder
    # vLLM's clients send the words of the page's prompt along.
    own_words = {"", *(each.strip() for each in re.split(r"<[^<>]+>", embedder.prompts.page))}
    if len(items) > protocol.MOST_ITEMS:
        raise Refusal(f"The limit is {protocol.MOST_ITEMS} items to a request. Send fewer.")
    contents, framing = (
        Contents(service.settings, service.frontend.prompts.vision, held),
        service.framing(request),
    )

    def jobs_of(parts: Sequence[str | Attachment]) -> list[VectorJob]:
        pages = [each for each in parts if isinstance(each, Attachment)]
        text = "\n".join(each for each in parts if isinstance(each, str))
        if pages and text.strip() not in own_words:
            raise Refusal(
                "A page is embedded with the prompt that the model was trained on. Leave its text out."
            )
        prompts = [embedder.page_prompt(each, framing) for each in pages] or [embedder.query_prompt(text)]
        for prompt in prompts:
            service.check_planned(prompt)
        return list(map(embedder.job, prompts))

    jobs = [await run_in_threadpool(jobs_of, await contents.read(item.content)) for item in items]
    await contents.check_pages()
    for job in (job for each in jobs for job in each):  # in turn, so that a query need not wait for them all
        async for _ in service.worker.run([job], held):
            pass
    return jobs
