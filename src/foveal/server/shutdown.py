"""What a client is told if its request is still open when the server stops waiting for it."""

import asyncio
import json
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foveal.server.errors import Refusal, body_of, response_of

_STOPPED = Refusal("The server stopped before it had finished this request. Send it again.", 503)


def ending_politely(app: ASGIApp) -> ASGIApp:
    """Answer the requests that uvicorn cancels at shutdown. It would log a traceback for each."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        started = streaming = False

        async def noting(message: Message) -> None:
            nonlocal started, streaming
            await send(message)
            if message["type"] == "http.response.start":
                content_type = Headers(raw=message["headers"]).get("content-type", "")
                started, streaming = True, content_type.startswith("text/event-stream")
            elif not message.get("more_body"):
                streaming = False

        try:
            await app(scope, receive, noting)
        except asyncio.CancelledError:
            with suppress(asyncio.CancelledError):  # it is cancelled again if the client reads nothing
                if streaming:
                    events = f"data: {json.dumps(body_of(_STOPPED))}\n\ndata: [DONE]\n\n"
                    await send({"type": "http.response.body", "body": events.encode()})
                elif not started and scope["type"] == "http":
                    await response_of(_STOPPED)(scope, receive, send)

    return wrapped
