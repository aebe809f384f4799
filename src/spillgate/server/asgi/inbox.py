"""Reads ahead of the app, to hear a caller hang up while queued or running, and replays what it read."""

import asyncio
from collections import deque
from collections.abc import Callable

from spillgate.admission.lane import Permit, Ticket
from spillgate.runtime.driver import Driver
from spillgate.runtime.waiting import wait_for_turn
from spillgate.server.asgi.types import Message, Receive, Scope
from spillgate.server.http.headers import body_length, expects_continue
from spillgate.terms import Refusal

READ_AHEAD = 64 * 1024  # bytes of a body, past which no more is read ahead of the app
MESSAGE_COST = 256  # bytes charged for each message, so that empty ones are bounded too

# uvicorn stops reading a body once it holds over 64 KiB of it, and the last read may have brought 256 KiB.
SERVER_BUFFER = (64 + 256) * 1024
# We read a body of unknown length ahead. Our last read may take a full buffer, which the server then refills.
MOST_BUFFERED = READ_AHEAD + 2 * SERVER_BUFFER


class Inbox:
    def __init__(self, receive: Receive) -> None:
        self.gone = False
        self._receive = receive
        self._on_gone: Callable[[], None] | None = None
        self._held: deque[Message | Exception] = deque()
        self._size = 0
        self._ends = 0  # messages with no more body to come; the second can only be the disconnect
        self._reader: asyncio.Task[None] | None = None
        self._arrived = asyncio.Event()

    def listen(self, on_gone: Callable[[], None] | None) -> None:
        """Call `on_gone` when the caller hangs up, or at once if it already has.

        None stops reading ahead. A read under way is left to finish, as cancelling could lose its data.
        """
        self._on_gone = on_gone
        if self.gone and on_gone is not None:
            on_gone()
        self._start_reading()

    def _start_reading(self) -> None:
        if self._reader is None and self._may_read():
            self._reader = asyncio.create_task(self._read_ahead())

    def close(self) -> None:
        self._on_gone = None
        if self._reader is not None:
            self._reader.cancel()

    def _may_read(self) -> bool:
        return self._on_gone is not None and self._size < READ_AHEAD and self._ends < 2

    async def _read_ahead(self) -> None:
        try:
            while self._may_read():
                message = await self._receive()
                self._held.append(message)
                self._size += _cost(message)
                self._note(message)
                self._arrived.set()
        except Exception as error:
            self._held.append(error)
            self._ends = 2
        finally:
            self._reader = None
            self._arrived.set()

    def _note(self, message: Message) -> None:
        self._ends += not message.get("more_body")
        if message["type"] == "http.disconnect":
            self.gone, self._ends = True, 2
            if self._on_gone is not None:
                self._on_gone()

    async def receive(self) -> Message:
        while self._reader is not None and not self._held:
            self._arrived.clear()
            await self._arrived.wait()
        if not self._held:
            message = await self._receive()
            self._note(message)
        elif isinstance(held := self._held.popleft(), Exception):
            raise held
        else:
            message = held
            self._size -= _cost(message)
        self._start_reading()
        return message


def _cost(message: Message) -> int:
    return MESSAGE_COST + len(message.get("body", b""))


async def peek(receive: Receive, limit: int) -> tuple[bytes, bool, Receive]:
    """The body, up to about the limit; whether that is all of it; and a `receive` that starts over."""
    held: deque[Message] = deque()
    size, more = 0, True
    while more and size <= limit:
        held.append(message := await receive())
        size, more = size + _cost(message), message.get("more_body", False)
    whole = not more and held[-1]["type"] == "http.request"

    async def replay() -> Message:
        return held.popleft() if held else await receive()

    return b"".join(each.get("body", b"") for each in held), whole, replay


async def wait_in_queue(
    driver: Driver, ticket: Ticket, scope: Scope, receive: Receive
) -> tuple[Permit | Refusal | None, Inbox | None]:
    """Wait for a ticket's answer, which is None if the caller leaves.

    A permit may come with an inbox, which the app must read through and which must be closed.
    """
    connection, answer = _Connection(scope, receive), None
    try:
        answer = await wait_for_turn(driver, ticket, connection)
    finally:
        if connection.inbox is not None and not isinstance(answer, Permit):
            connection.inbox.close()
    return answer, connection.inbox


class _Connection:
    __slots__ = ("_length", "_receive", "_scope", "inbox")

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.inbox: Inbox | None = None
        self._scope = scope
        self._receive = receive
        self._length = body_length(scope)

    def body_size(self) -> int:
        return MOST_BUFFERED if self._length is None else min(self._length, SERVER_BUFFER)

    def listen(self, on_gone: Callable[[], None] | None) -> None:
        if self.inbox is None and may_read_ahead(self._scope):
            self.inbox = Inbox(self._receive)
        if self.inbox is not None:
            self.inbox.listen(on_gone)


def may_read_ahead(scope: Scope) -> bool:
    """Whether to read ahead of the app, which is the only way to hear a hang-up.

    A hang-up comes after the body, so reading part of a long body would only fill memory. And reading would
    tell a caller that expects `100 Continue` to send its body.
    """
    return (body_length(scope) or 0) <= READ_AHEAD and not expects_continue(scope)
