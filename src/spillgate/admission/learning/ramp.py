"""The limit of a route against which nothing is proven: several times what it has shown that it can use.

A healthy route outgrows its ramp within a service time or two, and is at most delayed by it. A flooded one
is kept from piling up work that would take long to drain, in the time that it takes to notice the flood.
"""

from math import exp, expm1

from spillgate.admission.learning.baseline import Baseline
from spillgate.admission.limit import HARD_CAP

FLOOR = 10
GROWTH = 5
YOUNG_GROWTH = 2.5  # while the baseline is not well known, and may itself be congested
MEMORY = 100  # service times, and at least as many seconds
KNEE_MEMORY = 200  # the same


class Ramp:
    def __init__(self) -> None:
        self.throughput = self.best_throughput = 0.0
        self.saturated_at = 0.0  # the throughput at which it has lately been proven to have a knee
        self._saturated = 0.0  # when that was
        self.served = 0  # since the last update
        self._peak = 0.0
        self._updated = 0.0

    @property
    def limit(self) -> int:
        return min(HARD_CAP, int(FLOOR + self._peak))

    def first_limit(self, in_flight: int) -> int:
        """Before there is a baseline."""
        self._peak = self._peak or in_flight
        return min(HARD_CAP, self.limit + GROWTH * self.served)

    def start(self, in_flight: int, elapsed: float, now: float) -> None:
        """The route has its first baseline, `elapsed` seconds after its first request."""
        self.throughput = self.served / elapsed
        self._peak = in_flight
        self._updated = now - elapsed

    def note_saturated(self, now: float) -> None:
        self.saturated_at, self._saturated = max(self.saturated_at, self.throughput), now

    def allow(self, limit: float) -> None:
        self._peak = max(self._peak, limit - FLOOR)

    def update(self, baseline: Baseline, now: float) -> None:
        time, elapsed = baseline.service_time, now - self._updated
        if elapsed <= 0:
            return
        window = time * min(4.0, 1 + 6 / (1 + self.throughput * time))  # longer where requests are few
        self.throughput += (self.served / elapsed - self.throughput) * -expm1(-elapsed / window)
        earned = self.throughput * time * (GROWTH if baseline.known else YOUNG_GROWTH)
        kept = exp(-elapsed / (MEMORY * max(1.0, time)))
        self._peak = max(earned, self._peak * kept)
        if now - self._saturated > KNEE_MEMORY * max(1.0, time) or self.throughput > 2 * self.saturated_at:
            self.saturated_at = 0.0
        self.best_throughput = max(self.throughput, self.best_throughput * kept, self.saturated_at)
        self.served = 0
        self._updated = now
