"""Slots that a strict tier must leave free for the tiers above it.

Going first in the queue is enough for an upper tier while slots turn over quickly. When the lower tier's
work is long, it would collect every slot that the upper tier lets go of for a moment. So the upper tier's
recent use is set aside, to the degree that waiting for a lower tier's slot would try its patience.
"""

from math import inf, sqrt

from spillgate.terms import Criticality

SPARE = 0.1  # of the limit: kept from sheddable work even when no critical work has been seen
SMOOTHING = 1 / 16
MEMORY = 10  # in patiences: how long a tier's use is remembered after its last request


class Headroom:
    __slots__ = ("_hold", "_seen", "_use")

    def __init__(self) -> None:
        self._use = [0.0] * len(Criticality)  # slots that each tier wants, as its arrivals find it
        self._seen = [-inf] * len(Criticality)
        self._hold = [0.0] * len(Criticality)  # how long each tier keeps a slot

    def note_arrival(self, tier: int, wanted: int, now: float) -> None:
        self._use[tier] += (wanted - self._use[tier]) * SMOOTHING
        self._seen[tier] = now

    def note_release(self, tier: int, held: float) -> None:
        known = self._hold[tier]
        self._hold[tier] = known + (held - known) * SMOOTHING if known else held

    def slots(self, tier: int, limit: int, running: list[int], patience: float, now: float) -> int:
        hold = self._hold[tier] or inf
        weight = min(1.0, hold / patience)
        kept = 0.0
        for upper in range(tier + 1, len(Criticality)):
            if now - self._seen[upper] < MEMORY * patience:
                use = self._use[upper]
                kept += max(0.0, use + weight * 2 * sqrt(use) - running[upper])
        if tier < Criticality.CRITICAL:
            kept = max(kept, SPARE * limit, 1)
        return min(int(weight * kept + 0.5), limit - 1)
