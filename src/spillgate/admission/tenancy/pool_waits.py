"""Estimates how long admitted work waited inside the service, so that its tenant is not charged for that.

A learned limit lies past the knee, so some admitted requests wait for a pool. That wait is the same for cheap
and costly requests, and charging it would cost a cheap tenant most of its share.

The order in which requests end shows the pool's size. Suppose that the pool serves first come, first served,
and the fifth oldest request ends. Then the four older ones were in the pool with it, as were any that ended
just before, so the size is at least five. The oldest requests, up to that size, count as at work, and the
rest as waiting. Where all run at once and slow each other down, any may end first, and none counts as
waiting.
"""

from bisect import bisect_left
from collections import deque
from itertools import count
from math import inf

# The size estimate's steps up and down. It settles where one release in fifty suggests a larger pool, since
# the order is never exact.
RISE, FALL = 0.05, 0.001
BYPASS = 0.1  # of the mean hold: what ends sooner, as a cache hit does, may never have entered the pool
SMOOTHING = 1 / 64


class PoolWaits:
    def __init__(self) -> None:
        self._numbers = count()
        self._order: list[int] = []
        self._at_work: dict[int, float] = {}  # when each of the oldest requests is taken to have begun work
        self._size, self._hold = 1.0, 0.0
        self._least = inf
        self._wait = 0.0  # of the last request that ended
        self._ends: deque[float] = deque()

    def enter(self, now: float) -> int:
        self._order.append(number := next(self._numbers))
        self._advance(now)
        return number

    def leave(self, number: int, held: float, served: bool, least: float, now: float) -> float:
        """Seconds of `held` that the request is estimated to have waited.

        `number` is what `enter` returned, and `least` is the lowest latency of the request's route.
        """
        place = bisect_left(self._order, number)
        self._hold += (held - self._hold) * (SMOOTHING if self._hold else 1)
        if served and held >= BYPASS * self._hold:
            seen = place + self._ended_together(min(least, held), now)
            self._size = min(seen, self._size * (1 + RISE)) if seen > self._size else self._size * (1 - FALL)
        del self._order[place]
        began = self._at_work.pop(number, None)
        self._advance(now)
        if began is None:  # it ended before its turn seemed to have come, so it waited about as others do
            return min(self._wait, held - min(least, held))
        self._wait = held - (now - began)
        return self._wait

    def _ended_together(self, least: float, now: float) -> int:
        """How many requests, with this one, ended so close together that they must have run side by side."""
        self._least = min(self._least, least)
        self._ends.append(now)
        while self._ends[0] < now - 0.9 * self._least:
            self._ends.popleft()
        return len(self._ends)

    def _advance(self, now: float) -> None:
        # Until the size is known, a limit is taken to be no more than six times the knee.
        most = min(len(self._order), max(round(self._size), len(self._order) / 6))
        while len(self._at_work) < most:
            self._at_work[self._order[len(self._at_work)]] = now
