"""A task's wait for its turn. Every async adapter waits here, and adds only how to hear a hang-up.

What must stay true:

- Only the ticket decides the result. A permit is returned even if the caller has left, and must be released.
- A wait that is cancelled leaves neither a place in a queue nor a slot behind.
"""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from typing import Protocol

from spillgate.admission.lane import Permit, Ticket
from spillgate.admission.request import Request
from spillgate.admission.waiting import MOST_QUEUED_BYTES
from spillgate.runtime.driver import Driver
from spillgate.system import descriptors, spans
from spillgate.terms import Refusal


class CallerConnection(Protocol):
    """A waiting request's link to its caller. A server that cancels the task on a hang-up needs none."""

    def body_size(self) -> int:
        """The bytes of its body that will stay in memory while it waits."""

    def listen(self, on_gone: Callable[[], None] | None) -> None:
        """Call `on_gone` when the caller hangs up, or at once if it already has. None stops listening."""


async def admit(
    driver: Driver, request: Request, paced: bool, connection: CallerConnection | None = None
) -> Permit | Refusal | None:
    """Offer a request, and wait if it is queued. If `paced`, it is parked while the event loop is behind."""
    now = driver.clock()
    park = paced and driver.pacer(asyncio.get_running_loop()).must_park(request, now)
    answer = driver.offer(request, now, park)
    decided = await wait_for_turn(driver, answer, connection) if isinstance(answer, Ticket) else answer
    spans.note_decision(request, answer, decided, driver.clock)
    return decided


async def wait_for_turn(
    driver: Driver, ticket: Ticket, connection: CallerConnection | None = None
) -> Permit | Refusal | None:
    """The answer, or None if the ticket was withdrawn because its caller left.

    A request may wait twice: parked until the loop has caught up, and then in its own lane's queue.
    """
    loop = asyncio.get_running_loop()
    size = 0 if connection is None else connection.body_size()
    listening = False
    try:
        while True:
            is_quick = driver.moves_quickly(ticket)
            if connection is not None and not (ticket.brief or is_quick) and descriptors.are_running_out():
                driver.weigh(ticket, MOST_QUEUED_BYTES + 1)  # there is no room for its connection
            elif size:
                driver.weigh(ticket, size)
            # Listen early if there is a body: the request may run even after its caller has left, and servers
            # drop a body that is still unread at the hang-up.
            listening = listening or (size > 0 and not ticket.brief)
            if connection is not None and listening:
                connection.listen(partial(driver.caller_left, ticket))
            if is_quick:  # most such waits end before they need a timer or a listener
                driver.pacer(loop).wake_soon(ticket)
                await _news_of(ticket, loop)
            while (time_to_sleep := driver.time_to_sleep(ticket)) is not None:
                if connection is not None and not listening:
                    listening = True
                    connection.listen(partial(driver.caller_left, ticket))
                await _sleep(ticket, time_to_sleep, loop)
            if not ticket.cleared:
                return _answer_to(ticket)
            answer = driver.offer(ticket.request, driver.clock(), again=True)
            if not isinstance(answer, Ticket):
                return answer
            ticket = answer
    except BaseException:
        driver.withdraw(ticket)
        raise
    finally:
        if connection is not None and listening:
            connection.listen(None)


def _answer_to(ticket: Ticket) -> Permit | Refusal | None:
    """The ticket's answer. None if it was admitted and then withdrawn, which passes its slot on."""
    answer = ticket.answer
    return None if isinstance(answer, Permit) and answer.route is None else answer


async def _sleep(ticket: Ticket, seconds: float, loop: asyncio.AbstractEventLoop) -> None:
    """Sleep for `seconds`, or until the ticket's waiter is woken."""
    woken = _news_of(ticket, loop)
    timer = loop.call_later(seconds, _wake, woken, threading.get_ident())
    try:
        await woken
    finally:
        timer.cancel()


def _news_of(ticket: Ticket, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
    """Done when the ticket's waiter is woken, from any thread."""
    woken: asyncio.Future[None] = loop.create_future()
    ticket.wake = partial(_wake, woken, threading.get_ident())
    if ticket.route is None:
        _wake(woken, threading.get_ident())
    return woken


def _wake(woken: asyncio.Future[None], thread: int) -> None:
    try:
        if threading.get_ident() != thread:
            woken.get_loop().call_soon_threadsafe(_wake, woken, thread)
        elif not woken.done():
            woken.set_result(None)
    except RuntimeError:  # its loop has closed
        pass
