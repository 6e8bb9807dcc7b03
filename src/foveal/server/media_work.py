"""Work on PDFs and videos before a request joins the engine's queue. Only a few files are read at once."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from foveal.cancellation import cancelled_when
from foveal.media.pictures import Picture
from foveal.runtime.threads import ThreadPool

Result = TypeVar("Result")

FILES_AT_ONCE = 2  # so one bad file holds no other up
_MOST_KNOWN_PAGES = 4096

_threads = ThreadPool(FILES_AT_ONCE, "foveal-media")
_rendered: dict[bytes, None] = {}  # the digests of pages that are known to render, oldest first


async def in_turn(work: Callable[[], Result], held: ExitStack) -> Result:
    """Run `work`, which waits for a worker process. That process is killed if the request ends first."""
    ended = threading.Event()
    held.callback(ended.set)

    def run() -> Result:
        with cancelled_when(ended.is_set):
            return work()

    return await asyncio.wrap_future(_threads.submit(run))


async def check_renders(page: Picture, held: ExitStack) -> None:
    """The engine reads one prompt at a time, so all would wait while a page ran into its limit there."""
    if page.digest not in _rendered:
        await in_turn(lambda: page.decode().close(), held)
        _rendered[page.digest] = None
        if len(_rendered) > _MOST_KNOWN_PAGES:
            del _rendered[next(iter(_rendered))]
