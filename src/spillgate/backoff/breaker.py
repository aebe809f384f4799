"""Stops calls that only fail, and lets one probe through now and then.

Refusals are the throttle's business: a destination that refuses is alive.
"""

from itertools import count
from math import inf

FAILURES = 10  # calls that must fail in a row to open the breaker
FIRST_REST, LONGEST_REST = 1.0, 4.0  # seconds until the next probe; doubles with each failed probe

next_serial = count(1).__next__  # numbers attempts in the order in which they are sent


class Breaker:
    __slots__ = ("_changed", "_rest", "failures", "open_until")

    def __init__(self) -> None:
        self.open_until = -inf  # finite from when it opens until a probe is answered
        self.failures = 0
        self._changed = 0  # attempts with a lower serial were sent before it last opened or closed
        self._rest = FIRST_REST

    @property
    def is_open(self) -> bool:
        return self.open_until != -inf

    def sent(self, now: float) -> None:
        if self.open_until != -inf:  # a probe; should it hang, another may follow
            self.open_until = now + LONGEST_REST

    def answered(self, serial: int) -> None:
        if self.failures and serial > self._changed:
            self._changed = next_serial() if self.is_open else self._changed
            self.open_until, self.failures, self._rest = -inf, 0, FIRST_REST

    def failed(self, serial: int, first: bool, now: float, chance: float) -> None:
        """Count a failure. Only `first` attempts count towards opening, or a few retried calls would do."""
        if serial < self._changed:
            return
        self.failures += first
        if self.failures >= FAILURES or self.is_open:
            self._changed = next_serial()
            self.open_until = now + self._rest * (1 - chance / 4)
            self._rest = min(LONGEST_REST, 2 * self._rest)

    def abandoned(self, serial: int, now: float) -> None:
        """An attempt ended with no verdict. If it was a probe, the next may go at once."""
        if serial > self._changed and self.is_open:
            self.open_until = now
