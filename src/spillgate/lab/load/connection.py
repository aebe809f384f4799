"""One HTTP/1.1 connection of the load generator, carrying one request at a time."""

import asyncio
from dataclasses import dataclass
from typing import Protocol, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from spillgate.lab.behaviour import Course
from spillgate.lab.plan import MAX_BODY
from spillgate.terms import Criticality

_KEPT = {b"spillgate-refused", b"spillgate-attempt-id", b"retry-after", b"retry-after-ms", b"x-should-retry"}


@dataclass(slots=True)
class PendingRequest:
    """A request whose scheduled time has come. It is `settled` once it has ended, in whatever way."""

    at: float
    tier: Criticality | None
    settled: bool = False
    # What to close or cancel when the caller hangs up: the connection that carries the request, the task that
    # is connecting for it, or the timer of its next attempt.
    sender: "Connection | asyncio.Task[None] | asyncio.Handle | None" = None
    plain: bytes = b""  # the request without the headers that our own client adds to each attempt
    request: bytes = b""  # the bytes of the current attempt
    attempts: int = 0
    attempt_id: str | None = None
    body: bytearray | None = None  # the answer's body, kept only if the stream has a `judge`
    course: Course | None = None  # None for a caller that never retries


class Owner(Protocol):
    """The callbacks by which a connection tells its pool what has happened."""

    def answered(self, call: PendingRequest, status: int, headers: dict[str, str]) -> None: ...
    def failed(self, call: PendingRequest, cause: str) -> None: ...
    def cut_off(self, call: PendingRequest, was_idle: bool) -> None: ...
    def freed(self, connection: "Connection") -> None: ...
    def closed(self, connection: "Connection") -> None: ...


class Connection(asyncio.Protocol):
    """Sends a request, and parses the status and headers of its answer.

    The `on_*` methods are httptools' callbacks. There is no `on_body`, so httptools skips the body without a
    call into Python.
    """

    _transport: asyncio.Transport

    def __init__(self, owner: Owner, *, head: bool) -> None:
        self._owner = owner
        self._head = head
        self._parser: HttpResponseParser | None = None
        self._call: PendingRequest | None = None
        self._status = 0
        self._headers: dict[str, str] = {}
        self._was_idle = self._heard = self._framed = False
        self._complete = self._reusable = False
        self.open = False

    def send(self, call: PendingRequest, *, was_idle: bool) -> None:
        call.sender = self
        self._call, self._was_idle, self._status = call, was_idle, 0
        self._heard = self._framed = self._complete = False
        self._headers = {}
        # An answer to HEAD has no body, but the parser would wait for one. So use a new parser.
        if self._parser is None or self._head:
            self._parser = HttpResponseParser(self)
        self._transport.write(call.request)

    def close(self) -> None:
        self._call = self._parser = None
        if self.open:
            self.open = False
            self._transport.abort()
            self._owner.closed(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.open = True

    def data_received(self, data: bytes) -> None:
        call, parser = self._call, self._parser
        if call is None or parser is None:  # data that we did not ask for, such as a 408 when idle
            self.close()
            return
        self._heard = True
        try:
            parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self._reusable = False
            if not self._complete:
                self.close()
                self._owner.failed(call, "the answer was not HTTP/1.1")
                return
        if self._complete:
            self._call = None
            self._owner.answered(call, self._status, self._headers)
            if self._reusable:
                self._owner.freed(self)
            else:
                self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        call = self._call
        self.close()
        if call is None:
            return
        # With neither Content-Length nor Transfer-Encoding, a clean close marks the end of the body.
        if self._status >= 200 and not self._framed and exc is None:
            self._owner.answered(call, self._status, self._headers)
        else:
            self._owner.cut_off(call, self._was_idle and not self._heard)

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in _KEPT:
            self._headers[name.decode()] = value.decode("latin-1")
        elif name in (b"content-length", b"transfer-encoding"):
            self._framed = True

    def on_headers_complete(self) -> None:
        if self._parser is not None and not self._complete:
            self._status = self._parser.get_status_code()
            self._reusable = self._parser.should_keep_alive()
            if self._head:
                self.on_message_complete()

    def on_message_complete(self) -> None:
        self._complete = self._status >= 200  # a 1xx is followed by the real answer


class ReadingConnection(Connection):
    """Also keeps the answer's body, up to a bound."""

    def send(self, call: PendingRequest, *, was_idle: bool) -> None:
        call.body = bytearray()
        super().send(call, was_idle=was_idle)

    def on_body(self, body: bytes) -> None:
        if self._call is not None and self._call.body is not None and len(self._call.body) < MAX_BODY:
            self._call.body += body
