"""Refuses calls locally while a destination refuses more than it accepts.

The share of calls let through rises with each accept and falls a little more with each refusal, so it
settles where the destination is sent nearly twice what it accepts. That keeps it full, and shows at once
when it has more room. The aim is that of the adaptive throttling in Google's SRE book; moving the share
directly, in place of counting over a window, lets it recover in a second or two.
"""

from math import exp, log

WEIGHT = 1.15  # of a refusal, against an accept
GRACE = 0.6  # how far the level may rise above "all": ten refusals at a low rate
LEAST, AMPLE = 0.02, 0.2  # the share falls no lower than the share accepted, taken between these
PACE = 1.0  # seconds in which nothing but refusals divide the share by e
FEW = 20  # answers that it takes at least, however rare the calls
FORGET = 30.0  # seconds in which the share grows by e with no answers at all
STREAK = 5  # accepts in a row, beyond a second's worth, that end the throttling


class Throttle:
    __slots__ = ("_level", "_recent", "_streak", "_updated")

    def __init__(self, now: float) -> None:
        self._level = GRACE  # the logarithm of the share
        self._recent = 0.0  # attempts in the last PACE
        self._streak = 0
        self._updated = now

    def share(self, now: float) -> float:
        level = self._level + (now - self._updated) / FORGET
        return 1.0 if level >= 0 else exp(level)

    def sent(self, now: float) -> None:
        elapsed, self._updated = now - self._updated, now
        self._recent = self._recent * exp(-elapsed / PACE) + 1
        if self._level < GRACE:
            self._level = min(GRACE, self._level + elapsed / FORGET)

    def accepted(self) -> None:
        self._streak += 1
        if self._level < GRACE:
            self._level = min(GRACE, self._level + 1 / (FEW + self._recent))
            if self._level < 0 and self._streak > STREAK + self._recent:
                self._level = 0.0

    def refused(self, accepting: float) -> None:
        """The floor keeps a caller from yielding everything to others that do not hold back."""
        self._streak = 0
        self._level = max(log(min(AMPLE, max(LEAST, accepting))), self._level - WEIGHT / (FEW + self._recent))
