"""A bound on a lane's limit, while a shared upstream is refusing the calls of its work.

It is cut once for each generation of work, since all that started before a cut would report the same
overload. It grows back ever faster while the upstream accepts, and lapses when it has been quiet for long.
"""

from math import inf

LEAST_CUT, MOST_CUT = 0.08, 0.5  # the share of the last generation that was refused, within these
GROWTH = 0.01  # for each generation, times the number of generations since the cut
LAPSE = 60.0  # seconds, or as many service times


class Ceiling:
    __slots__ = ("_clean", "_cut_at", "_refused", "_served", "_value")

    def __init__(self) -> None:
        self._value = inf
        self._cut_at = -inf
        self._clean = 0  # generations since the cut
        self._served = self._refused = 0  # in this generation

    @property
    def value(self) -> int:
        return int(self._value)

    def push_back(self, started: float, in_flight: int, now: float) -> None:
        """Work that began at `started` was refused upstream."""
        self._refused += 1
        if started >= self._cut_at:
            crowd = min(self._value, in_flight)
            cut = min(MOST_CUT, max(LEAST_CUT, (self._refused - 1) / crowd))
            self._value = max(1.0, crowd * (1 - cut))
            self._cut_at, self._clean, self._served, self._refused = now, 0, 0, 0

    def note_served(self) -> None:
        self._served += 1
        if self._served >= self._value:
            if not self._refused:
                self._clean += 1
                self._value *= 1 + GROWTH * self._clean
            self._served = self._refused = 0

    def lapsed(self, service_time: float, now: float) -> bool:
        return now - self._cut_at > LAPSE * max(1.0, service_time)
