"""Notices admitted requests that are waiting on their caller.

A timer for each `send` and `receive` would cost more than the rest of the middleware. Instead an exchange
is in a set for the length of the call. A sweep can find it there only if the call really had to wait.
"""

import asyncio
from typing import Protocol

SWEEP = 0.025  # seconds


class Waiter(Protocol):
    def found_waiting(self) -> None: ...


class Stalls:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.waiting: set[Waiter] = set()
        self._loop = loop
        self.armed = False

    def add(self, waiter: Waiter) -> None:
        self.waiting.add(waiter)
        if not self.armed:
            self.arm()

    def arm(self) -> None:
        self.armed = True
        self._loop.call_later(SWEEP, self._sweep)

    def _sweep(self) -> None:
        self.armed = False
        for waiter in list(self.waiting):
            self.waiting.discard(waiter)
            waiter.found_waiting()
