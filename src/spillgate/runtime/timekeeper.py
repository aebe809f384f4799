"""Waits for many tickets on one thread, for a server that has no thread to spare for each."""

import threading
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from time import monotonic

from spillgate.admission.lane import Ticket
from spillgate.runtime.driver import Driver


class Timekeeper:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._due: list[tuple[float, int, Ticket]] = []
        self._numbers = count()
        self._changed = threading.Condition()
        self._running = False

    def wait(self, ticket: Ticket, then: Callable[[], None]) -> None:
        """`then` is called once, on whichever thread learns that the ticket has left its queue."""
        first = threading.Lock()

        def wake() -> None:
            if ticket.route is None and first.acquire(blocking=False):
                then()

        ticket.wake = wake
        self._look(ticket)

    def _look(self, ticket: Ticket) -> None:
        if (nap := self._driver.nap(ticket)) is None:
            assert ticket.wake is not None
            return ticket.wake()
        with self._changed:
            heappush(self._due, (monotonic() + nap, next(self._numbers), ticket))
            self._changed.notify()
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="spillgate-queue", daemon=True).start()
        return None

    def _run(self) -> None:
        while True:
            with self._changed:
                while self._due and (left := self._due[0][0] - monotonic()) > 0 and self._due[0][2].route:
                    self._changed.wait(left)
                if not self._due:
                    self._running = False
                    return
                ticket = heappop(self._due)[2]
            self._look(ticket)
