"""One kind of request. The learner moves a route, with its slots and waiters, between lanes."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

from spillgate.terms import Criticality

if TYPE_CHECKING:
    from spillgate.admission.lane import Lane
    from spillgate.admission.learning.watch import Watch
    from spillgate.admission.request import Request

SMOOTHING = 1 / 16
ENOUGH_SAMPLES = 5


class Route:
    __slots__ = ("fastest", "lane", "last_served", "least", "name", "running", "served", "watch")

    def __init__(self, name: str, lane: Lane) -> None:
        self.name = name
        self.lane = lane
        self.running = [0] * len(Criticality)
        self.fastest = inf  # tracks the low end of its latencies
        self.least = inf  # of them all
        self.served = 0
        self.last_served = -inf
        self.watch: Watch | None = None

    def note_served(self, latency: float, now: float) -> None:
        gap = latency - self.fastest
        self.fastest = latency if gap < 0 else self.fastest + gap * SMOOTHING
        if latency < self.least:
            self.least = latency
        self.served += 1
        self.last_served = now

    def too_late(self, request: Request, now: float) -> bool:
        """Whether even a fast request would miss its deadline."""
        deadline = request.deadline
        if deadline - now >= self.fastest:
            return False
        # Old knowledge lapses, or a route that refused everything could never learn that it is fast again.
        known = self.served >= ENOUGH_SAMPLES and now - self.last_served < 10 * self.fastest
        return (known and not request.detached) or deadline <= now
