"""A queued request's wait, during which its caller may hang up."""

from functools import partial

from spillgate.admission.request import Permit, Ticket
from spillgate.runtime.driver import Driver
from spillgate.runtime.pacer import Pacer
from spillgate.server.asgi.inbox import Inbox
from spillgate.server.asgi.types import Receive, Scope
from spillgate.server.http.headers import expects_continue
from spillgate.terms import Refusal


async def wait_for_turn(
    first: Ticket, driver: Driver, pacer: Pacer, scope: Scope, receive: Receive, inbox: Inbox | None = None
) -> tuple[Permit | Refusal | None, Inbox | None]:
    """The answer is None when the caller hung up. A permit may come with an inbox, to be read and closed."""
    answer: Permit | Ticket | Refusal | None = first
    try:
        while isinstance(ticket := answer, Ticket):
            if driver.gate.moves_quickly(ticket):
                await pacer.doze(ticket)
            if ticket.route is not None and driver.still_waiting(ticket):
                inbox = inbox or Inbox(receive)
                if not expects_continue(scope):  # reading would tell such a caller to send its body
                    inbox.listen(partial(driver.withdraw, ticket))
                await driver.wait(ticket)
                inbox.listen(None)
                if inbox.gone:
                    return None, None
            answer = (
                driver.offer(ticket.request, driver.clock(), again=True) if ticket.cleared else ticket.answer
            )
    finally:
        if inbox is not None and not isinstance(answer, Permit):
            inbox.close()
    assert not isinstance(answer, Ticket)
    return answer, inbox
