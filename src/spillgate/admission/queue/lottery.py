"""Picks who is refused in a tier by luck, so that the calls of one job share a fate.

All calls of a job have the same luck, in every process. If the lane finished 64 of the tier's requests during
its last 256 arrivals, a newcomer wins when its luck is among the best 64 of those. Winners may queue while
their tier is shed, and a short queue of them keeps freed slots from going to losers.

The number of winners falls when that queue is long, and rises when it is short. It moves gently, or the
cut-off would shift between two calls of one job.
"""

from bisect import bisect_left, insort
from collections import deque
from math import exp

WINDOW = 256  # recent arrivals that a newcomer's luck is ranked among
STANDING = 0.3  # the length to aim for in the queue of winners, as a share of the limit
LEAN = 0.3  # a backlog that is one limit too long multiplies the number of winners by exp(-LEAN)


class Lottery:
    def __init__(self) -> None:
        self.last_arrival = 0.0
        self.released = 0
        self.jobless = 0  # arrivals in a row that named no job
        self._arrivals: deque[tuple[float, int]] = deque()  # the luck, and the releases until then
        self._sorted: list[float] = []

    def draw(self, luck: float, backlog: int, limit: int, now: float) -> bool:
        """Whether this arrival wins. `luck` is from 0, the best, to 1.

        `backlog` counts the requests in flight and the winners that wait.
        """
        self.last_arrival = now
        self._arrivals.append((luck, self.released))
        insort(self._sorted, luck)
        if len(self._arrivals) > WINDOW:
            del self._sorted[bisect_left(self._sorted, self._arrivals.popleft()[0])]
        excess = (backlog - limit - 1) / limit - STANDING
        winners = (self.released - self._arrivals[0][1] + 1) * exp(-LEAN * excess)
        # A job that fills the window by itself wins until its backlog is long, and not for ever.
        return bisect_left(self._sorted, luck) < winners and excess < 1 / LEAN
