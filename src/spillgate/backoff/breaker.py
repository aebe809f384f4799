"""Stops calling a destination that only fails, and lets one probe through now and then.

Refusals are the throttle's business: a destination that refuses is alive.
"""

from math import inf

FAILURES = 10  # calls in a row
FIRST_REST, LONGEST_REST = 1.0, 4.0  # seconds


class Breaker:
    __slots__ = ("_failures", "_rest", "epoch", "open_until")

    def __init__(self) -> None:
        self.open_until = -inf  # finite from when it opens until a probe is answered
        self.epoch = 0  # an attempt's answer counts only in the epoch in which it was sent
        self._failures = 0
        self._rest = FIRST_REST

    @property
    def is_open(self) -> bool:
        return self.open_until != -inf

    def sent(self, now: float) -> None:
        if self.is_open:  # a probe; should it hang, another may follow
            self.open_until = now + LONGEST_REST

    def answered(self, epoch: int) -> None:
        if self._failures and epoch == self.epoch:
            self.epoch += self.is_open
            self.open_until, self._failures, self._rest = -inf, 0, FIRST_REST

    def failed(self, epoch: int, first: bool, now: float, chance: float) -> None:
        """Only a call's `first` attempt counts towards opening, or a few calls would be enough."""
        if epoch != self.epoch:
            return
        self._failures += first
        if self._failures >= FAILURES:
            self.epoch += 1
            self.open_until = now + self._rest * (1 - chance / 4)
            self._rest = min(LONGEST_REST, 2 * self._rest)

    def abandoned(self, epoch: int, now: float) -> None:
        if epoch == self.epoch and self.is_open:
            self.open_until = now
