"""What each request passes first: the key, the queue and its body's size. It ends if its client leaves."""

import asyncio
import re
import secrets
from collections.abc import Collection

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foveal.server.capacity import Capacity, Held
from foveal.server.errors import Refusal, response_of
from foveal.server.metrics import Metrics
from foveal.server.request_progress import ID_HEADER
from foveal.server.settings import Settings

BODIES_HELD = 8  # all bodies in memory together may be as large as this many of the largest
FILES_PATH = "/page/files/"  # the scripts and styles of the page at /, which need no key
MARKDOWN_PATH = "/page/markdown"
_OPEN = ("/", "/health")
_MARKDOWN_PLACES = 16
_MAX_MARKDOWN_BYTES = 256 << 10
_CLIENT_PATIENCE_S = 120  # for a whole body, and for each piece of an answer to be taken
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|::1|\[::1\])(:\d+)?")
_CANCEL_AGAIN_S = 0.1  # a library can swallow a cancellation
_CLIENT_LEFT = 499  # as nginx counts it


class Gate:
    """A handler finds the body in `request.state.body`, and puts its jobs in `request.state.held`.

    `request.state.admitted` has what every queued or running request holds.
    """

    def __init__(
        self, app: ASGIApp, settings: Settings, places: int, metrics: Metrics, routes: Collection[str]
    ) -> None:
        self._app, self._settings = app, settings
        self._metrics, self._routes = metrics, routes
        self._capacity = Capacity(places, BODIES_HELD * settings.max_body_bytes)
        # The page formats an answer while it streams, which must not take a place in the model's queue.
        self._markdown_capacity = Capacity(_MARKDOWN_PLACES, _MARKDOWN_PLACES * _MAX_MARKDOWN_BYTES)
        metrics.open_requests.set_function(lambda: len(self._capacity.uploads) + len(self._capacity.admitted))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, statuses = Request(scope, receive), list[int]()
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"

        async def noting(message: Message) -> None:
            statuses.extend([message["status"]] if "status" in message else [])
            await send(message)

        try:
            self._check_caller(request, path)
            request.state.admitted = self._capacity.admitted
            if request.method == "POST":
                markdown = path == MARKDOWN_PATH
                with Held(self._markdown_capacity if markdown else self._capacity) as held:
                    held.progress.id = request.headers.get(ID_HEADER)
                    request.state.held, request.state.body = held, await self._body(request, held, markdown)
                    await self._while_connected(scope, receive, noting)
            else:
                await self._app(scope, receive, noting)
        except ClientDisconnect:
            statuses.append(_CLIENT_LEFT)
        except Exception as error:
            response = response_of(error)
            if not statuses:
                await response(scope, receive, noting)
        finally:
            status = statuses[-1] if statuses else _CLIENT_LEFT
            self._metrics.requests.labels(path if path in self._routes else "other", status).inc()

    def _check_caller(self, request: Request, path: str) -> None:
        headers, settings = request.headers, self._settings
        # Any web page can make a browser post to this machine.
        origin = headers.get("origin")
        if (
            origin
            and {origin, "*"}.isdisjoint(settings.allowed_origins)
            and not self._is_own(request, origin)
        ):
            raise Refusal(
                f"Web pages from {origin:.100} may not call this server. See --allowed-origins.", 403
            )
        is_page_file = request.method == "GET" and path.startswith(FILES_PATH)
        if settings.api_key and path not in _OPEN and not is_page_file:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            right = secrets.compare_digest(key.strip().encode("latin-1"), settings.api_key.encode())
            if scheme.lower() != "bearer" or not right:
                raise Refusal(
                    "The API key is missing or wrong. Send it as: Authorization: Bearer KEY.",
                    401,
                    code="invalid_api_key",
                    headers={"WWW-Authenticate": "Bearer"},
                )

    def _is_own(self, request: Request, origin: str) -> bool:
        """A stranger's name can be pointed at this machine's loopback, which only a key guards against."""
        host, listening = origin.partition("://")[2], (request.scope.get("server") or [""])[0]
        exposed = not self._settings.api_key and _LOOPBACK.fullmatch(listening)
        return host == request.headers.get("host") and bool(not exposed or _LOOPBACK.fullmatch(host))

    async def _body(self, request: Request, held: Held, markdown: bool) -> bytearray:
        limit, flag = (
            (_MAX_MARKDOWN_BYTES, "") if markdown else (self._settings.max_body_bytes, " (--max-body-mb)")
        )
        stated, chunks = request.headers.get("content-length", ""), request.stream()
        try:
            async with asyncio.timeout(_CLIENT_PATIENCE_S), held.uploading() as upload:
                while max(len(upload.body), int(stated) if stated.isdecimal() else 0) <= limit:
                    if (chunk := await anext(chunks, None)) is None:
                        return upload.body
                    upload.append(chunk)
                raise Refusal(f"The body is over the limit of {limit:,} bytes{flag}. Send less.", 413)
        except TimeoutError as error:
            raise Refusal(f"The body did not arrive within {_CLIENT_PATIENCE_S} seconds.", 408) from error

    async def _while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        finished = False

        async def never() -> Message:
            return await asyncio.Future()

        async def sending(message: Message) -> None:
            nonlocal finished
            finished = message["type"] == "http.response.body" and not message.get("more_body")
            try:
                async with asyncio.timeout(_CLIENT_PATIENCE_S):
                    await send(message)
            except TimeoutError as error:
                raise ClientDisconnect from error

        work = asyncio.ensure_future(self._app(scope, never, sending))
        leaving = asyncio.ensure_future(receive())  # the body is read, so only a disconnect can come
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not work.done() and not finished:
                raise ClientDisconnect
            await work
        finally:
            leaving.cancel()
            # The handler must end before its jobs are cancelled, or it would report that as a failure.
            while not work.done():
                work.cancel()
                await asyncio.wait([work], timeout=_CANCEL_AGAIN_S)
            if not work.cancelled():
                work.exception()  # marks it as seen: it was raised above, or no client is left to tell
