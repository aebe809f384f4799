"""Runs the pacing policy on one asyncio loop. Once the loop is quiet, nothing here runs."""

import asyncio
from collections import deque

from spillgate.admission.lane import BRIEF
from spillgate.admission.pacing import Pacing
from spillgate.admission.request import Permit, Request, Ticket
from spillgate.runtime.driver import Driver
from spillgate.terms import Refusal


class Pacer:
    def __init__(self, driver: Driver, loop: asyncio.AbstractEventLoop) -> None:
        self._driver = driver
        self._loop = loop
        self._lane = driver.gate.parking.lane
        self._pacing = Pacing()
        self._dozing: deque[Ticket] = deque()
        self._batch_began = self._last_turn = 0.0

    def must_park(self, now: float) -> bool:
        if not self._pacing.watching:
            self._last_turn = now
            self._loop.call_soon(self._turn)
        return self._pacing.must_park(now, self._lane.queue.size)

    async def doze(self, ticket: Ticket) -> None:
        """Wait for news of a ticket, but only briefly. All who doze share one timer."""
        if not self._dozing:
            self._loop.call_later(BRIEF / 2, self._rouse)
        self._dozing.append(ticket)
        try:
            await self._driver.alarm(ticket, self._loop)
        except BaseException:
            self._driver.withdraw(ticket)
            raise

    def _rouse(self) -> None:
        dozing, now = self._dozing, self._driver.clock()
        while dozing and (dozing[0].route is None or now - dozing[0].since >= BRIEF):
            if (ticket := dozing.popleft()).route is not None and ticket.wake is not None:
                ticket.wake()
        if dozing:
            self._loop.call_later(BRIEF / 2, self._rouse)

    def _turn(self) -> None:
        driver, pacing = self._driver, self._pacing
        now = driver.clock()
        if (recorder := driver.gate.recorder) is not None:
            recorder.longest_turn = max(recorder.longest_turn, now - self._last_turn)
        self._last_turn = now
        if count := pacing.turn(now, self._lane.queue.size, driver.gate.tally.refusing(now)):
            # The loop runs callbacks in order, so only the requests woken here run between these two.
            self._loop.call_soon(self._before_batch)
            started = driver.call(driver.gate.parking.clear, count, pacing.cost, pacing.cycle, pacing.roomy)
            self._loop.call_soon(self._after_batch, started)
        elif pacing.watching:
            self._loop.call_soon(self._turn)

    def _before_batch(self) -> None:
        self._batch_began = self._driver.clock()

    def _after_batch(self, started: int) -> None:
        now = self._driver.clock()
        self._pacing.note_batch(started, now - self._batch_began, now)
        self._loop.call_soon(self._turn)


def pacer_for(driver: Driver, loop: asyncio.AbstractEventLoop) -> Pacer:
    """All adapters of one shedder share a loop's pacer."""
    if loop not in driver.pacers:
        driver.pacers = {known: pacer for known, pacer in driver.pacers.items() if not known.is_closed()}
    pacer: Pacer = driver.pacers.get(loop) or driver.pacers.setdefault(loop, Pacer(driver, loop))
    return pacer


async def admit_paced(driver: Driver, request: Request) -> Permit | Refusal | None:
    """For a server that cancels the task of a caller who has left."""
    now, pacer = driver.clock(), pacer_for(driver, asyncio.get_running_loop())
    answer: Permit | Ticket | Refusal | None = driver.offer(
        request, now, driver.paced and pacer.must_park(now)
    )
    while isinstance(ticket := answer, Ticket):
        if driver.gate.moves_quickly(ticket):
            await pacer.doze(ticket)
        if ticket.route is not None:
            await driver.wait(ticket)
        answer = driver.offer(request, driver.clock(), again=True) if ticket.cleared else ticket.answer
    assert not isinstance(answer, Ticket)
    return answer
