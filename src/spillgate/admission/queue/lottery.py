"""Picks who is refused in a tier by luck, so that the calls of one job share a fate.

All calls of a job have the same luck, in every process. A request wins if its luck is among the best of
recent arrivals, in as large a share of them as the lane has been serving. Winners wait patiently; a small
standing queue of them keeps the slots from going to losers. The share leans gently against that queue: a
brisk correction would move the line between one sibling and the next.
"""

from bisect import bisect_left, insort
from collections import deque
from math import exp

WINDOW = 256  # arrivals
STANDING = 0.3  # of the limit: the queue to aim for
LEAN = 0.3  # how far the share moves, for a limit's worth of backlog


class Lottery:
    def __init__(self) -> None:
        self.last_arrival = 0.0
        self.released = 0
        self.jobless = 0  # arrivals in a row that named no job
        self._arrivals: deque[tuple[float, int]] = deque()  # the luck, and the releases until then
        self._sorted: list[float] = []

    def draw(self, luck: float, backlog: int, limit: int, now: float) -> bool:
        """`luck` is from 0, the best, to 1. `backlog` is the work in flight, and the winners that wait."""
        self.last_arrival = now
        self._arrivals.append((luck, self.released))
        insort(self._sorted, luck)
        if len(self._arrivals) > WINDOW:
            del self._sorted[bisect_left(self._sorted, self._arrivals.popleft()[0])]
        excess = (backlog - limit - 1) / limit - STANDING
        winners = (self.released - self._arrivals[0][1] + 1) * exp(-LEAN * excess)
        # A job that fills the window by itself wins until its backlog is long, and not for ever.
        return bisect_left(self._sorted, luck) < winners and excess < 1 / LEAN
