"""A queued ASGI request's connection: what its body costs in memory, and how to hear its caller hang up."""

from collections.abc import Callable

from spillgate.admission.lane import Permit, Ticket
from spillgate.runtime.driver import Driver
from spillgate.runtime.waiting import wait_for_turn
from spillgate.server.asgi.inbox import READ_AHEAD, Inbox
from spillgate.server.asgi.types import Receive, Scope
from spillgate.server.http.headers import body_length, expects_continue
from spillgate.terms import Refusal

# uvicorn stops reading a body once it holds over 64 KiB of it, and the last read may have brought 256 KiB.
SERVER_BUFFER = (64 + 256) * 1024
# We read a body of unknown length ahead. Our last read may take a full buffer, which the server then refills.
MOST_BUFFERED = READ_AHEAD + 2 * SERVER_BUFFER


async def wait_in_queue(
    driver: Driver, ticket: Ticket, scope: Scope, receive: Receive
) -> tuple[Permit | Refusal | None, Inbox | None]:
    """A permit may come with an inbox, which the app must read through and which must be closed."""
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
        if self.inbox is None and self._may_read_ahead():
            self.inbox = Inbox(self._receive)
        if self.inbox is not None:
            self.inbox.listen(on_gone)

    def _may_read_ahead(self) -> bool:
        """A hang-up comes after the body, so reading part of a long one would only hold more of it in memory.

        And reading would tell a caller that expects `100 Continue` to send its body.
        """
        return (self._length is None or self._length <= READ_AHEAD) and not expects_continue(self._scope)
