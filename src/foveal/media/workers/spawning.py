"""Starts a worker through loky, which unlike multiprocessing does not run the user's script again in it."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker as standard_tracker
from multiprocessing.process import BaseProcess

from loky.backend import resource_tracker as loky_tracker
from loky.backend.process import LokyProcess

from foveal.media.workers.child import serve
from foveal.media.workers.connections import Connection


class _Process(LokyProcess):  # type: ignore[misc]  # loky has no type annotations
    def __init__(self, connection: Connection) -> None:
        super().__init__(target=serve, args=(connection,), name="foveal-media", daemon=False)
        self._owner = os.getpid()

    def join(self, timeout: float | None = None) -> None:
        """Kill the worker first. multiprocessing joins each child at exit, even in a fork of its parent."""
        if os.getpid() == self._owner and self.exitcode is None:
            with suppress(PermissionError):  # on Windows, if it has just ended by itself
                os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            super().join(timeout)


def spawn() -> tuple[BaseProcess, Connection]:
    """Start a worker, and return it with its connection. Its `join` kills it. This is not thread-safe."""
    ours, theirs = multiprocessing.Pipe()
    with theirs, _children_allowed(), _safe_import_path(), _signals_blocked():
        process = _Process(theirs)
        process.start()
    return process, ours


@contextmanager
def _children_allowed() -> Iterator[None]:
    """Let a daemon process, such as a Pool's, start a worker. The worker exits when its parent does."""
    current = multiprocessing.current_process()
    daemon, current.daemon = current.daemon, False
    try:
        yield
    finally:
        current.daemon = daemon


@contextmanager
def _safe_import_path() -> Iterator[None]:
    """Stop the new interpreter from importing from the current directory, where the user's files are."""
    with ExitStack() as stack:
        if not os.environ.get("PYTHONSAFEPATH"):
            os.environ["PYTHONSAFEPATH"] = "1"
            stack.callback(os.environ.pop, "PYTHONSAFEPATH")
        yield


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """A worker inherits the mask, so Ctrl-C cannot make it print a traceback while it starts."""
    if sys.platform == "win32":
        yield
        return
    for tracker in (loky_tracker, standard_tracker):  # loky needs both, and starting one clears the mask
        tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
