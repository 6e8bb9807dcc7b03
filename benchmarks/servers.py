"""Starts a server on a free port of this machine."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx


@contextmanager
def started(*command: object) -> Iterator[tuple[httpx.Client, int]]:
    """Gives a client, and the process's id."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
    with subprocess.Popen([*map(str, command), "--port", str(port)], stdout=sys.stderr) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get("/health").is_success:
                        yield http, server.pid
                        return
                time.sleep(0.1)
            sys.exit(f"{command[0]} did not start.")
        finally:
            server.terminate()
