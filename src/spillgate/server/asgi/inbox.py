"""Reads ahead of the app, to hear a caller hang up, and replays what it read."""

import asyncio
from collections import deque
from collections.abc import Callable

from spillgate.server.asgi.types import Message, Receive

READ_AHEAD = 64 * 1024  # bytes
MESSAGE_COST = 256  # bytes charged for each message, so that empty ones are bounded too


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
