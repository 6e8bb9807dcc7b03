"""`foveal serve`."""

import asyncio
import ipaddress
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import uvicorn

from foveal.api.loading import load_model
from foveal.api.model import frontend_of
from foveal.api.settings import LoadSettings
from foveal.cli.exits import INTERRUPTED, exit_now, exit_soon
from foveal.errors import FovealError
from foveal.progress import log
from foveal.runtime.host import share_one_heap
from foveal.server.app import app_of
from foveal.server.settings import Settings
from foveal.server.shutdown import ending_politely


class _Server(uvicorn.Server):
    exit_code = 0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for each in sockets or ():
            host, port, *_ = each.getsockname()
            log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, lambda *_: exit_now(INTERRUPTED))  # a second Ctrl-C does not wait
        self.exit_code = INTERRUPTED if sig == signal.SIGINT else 0
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Finishing the open requests. Ctrl-C stops at once.")
        await super().shutdown(sockets)
        if cancelled := self.server_state.tasks:  # those that outlasted --drain-timeout tell their clients
            await asyncio.wait(cancelled, timeout=1)
        exit_soon(self.exit_code)  # a thread may still be in a long step that nobody waits for


def run_server(host: str, port: int, drain_timeout: int, loading: LoadSettings, settings: Settings) -> None:
    share_one_heap()
    with _bound(host, port) as listener:  # first, so that a port in use is reported before a long load
        if not settings.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning("Anyone who can reach %s can use this server. Consider --api-key.", host)
        with load_model(loading) as model:
            config = uvicorn.Config(
                ending_politely(app_of(frontend_of(model), settings)),
                log_level="warning",
                access_log=False,
                ws="none",
                timeout_graceful_shutdown=drain_timeout,
            )
            with _listening(host, port):  # another server may have begun meanwhile
                listener.listen()
            server = _Server(config)
            # These cover the moments before uvicorn sets its handlers, and after, when it repeats the signal.
            for each in (signal.SIGINT, signal.SIGTERM):
                signal.signal(each, server.handle_exit)
            server.run([listener])
    sys.exit(server.exit_code)


def _bound(host: str, port: int) -> socket.socket:
    """Not yet listening, so that callers are refused, and do not hang, while the model loads."""
    with _listening(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        if sys.platform != "win32":  # where it would let two servers share a port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


@contextmanager
def _listening(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise FovealError(f"Cannot listen on {host}:{port}: {reason}. Change --host or --port.") from error
