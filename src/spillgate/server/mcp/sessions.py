"""The requests of stateful sessions, whose work is not tied to their HTTP requests.

Such a request is cancelled by a message of its own, which may overtake it in our queue. And its tool runs on
when its caller only disconnects, so it must keep its slot until the answer.
"""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from spillgate.server.asgi.answers import send_answer
from spillgate.server.asgi.inbox import peek
from spillgate.server.asgi.types import App, Message, Receive, Scope, Send
from spillgate.wire.mcp import LARGEST_BODY, RequestId, cancelled_error, read_envelope

LONGEST_UNHEARD = 300.0  # seconds that a slot is kept for a tool whose caller has gone
MOST_CANCELS = 100  # cancellations remembered for one open request

_OPEN = "spillgate.mcp.open"


class OpenRequest:
    def __init__(self, request_id: RequestId | None) -> None:
        self.id = request_id  # None until it is admitted, if it comes at the end of a long body
        self.cancels: deque[RequestId] = deque(maxlen=MOST_CANCELS)  # cancelled ids that may be this one's
        self.unanswerable = asyncio.Event()  # no answer will come on its own connection


class Sessions:
    """An ASGI layer that drops cancelled requests, and hides a disconnect until the tool has answered."""

    def __init__(self, app: App) -> None:
        self.app = app
        self._open: dict[bytes, set[OpenRequest]] = {}  # by session, while they wait or run

    @contextmanager
    def following(self, session: bytes, request_id: RequestId | None, scope: Scope) -> Iterator[None]:
        request = scope[_OPEN] = OpenRequest(request_id)
        requests = self._open.setdefault(session, set())
        requests.add(request)
        try:
            yield
        finally:
            requests.discard(request)
            if not requests:
                del self._open[session]

    def cancel(self, session: bytes, request_id: RequestId) -> None:
        for request in self._open.get(session, ()):
            if request.id in (request_id, None):
                request.cancels.append(request_id)
            if request.id == request_id:
                request.unanswerable.set()

    def note_resumption(self, session: bytes) -> None:
        """The caller is back on another connection, which gets the answers."""
        for request in self._open.get(session, ()):
            request.unanswerable.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (request := scope.get(_OPEN)) is None:
            return await self.app(scope, receive, send)
        if request.id is None:
            body, _, receive = await peek(receive, LARGEST_BODY)
            request.id = read_envelope(body).id
        if request.id is not None and request.id in request.cancels:
            body = cancelled_error(request.id)
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
            return await send_answer(scope, send, 200, headers, body)
        body_read = False

        async def receive_once_answered() -> Message:
            nonlocal body_read
            message = await receive()
            if message["type"] == "http.disconnect" and body_read:
                with suppress(TimeoutError):
                    await asyncio.wait_for(request.unanswerable.wait(), LONGEST_UNHEARD)
            body_read |= not message.get("more_body")
            return message

        async def send_if_heard(message: Message) -> None:
            with suppress(OSError):  # some servers raise it once the caller has gone
                await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                request.unanswerable.set()

        return await self.app(scope, receive_once_answered, send_if_heard)
