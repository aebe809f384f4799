"""Refuses calls locally while a destination refuses more than it accepts.

The share of calls let through rises with each accept and falls a little more with each refusal, so it
settles where the destination is sent nearly twice what it accepts. That keeps it full, and shows at once
when it has more room. The aim is that of the adaptive throttling in Google's SRE book; moving the share
directly, in place of counting over a window, lets it recover in a second or two.
"""

from math import exp, log

WEIGHT = 1.15  # a refusal moves the level this many times as far as an accept does
# The highest level. The level is the logarithm of the share let through, so from 0 up every call is sent. At
# a low rate of calls, this margin absorbs ten refusals.
TOP_LEVEL = 0.6
# The share let through never falls below the share that the destination accepts, clamped to this range. If
# 10% are accepted the floor is 10%; if 50% are, it is 20%.
LEAST, AMPLE = 0.02, 0.2
PACE = 1.0  # seconds in which nothing but refusals divide the share by e
FEW = 20  # an accept moves the level by at most 1/FEW, however rare the calls
FORGET = 30.0  # seconds in which the share grows by e with no answers at all
STREAK = 5  # accepts in a row, beyond a second's worth, that end the throttling


class Throttle:
    __slots__ = ("_level", "_recent", "_streak", "_updated")

    def __init__(self, now: float) -> None:
        self._level = TOP_LEVEL  # the logarithm of the share
        self._recent = 0.0  # attempts in the last PACE
        self._streak = 0
        self._updated = now

    def share(self, now: float) -> float:
        level = self._level + (now - self._updated) / FORGET
        return 1.0 if level >= 0 else exp(level)

    def sent(self, now: float) -> None:
        elapsed, self._updated = now - self._updated, now
        self._recent = self._recent * exp(-elapsed / PACE) + 1
        if self._level < TOP_LEVEL:
            self._level = min(TOP_LEVEL, self._level + elapsed / FORGET)

    def accepted(self) -> None:
        self._streak += 1
        if self._level < TOP_LEVEL:
            self._level = min(TOP_LEVEL, self._level + 1 / (FEW + self._recent))
            if self._level < 0 and self._streak > STREAK + self._recent:
                self._level = 0.0

    def refused(self, accepting: float) -> None:
        """Lower the share. Its floor keeps this caller from yielding all to others that never hold back."""
        self._streak = 0
        self._level = max(log(min(AMPLE, max(LEAST, accepting))), self._level - WEIGHT / (FEW + self._recent))
