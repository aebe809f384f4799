"""Tells how long admitted work waited inside the service, which is no use by its tenant.

A learned limit lies past the knee, so some admitted requests wait for a pool. That wait is the same for cheap
and costly requests, and charging it would cost a cheap tenant most of its share.

The order in which requests end gives the pool away. If it serves first come, first served, a request can end
ahead of at most one fewer than its size. So the oldest requests, as many as that size, are the ones at work.
Where all run at once and slow each other down, any may overtake all others, and none counts as waiting.
"""

from bisect import bisect_left
from itertools import count

FADING = 0.0005  # slots, with each release
BYPASS = 0.1  # of the mean hold: what ends sooner, as a cache hit does, may never have entered the pool
SMOOTHING = 1 / 64


class Pool:
    def __init__(self) -> None:
        self._numbers = count()
        self._order: list[int] = []
        self._at_work: dict[int, float] = {}  # since when; always the first of the order
        self._size = self._hold = 0.0

    def enter(self, now: float) -> int:
        self._order.append(number := next(self._numbers))
        self._advance(now)
        return number

    def leave(self, number: int, held: float, served: bool, now: float) -> float:
        """How much of its hold it waited, as far as that is known."""
        place = bisect_left(self._order, number)
        self._hold += (held - self._hold) * (SMOOTHING if self._hold else 1)
        if served and held >= BYPASS * self._hold:
            self._size = max(place + 1, self._size - FADING)
        del self._order[place]
        began = self._at_work.pop(number, None)
        self._advance(now)
        return 0.0 if began is None else held - (now - began)

    def _advance(self, now: float) -> None:
        # Requests of equal length never overtake, but a limit is never far past the knee.
        most = min(len(self._order), max(self._size, len(self._order) / 3))
        while len(self._at_work) < most:
            self._at_work[self._order[len(self._at_work)]] = now
