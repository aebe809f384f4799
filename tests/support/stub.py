"""A loopback server that answers each request with the bytes that a test chooses."""

import socketserver
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.client import parse_headers


def answer(status=200, headers=""):
    return f"HTTP/1.1 {status} X\r\n{headers}Content-Length: 2\r\n\r\nok".encode()


class Last(bytes):
    """An answer after which the server closes the connection."""


@dataclass
class Seen:
    method: str
    path: str
    headers: Message
    body: bytes
    connection: int  # the caller's port
    earlier: int  # requests on that connection before this one


@dataclass
class Stub:
    url: str = ""
    seen: list = field(default_factory=list)
    hang_ups: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256


@contextmanager
def stub_server(reply=lambda request: answer(), tls=None):
    stub = Stub()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            earlier = 0
            with suppress(OSError):
                while line := self.rfile.readline():
                    method, path, _ = line.decode().split()
                    headers = parse_headers(self.rfile)
                    body = self.rfile.read(int(headers.get("Content-Length", 0)))
                    request = Seen(method, path, headers, body, self.client_address[1], earlier)
                    stub.seen.append(request)
                    self.wfile.write(data := reply(request))
                    earlier += 1
                    if isinstance(data, Last):
                        return
            if earlier:
                stub.hang_ups.release()

    with _Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        stub.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield stub
        finally:
            server.shutdown()
