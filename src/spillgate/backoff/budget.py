"""Retries are paid for, so that they can add only about a tenth to a destination's load."""

from math import exp

RATIO = 0.09  # retries earned by a first attempt; the reserve makes up the rest of a tenth
MEMORY = 10.0  # seconds in which earnings fade to 1/e, so that a long calm cannot save up a retry storm
RESERVE = 8.0  # retries
REFILL = 0.2  # retries added to the reserve each second


class Earnings:
    """What one kind of call has earned by its first attempts."""

    __slots__ = ("_updated", "tokens")

    def __init__(self, now: float) -> None:
        self.tokens = 0.0
        self._updated = now

    def add(self, tokens: float, now: float) -> None:
        self.tokens = self.tokens * exp((self._updated - now) / MEMORY) + tokens
        self._updated = now

    def spend(self, now: float) -> bool:
        self.add(0, now)
        affordable = self.tokens >= 1
        self.tokens -= affordable
        return affordable


class Reserve:
    """Retries for callers that send too little to earn any.

    All tenants of a destination and tier share one reserve, so that more tenants do not mean more retries.
    """

    __slots__ = ("_updated", "tokens")

    def __init__(self, now: float) -> None:
        self.tokens = RESERVE
        self._updated = now

    def left(self, now: float) -> float:
        return min(RESERVE, self.tokens + (now - self._updated) * REFILL)

    def spend(self, now: float, leave: float) -> bool:
        self.tokens, self._updated = self.left(now), now
        affordable = self.tokens >= 1 + leave
        self.tokens -= affordable
        return affordable
