"""The routes."""

from collections.abc import Awaitable, Callable
from typing import Any, Unpack

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from foveal.api.model import Model, frontend_of
from foveal.frontend.frontend import Frontend
from foveal.frontend.validation import checked, stated
from foveal.options import ServerOptions
from foveal.progress import log
from foveal.server import protocol
from foveal.server.capacity import Held
from foveal.server.chat import chat
from foveal.server.completions import complete
from foveal.server.embeddings import embed
from foveal.server.errors import Refusal, as_json, response_of
from foveal.server.gate import Gate
from foveal.server.page_routes import add_page
from foveal.server.pooling import pool, rerank, score
from foveal.server.responses import create_response
from foveal.server.responses_protocol import Responses
from foveal.server.service import Service
from foveal.server.settings import Settings
from foveal.server.tokenizing import tokenize

Handler = Callable[[Service, Any, Held], Awaitable[Response]]

_POSTS: list[tuple[tuple[str, ...], type[protocol.Request], Handler]] = [
    (("/v1/chat/completions", "/chat/completions"), protocol.Chat, chat),
    (("/v1/responses", "/responses"), Responses, create_response),
    (("/tokenize", "/v1/tokenize"), protocol.Tokenize, tokenize),
    (("/v1/completions",), protocol.Completion, complete),
    (("/v1/embeddings",), protocol.Embeddings, embed),
    (("/pooling", "/v1/pooling"), protocol.Pooling, pool),
    (("/score", "/v1/score"), protocol.Score, score),
    (("/rerank", "/v1/rerank", "/v2/rerank"), protocol.Rerank, rerank),
]
_ROUTES = [
    *(f"POST {paths[0]}" for paths, _, _ in _POSTS),
    *(f"GET {path}" for path in ("/v1/models", "/health", "/metrics", "/")),
]


def create_app(model: Model, **options: Unpack[ServerOptions]) -> FastAPI:
    """Return the ASGI app of `foveal serve`, to run in a server of your own.

    The app takes over `model`, so do not use that elsewhere. `options` are named after the server's flags.
    """
    return app_of(frontend_of(model), checked(Settings, stated(options)))


def app_of(frontend: Frontend, settings: Settings) -> FastAPI:
    service = Service(frontend, settings)
    log.info("%s", service.plan)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    described = {"id": service.name, "object": "model", "created": service.started, "owned_by": "foveal"}
    described["max_model_len"] = service.plan.context

    for paths, kind, handler in _POSTS:
        for path in paths:
            app.add_route(path, _endpoint(service, kind, handler), ["POST"])

    @app.get("/models")
    @app.get("/v1/models")
    async def models() -> Response:
        return as_json({"object": "list", "data": [described]})

    @app.get("/models/{name:path}")
    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != service.name:
            raise Refusal(f"This server has only the model {service.name}.", 404, code="model_not_found")
        return as_json(described)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if service.worker.failure:
            raise Refusal("The engine has failed. Restart the server.", 503)
        return as_json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    add_page(app, service)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        asked = f"{request.method} {request.scope['path']:.200}"
        message = f"{error.detail}: {asked}. The routes are: {', '.join(_ROUTES)}."
        return response_of(Refusal(message, error.status_code, headers=error.headers))

    routes = {getattr(route, "path", "") for route in app.routes}
    places = service.plan.slots + settings.max_queue
    app.add_middleware(Gate, settings=settings, places=places, metrics=service.metrics, routes=routes)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


def _endpoint(
    service: Service, kind: type[protocol.Request], handler: Handler
) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        parsed = await run_in_threadpool(protocol.parse, kind, request.state.body)
        del request.state.body
        return await handler(service, parsed, request.state.held)

    return endpoint
