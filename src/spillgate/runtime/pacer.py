"""Runs the pacing policy on one asyncio loop. Once the loop is quiet, nothing here runs."""

import asyncio

from spillgate.admission.pacing import Pacing
from spillgate.runtime.driver import Driver


class Pacer:
    def __init__(self, driver: Driver, loop: asyncio.AbstractEventLoop) -> None:
        self._driver = driver
        self._loop = loop
        self._lane = driver.gate.parking.lane
        self._pacing = Pacing()
        self._batch_began = 0.0

    def must_park(self, now: float) -> bool:
        if not self._pacing.watching:
            self._loop.call_soon(self._turn)
        return self._pacing.must_park(now, self._lane.queue.size, self._lane.mood.strict_below > 0)

    def _turn(self) -> None:
        driver, pacing = self._driver, self._pacing
        if count := pacing.turn(driver.clock(), self._lane.queue.size):
            # The loop runs callbacks in order, so only the requests woken here run between these two.
            self._loop.call_soon(self._before_batch)
            started = driver.call(driver.gate.unpark, count, pacing.cost)
            self._loop.call_soon(self._after_batch, started)
        elif pacing.watching:
            self._loop.call_soon(self._turn)

    def _before_batch(self) -> None:
        self._batch_began = self._driver.clock()

    def _after_batch(self, started: int) -> None:
        now = self._driver.clock()
        self._pacing.note_batch(started, now - self._batch_began, now)
        self._loop.call_soon(self._turn)
