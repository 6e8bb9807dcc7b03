"""A worker's main loop. It runs one task at a time, and computes an item only when it is asked for one."""

import os
import signal
import threading
from collections.abc import Generator
from contextlib import suppress
from importlib import import_module
from queue import SimpleQueue
from typing import Any

from foveal.errors import FovealError
from foveal.media.workers.connections import Connection
from foveal.media.workers.messages import Preload, Reply, Task, receive, send
from foveal.notices import collected_warnings

_connection: Connection | None = None


def serve(connection: Connection) -> None:
    global _connection
    _connection = connection
    # Ignore these signals. They also reach the main process, which may want to finish its requests first.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # The main process reports warnings and crashes. A worker must not hold its output pipes open.
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    requests: SimpleQueue[Task | Preload | str] = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()
    items: Generator[Any] | None = None
    while True:
        request = requests.get()
        if isinstance(request, Preload):
            with suppress(Exception):  # the task will meet the same error, and report it
                import_module(f"{__package__}.{request.module}")
            continue
        if isinstance(request, Task):
            items = _run(request)
        assert items is not None
        if request == "close":
            items.close()
        del request  # it may hold a whole file
        send(connection, _next_reply(items))


def report_progress() -> None:
    """Restart the time limit, because the task has got through another part of a long file."""
    if _connection is not None:
        send(_connection, Reply("progress"))


def _listen(connection: Connection, requests: "SimpleQueue[Task | Preload | str]") -> None:
    """Ends the worker when the main process has gone, even in the middle of a task."""
    try:
        while True:
            requests.put(receive(connection))
    finally:
        os._exit(0)


def _run(task: Task) -> Generator[Any]:
    module, function = task.function.split(".")
    yield from getattr(import_module(f"{__package__}.{module}"), function)(*task.arguments)


def _next_reply(items: Generator[Any]) -> Reply:
    with collected_warnings() as warnings:
        try:
            reply = Reply("item", next(items))
        except StopIteration:
            reply = Reply("end")
        except FovealError as error:
            reply = Reply("error", error)
        except Exception as error:  # a library's own exception may not unpickle without that library
            reply = Reply("error", f"{type(error).__name__}: {error}")
    return reply._replace(warnings=tuple(warnings))
