"""OpenAI's /v1/embeddings, with vLLM's `messages`, for a model that gives one vector for an input."""

import base64
import secrets
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from foveal.engine.vectors import VectorJob, Vectors
from foveal.prompt.inputs import Prompt
from foveal.prompt.messages import Turn, turn_of
from foveal.server import protocol
from foveal.server.answering import warnings_of
from foveal.server.capacity import Held
from foveal.server.contents import Contents
from foveal.server.errors import Refusal, as_json
from foveal.server.service import Service


async def embed(service: Service, request: protocol.Embeddings, held: Held) -> Response:
    manifest = service.frontend.manifest
    if manifest.retrieval is None:
        raise Refusal(
            f"{service.name} writes answers, and gives no vectors to search with. "
            "Serve an embedding model, such as Qwen/Qwen3-VL-Embedding-2B."
        )
    if manifest.retrieval.pooled is None:
        raise Refusal(
            f"{service.name} gives a vector for each token, not one for the whole input. Use /pooling."
        )
    if (request.dimensions or 0) > (width := manifest.decoder.vector_width):
        raise Refusal(
            f"dimensions is {request.dimensions:,}, but this model's vectors have {width:,}. Lower it.",
            param="dimensions",
        )
    jobs = await pooled_jobs(service, request, held)

    def written() -> Response:
        cut = (job.result().vectors[0, : request.dimensions] for job in jobs)
        data = (encoded(each / np.linalg.norm(each), request.encoding_format) for each in cut)
        rows = [{"index": at, "object": "embedding", "embedding": each} for at, each in enumerate(data)]
        return as_json(head(service, "embd", jobs) | {"data": rows})

    return await run_in_threadpool(written)


async def pooled_jobs(service: Service, request: protocol.Pooling, held: Held) -> list[VectorJob]:
    """The finished job of each text in `input`, or the one job of `messages`."""
    if bool(request.input) == bool(request.messages):
        raise Refusal("Give either input, with one or more texts, or messages.", param="input")
    check_count(len(request.texts))
    embedder, framing = service.frontend.embedder, service.framing(request)
    contents = Contents(service.settings, service.frontend.prompts.vision, held)
    turns = [
        turn_of(each.model_dump(exclude={"content"}), await contents.read(each.content))
        for each in request.messages
    ]
    chats = [[Turn("user", (text,))] for text in request.texts] or [turns]
    jobs = await run_in_threadpool(
        lambda: jobs_of(service, [embedder.chat_prompt(each, framing, request.instruction) for each in chats])
    )
    await contents.check_pages()
    await run_in_turn(service, jobs, held)
    return jobs


def check_count(items: int) -> None:
    if items > protocol.MOST_ITEMS:
        raise Refusal(f"The limit is {protocol.MOST_ITEMS} items per request. Send fewer.")


def jobs_of(service: Service, prompts: Sequence[Prompt]) -> list[VectorJob]:
    for prompt in prompts:
        service.check_planned(prompt)
    return list(map(service.frontend.embedder.job, prompts))


async def run_in_turn(service: Service, jobs: Sequence[VectorJob], held: Held) -> None:
    """One job at a time is in the queue, so that another request's query need not wait for them all."""
    for job in jobs:
        async for _ in service.worker.run([job], held):
            pass


def encoded(vectors: Vectors, form: protocol.Encoding) -> Any:
    return vectors.tolist() if form == "float" else base64.b64encode(vectors.astype("<f4").tobytes()).decode()


def head(service: Service, kind: str, jobs: Sequence[VectorJob]) -> dict[str, Any]:
    """The fields of a response beside its results."""
    tokens = sum(len(job.prompt.token_ids) for job in jobs)
    return {
        "id": f"{kind}-{secrets.token_hex(16)}",
        "object": "list",
        "created": int(time.time()),
        "model": service.name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        **warnings_of(jobs),
    }
