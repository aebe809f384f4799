"""Whether a queue is facing a burst or a standing overload, tier by tier.

A *patient* tier waits out bursts, first in, first out. A *strict* tier waits only briefly, newest first,
and is refused on arrival when it has no prospect of a slot. A tier turns strict, with every tier below it,
when a waiter outlasts its patience or callers keep hanging up. It is patient again once it has gone a
while without a refusal.

Between the two, a queue that keeps growing is *rushed*: it refuses nothing more, but serves the newest
first, since their callers are the likeliest to be there still.
"""

from math import inf

from spillgate.terms import Criticality


class Mood:
    __slots__ = ("_hang_ups", "_high_water", "last_loss", "rushed_until", "since", "strict_below")

    def __init__(self) -> None:
        self.strict_below = 0  # tiers under this one are strict
        self.since = 0.0  # when the present overload began
        self.last_loss = [-inf] * len(Criticality)
        self.rushed_until = -inf
        self._high_water = 0
        self._hang_ups = 0

    def note_loss(self, tier: int, now: float, memory: float) -> None:
        if now - self.last_loss[tier] > memory and now - max(self.last_loss) > memory:
            self.since = now
        self.last_loss[tier] = now

    def tighten(self, tier: int, now: float, memory: float) -> None:
        self.note_loss(tier, now, memory)
        self.strict_below = max(self.strict_below, tier + 1)
        self.last_loss[: tier + 1] = [now] * (tier + 1)
        self._hang_ups = 0

    def relax(self, now: float, calm: float) -> None:
        while self.strict_below and now - self.last_loss[self.strict_below - 1] > calm:
            self.strict_below -= 1

    def note_backlog(self, backlog: int, waited: float, now: float, service_time: float) -> None:
        """A burst or a closed loop of callers sets its high-water mark early; only overload keeps raising it."""
        if waited == 0:
            self._high_water = self._hang_ups = 0
        if backlog > self._high_water:
            self._high_water = backlog
            if waited > service_time:
                self.rushed_until = now + 2 * waited

    def note_hang_up(self, waited: float, now: float) -> int:
        """Count a caller that gave up waiting; returns how many have since the queue was last empty."""
        self.rushed_until = max(self.rushed_until, now + 2 * waited)
        self._hang_ups += 1
        return self._hang_ups
