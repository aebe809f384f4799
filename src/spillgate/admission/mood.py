"""Whether a queue is facing a burst or a standing overload, tier by tier.

A *patient* tier waits out bursts, first in, first out. A *strict* tier waits only briefly, newest first,
and is refused on arrival when it has no prospect of a slot. A tier turns strict, with every tier below it,
when a waiter outlasts its patience or callers keep hanging up. It is patient again once unused slots
have made up for its latest refusals.

Between the two, a queue that keeps growing is *rushed*: it refuses nothing more, but serves the newest
first, since their callers are the likeliest to be there still.
"""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

from spillgate.terms import Criticality

if TYPE_CHECKING:
    from spillgate.admission.lane import Lane

DEBT = 2  # refusals remembered, beyond one for each slot


class Mood:
    __slots__ = (
        "_debt",
        "_high_water",
        "hang_ups",
        "last_loss",
        "reviewed",
        "rushed_until",
        "since",
        "strict_below",
    )

    def __init__(self) -> None:
        self.strict_below = 0  # tiers under this one are strict
        self.since = 0.0  # when the present overload began
        self.reviewed = 0.0
        self.last_loss = [-inf] * len(Criticality)
        self.rushed_until = -inf
        self._debt = [0.0] * len(Criticality)  # refusals that no slack has made up for yet
        self._high_water = 0
        self.hang_ups = 0  # since the queue was last empty

    def note_loss(self, tier: int, now: float, lane: Lane) -> None:
        gap = now - self.last_loss[tier]
        if gap > 1 and now - max(self.last_loss) > lane.memory:  # the first test only saves time
            self.since = now
        self.last_loss[tier] = now
        if self._debt[tier] < lane.limit.value + DEBT:
            self._debt[tier] += 1

    def tighten(self, tier: int, now: float, lane: Lane) -> None:
        for lower in range(tier + 1):
            self._debt[lower] = lane.limit.value + DEBT
            self.note_loss(lower, now, lane)
        self.strict_below = max(self.strict_below, tier + 1)
        self.reviewed = now
        self.hang_ups = 0

    def repay(self, tier: int, slack: float) -> None:
        """`slack` is how many more of the highest strict tier's requests could have been served lately."""
        self._debt[tier] -= slack
        if self._debt[tier] <= 0:
            self.strict_below = tier

    def forgive(self) -> None:
        self.strict_below = 0
        self.last_loss = [-inf] * len(Criticality)

    def note_backlog(self, backlog: int, waited: float, now: float, service_time: float) -> None:
        """A burst or a closed loop sets its high-water mark early. Only an overload keeps raising it."""
        if backlog > self._high_water:
            self._high_water = backlog
            self.rush(waited, now, service_time / 2)

    def note_empty(self) -> None:
        self._high_water = self.hang_ups = 0

    def rush(self, waited: float, now: float, least: float) -> None:
        if 0 < least <= waited:
            self.rushed_until = max(self.rushed_until, now + 2 * waited)
