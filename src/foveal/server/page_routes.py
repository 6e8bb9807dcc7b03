"""The page at /: its files, and the small routes that only it calls. It chats through the public API."""

import asyncio
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Request, Response

from foveal.runtime.threads import ThreadPool
from foveal.server.errors import Refusal, as_json
from foveal.server.gate import FILES_PATH, MARKDOWN_PATH
from foveal.server.page_markdown import markdown_tree
from foveal.server.service import Service

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data: blob:; media-src blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # so that a browser never mixes the files of two versions
}
_NOT_STORED = {"Cache-Control": "no-store"}

_markdown_thread = ThreadPool(1, "foveal-markdown")


def add_page(app: FastAPI, service: Service) -> None:
    folder = files(__package__).joinpath("page")
    contents = {each.name: each.read_bytes() for each in folder.iterdir() if _type_of(each.name)}

    @app.get("/")
    async def page() -> Response:
        return await page_file("index.html")

    @app.get(FILES_PATH + "{name}", include_in_schema=False)
    async def page_file(name: str) -> Response:
        if name not in contents:
            raise Refusal(f"The page has no file named {name:.100}.", 404)
        return Response(contents[name], headers=_HEADERS, media_type=_type_of(name))

    @app.get("/page/server", include_in_schema=False)
    async def server() -> Response:
        limits = {"context": service.plan.context, "max_body_bytes": service.settings.max_body_bytes}
        return as_json({"model": service.name, **limits}, headers=_NOT_STORED)

    @app.get("/page/progress/{progress_id}", include_in_schema=False)
    async def progress(request: Request, progress_id: str) -> Response:
        """A request that is still arriving, or that has ended, has no stage."""
        found = [each.progress for each in request.state.admitted if each.progress.id == progress_id]
        return as_json(found[0].report() if found else {"stage": None}, headers=_NOT_STORED)

    @app.post(MARKDOWN_PATH, include_in_schema=False)
    async def markdown(request: Request) -> Response:
        text = request.state.body.decode(errors="replace")
        return await asyncio.wrap_future(_markdown_thread.submit(lambda: as_json(markdown_tree(text))))


def _type_of(name: str) -> str | None:
    return _TYPES.get(PurePath(name).suffix)
