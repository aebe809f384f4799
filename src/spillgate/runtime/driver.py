"""The gate, made safe to use from any thread or event loop: the clock, the lock and the waiting.

Adapters call this. No loop is remembered, so a driver may be made before a fork.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, ClassVar, TypeVar

from spillgate.admission.events import Event, LimitChanged, SheddingStarted
from spillgate.admission.gate import Gate
from spillgate.admission.policy import Policy
from spillgate.admission.request import Permit, Request, Ticket
from spillgate.admission.tenancy.plans import CPU_SECONDS
from spillgate.runtime.chance import chance
from spillgate.runtime.cpu import Meter
from spillgate.runtime.link import Link, Store
from spillgate.runtime.log import Hook
from spillgate.runtime.options import Options
from spillgate.terms import Refusal

T = TypeVar("T")

PRESSURE_INTERVAL = 0.1  # seconds between calls of the pressure function
MOST_CHANGES = 200
SHORTEST_NAP = 0.001  # timers are no finer


class Driver:
    forced_everywhere: ClassVar[Refusal | None] = None

    def __init__(
        self,
        options: Options,
        clock: Callable[[], float],
        pressure: Callable[[], float] | None,
        sink: Callable[[Event], None],
        store: Store | None,
        meter: Meter,
    ) -> None:
        self.gate = Gate(policy := options.policy(), chance)
        self.clock = clock
        self.forced: Refusal | None = None
        self.malformed_headers = 0
        # Re-entrant, because the garbage collector may close a generator that holds a permit at any moment.
        self.lock = threading.RLock()
        self.pacers: dict[asyncio.AbstractEventLoop, Any] = {}
        self.limit_changes: deque[tuple[float, LimitChanged]] = deque(maxlen=MOST_CHANGES)
        self._meter = meter
        self._note(options, policy)
        self.link = None if store is None else Link(store, self.gate.open_books().quotas, self.lock, clock)
        self._sink = sink
        self._pressure = pressure and Hook("pressure", lambda: float(pressure()), 0.0)
        self._pressure_due = -inf

    def _note(self, options: Options, policy: Policy) -> None:
        """What adapters read for every request."""
        self.off, self.enforcing = options.mode == "off", options.mode == "enforce"
        self.paced = self.enforcing and policy.max_wait != 0
        self.meter = self._meter if policy.meters_cpu else None

    def follow(self, options: Options) -> None:
        policy = options.policy()
        with self.lock:
            self.gate.follow(policy, self.clock())
            self._note(options, policy)
        self._deliver()

    def offer(
        self, request: Request, now: float, park: bool = False, again: bool = False
    ) -> Permit | Ticket | Refusal:
        if forced := self.forced or Driver.forced_everywhere:
            return forced
        gate = self.gate
        if self._pressure is not None and now >= self._pressure_due:
            self._pressure_due = now + PRESSURE_INTERVAL
            gate.pressure = self._pressure()
        with self.lock:
            if self.link is not None and not self.link.chore.running:
                self.link.chore.start()
            answer = gate.offer(request, now, park, again)
        if gate.outbox:
            self._deliver()
        return answer

    def charge(self, permit: Permit, resource: str, amount: float) -> None:
        if not permit.excused:
            with self.lock:
                self.gate.charge(permit, resource, amount, self.clock())

    def release(self, permit: Permit) -> None:
        if self.meter is not None:
            self.meter.settle(partial(self.charge, permit, CPU_SECONDS))
        with self.lock:
            self.gate.release(permit, self.clock())
        if self.gate.outbox:
            self._deliver()

    def call(self, step: Callable[..., T], *args: object) -> T:
        """Run one of the gate's other steps, whose last argument is the time."""
        with self.lock:
            result = step(*args, self.clock())
        self._deliver()
        return result

    def withdraw(self, ticket: Ticket) -> None:
        self.call(self.gate.withdraw, ticket)
        if ticket.wake is not None:
            ticket.wake()

    def alarm(self, ticket: Ticket, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        """Done when there is news of the ticket, from any thread. Call it on the loop's own."""
        woken: asyncio.Future[None] = loop.create_future()
        ticket.wake = partial(_wake, woken, threading.get_ident())
        if ticket.route is None:
            woken.set_result(None)
        return woken

    async def wait(self, ticket: Ticket) -> Permit | Refusal | None:
        """The ticket's answer; None if it was withdrawn or cleared."""
        loop = asyncio.get_running_loop()
        try:
            while True:
                woken = self.alarm(ticket, loop)
                if (nap := self.nap(ticket)) is None:
                    return ticket.answer
                timer = loop.call_later(nap, _wake, woken, threading.get_ident())
                try:
                    await woken
                finally:
                    timer.cancel()
                if ticket.route is None:
                    return ticket.answer
        except BaseException:
            self.withdraw(ticket)
            raise

    def block(self, ticket: Ticket) -> Permit | Refusal:
        """The same for a thread."""
        woken = threading.Event()
        ticket.wake = woken.set
        try:
            while (nap := self.nap(ticket)) is not None:
                woken.wait(nap)
                woken.clear()
        except BaseException:
            self.withdraw(ticket)
            raise
        assert ticket.answer is not None  # only its waiter can withdraw it
        return ticket.answer

    def still_waiting(self, ticket: Ticket) -> bool:
        return self.nap(ticket) is not None

    def nap(self, ticket: Ticket) -> float | None:
        """How long to sleep; None when the ticket has left its queue."""
        with self.lock:
            now = self.clock()
            self.gate.expire(ticket, now)
            nap = None if ticket.route is None else max(self.gate.next_look(ticket, now) - now, SHORTEST_NAP)
        self._deliver()
        return nap

    def _deliver(self) -> None:
        outbox = self.gate.outbox
        if not outbox:
            return
        with self.lock:
            items = outbox.copy()
            outbox.clear()
        for item in items:
            if not isinstance(item, Ticket):
                if isinstance(item, LimitChanged):
                    self.limit_changes.append((self.clock(), item))
                self._sink(item)
                if isinstance(item, SheddingStarted):
                    self._watch_spell()
            elif item.wake is not None:
                item.wake()

    def _watch_spell(self) -> None:
        """Report the end of shedding even if no request follows. Without a loop, the next request does."""
        self.call(self.gate.tick)
        if (left := self.gate.tally.spell_ends - self.clock()) < inf:
            with suppress(RuntimeError):
                asyncio.get_running_loop().call_later(max(left, SHORTEST_NAP), self._watch_spell)


def _wake(woken: asyncio.Future[None], thread: int) -> None:
    try:
        if threading.get_ident() != thread:
            woken.get_loop().call_soon_threadsafe(_wake, woken, thread)
        elif not woken.done():
            woken.set_result(None)
    except RuntimeError:  # its loop has closed
        pass
