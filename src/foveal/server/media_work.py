"""Work on PDFs and videos before a request joins the engine's queue. Only a few files are read at once."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from foveal.cancellation import cancelled_when
from foveal.errors import MediaError
from foveal.media.pictures import Picture
from foveal.media.workers.limits import Limits, current_limits
from foveal.runtime.threads import ThreadPool

Result = TypeVar("Result")

FILES_AT_ONCE = 2  # so one bad file holds no other up
_MOST_KNOWN_PAGES = 4096
_FAILURE_KEPT_S = 60

_threads = ThreadPool(FILES_AT_ONCE, "foveal-media")
_rendered: dict[bytes, None] = {}  # the digests of pages that are known to render, oldest first
_failures: dict[tuple[bytes, str, Limits], tuple[float, str]] = {}  # until when, and the message
_failures_lock = threading.Lock()


async def in_media_thread(work: Callable[[], Result], held: ExitStack) -> Result:
    """Run `work`, which waits for a worker process. That process is killed if the request ends first."""
    ended = threading.Event()
    held.callback(ended.set)

    def run() -> Result:
        with cancelled_when(ended.is_set):
            return work()

    return await asyncio.wrap_future(_threads.submit(run))


async def check_renders(page: Picture, name: str, held: ExitStack) -> None:
    """Render a page now, so that one which runs into a limit holds up no other request's media later."""
    if page.digest in _rendered:
        return
    await in_media_thread(partial(_render, page, name), held)
    _rendered[page.digest] = None
    if len(_rendered) > _MOST_KNOWN_PAGES:
        del _rendered[next(iter(_rendered))]


def _render(page: Picture, name: str) -> None:
    """A page that has just failed fails at once, so a client's retries cannot keep the workers busy."""
    key = (page.digest, name, current_limits())
    with _failures_lock:
        while _failures and _failures[oldest := next(iter(_failures))][0] < time.monotonic():
            del _failures[oldest]
        if key in _failures:
            raise MediaError(_failures[key][1])
    try:
        page.decode().close()
    except MediaError as error:
        with _failures_lock:
            _failures.setdefault(key, (time.monotonic() + _FAILURE_KEPT_S, str(error)))
        raise
