"""uvicorn's own protocol classes on connections without sockets, so that a test can choose the time."""

import asyncio
import re

from uvicorn import Config
from uvicorn.server import ServerState

from tests.support.virtual import settle


class Wire(asyncio.Transport):
    """One connection, as its caller sees it."""

    def __init__(self, protocol):
        super().__init__({"peername": ("127.0.0.1", 50000), "sockname": ("127.0.0.1", 8000)})
        self.received = b""
        self.closed = self.paused = False
        self.answered_at = None
        self.protocol = protocol
        protocol.connection_made(self)

    def push(self, data):
        if not self.closed:
            self.protocol.data_received(data)

    async def send(self, data):
        self.push(data)
        await settle()
        return self

    @property
    def statuses(self):
        return [int(each) for each in re.findall(rb"HTTP/1.1 (\d+)", self.received)]

    def write(self, data):
        if not self.closed:
            self.received += data
            self.answered_at = asyncio.get_running_loop().time()

    def close(self):
        if not self.closed:
            self.closed = True
            asyncio.get_running_loop().call_soon(self.protocol.connection_lost, None)

    def is_closing(self):
        return self.closed

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False


class Site:
    """A server. `tasks.made` counts the requests for which it made a task."""

    def __init__(self, app, http, **options):
        self.config = Config(app, http=http, log_config=None, lifespan="off", ws="none", **options)
        self.config.load()
        self.state = ServerState()
        self.state.default_headers = [(b"server", b"uvicorn")]
        self.state.tasks = self.tasks = _Counted()

    def connect(self):
        protocol = self.config.http_protocol_class(config=self.config, server_state=self.state, app_state={})
        return Wire(protocol)

    async def get(self, path="/", **headers):
        return await self.connect().send(request(path, headers=headers))


class _Counted(set):
    made = 0

    def add(self, task):
        self.made += 1
        super().add(task)


def request(path="/", method="GET", headers=None, body=b"", version="1.1"):
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in (headers or {}).items()]
    lines += [f"Content-Length: {len(body)}\r\n"] if body else []
    return f"{method} {path} HTTP/{version}\r\nHost: x\r\n{''.join(lines)}\r\n".encode() + body
