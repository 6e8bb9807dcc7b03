"""A proxy on the loopback that relays bytes to a test's server, and that can fail as real ones do."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

_PAGE = b"<html><h1>502 Bad Gateway</h1></html>"
_BAD_GATEWAY = (
    b"HTTP/1.1 502 Bad Gateway\r\nContent-Type: text/html\r\nConnection: close\r\n"
    b"Content-Length: %d\r\n\r\n%s" % (len(_PAGE), _PAGE)
)


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        proxy.clients.append(client)
        with suppress(OSError), socket.create_connection(proxy.upstream) as server:
            while True:
                for source in select.select([client, server], [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    if source is client and proxy.fails and data.startswith(proxy.fails):
                        client.sendall(_BAD_GATEWAY)
                        while client.recv(1 << 16):  # closing with unread bytes would reset the connection
                            pass
                        return
                    (server if source is client else client).sendall(data)


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = ("127.0.0.1", int(url.rpartition(":")[2]))
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.fails = ()  # requests that start with one of these get a 502
        self.clients = []

    def cut(self):
        """End every open connection, as the death of the server does."""
        while self.clients:
            with suppress(OSError):
                self.clients.pop().shutdown(socket.SHUT_RDWR)


@contextmanager
def proxy_to(url):
    with Proxy(url) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            proxy.cut()
