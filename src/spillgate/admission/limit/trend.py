"""Whether late requests wait for a bottleneck or are only slower, judged with no limit in force.

A slower dependency gives a backlog that levels off at the rate times the latency. A bottleneck gives one that
keeps growing after the first late requests have ended. Telling them apart needs no influence on the queue.
"""

from math import exp, inf, sqrt
from typing import NamedTuple

from spillgate.admission.limit.readings import Reading, Window, enough
from spillgate.admission.queue.wait_policy import BOUND

GROWN = 1.5  # how much the backlog and the latency must both grow, to show a bottleneck
STEADY_DEMAND = 1.6  # the latency must grow by this further factor if demand has not risen
SMALL = 8  # requests in flight: so few are no backlog
KEEPING_UP = 2.5  # the service keeps up if it serves this many requests for each that the backlog gains
WATCH_LENGTH = 12  # latencies; if `keeps_growing` finds no bottleneck in them, the service is only slower


class Reference(NamedTuple):
    """How things stood when the first late requests had ended."""

    at: float
    quick_end: float
    backlog: int
    served: int
    rough: bool  # it is from requests that were chosen for being late, and so may be too high


class Checkpoint(NamedTuple):
    """How things stood when the present cohort began."""

    at: float
    backlog: int
    served: int
    throughput: float = inf  # since the checkpoint before


class Trend:
    def __init__(self, reading: Reading, slowdown: float) -> None:
        self.reference: Reference | None = None
        self._slowdown = slowdown  # of the latest cohort
        self._last = Checkpoint(reading.now, 0, reading.served)

    def keeps_growing(self, reading: Reading, demand_rose: bool) -> bool:
        """Whether backlog and latency have both grown since the reference, while throughput has not."""
        cohort, first, last = reading.cohort, self.reference, self._last
        if first is None or reading.last_end <= first.at:
            return False
        factor = max(GROWN, _error(reading)) * (1 if demand_rose else STEADY_DEMAND)
        if cohort.quick_end <= factor * first.quick_end:
            return False
        if reading.in_flight <= max(SMALL, GROWN * first.backlog + sqrt(first.backlog)):
            return False
        expected = last.throughput * (reading.now - last.at)
        if reading.served - last.served > 1.1 * expected + sqrt(expected):
            return False  # behind a bottleneck, throughput would not be rising
        # Under steady demand, slow growth is let run until it is more than callers are likely to bear.
        keeps_up = reading.served - first.served > KEEPING_UP * (reading.in_flight - first.backlog)
        bearable = cohort.quick_end < max(WATCH_LENGTH, BOUND / reading.usual.service_time)
        return reading.demand_rose or not (keeps_up and bearable)

    def has_watched_long_enough(self, reading: Reading) -> bool:
        """Whether a bottleneck would have shown by now: `WATCH_LENGTH` latencies after the reference."""
        first = self.reference
        return first is not None and reading.now - first.at > WATCH_LENGTH * self._latency(reading)

    def learn(self, reading: Reading, rough: bool) -> None:
        """Take in a cohort whose quick end is known."""
        cohort, first = reading.cohort, self.reference
        self._slowdown = max(cohort.quick_end, cohort.slowdown) or self._slowdown
        present = Reference(reading.now, cohort.quick_end, reading.in_flight, reading.served, rough)
        if not cohort.served:  # an outage
            self.reference = None
        elif (
            first is None
            or cohort.quick_end * (1 if first.rough else GROWN * _error(reading)) < first.quick_end
        ):
            self.reference = present
        elif 4 * SMALL < reading.in_flight <= self._last.backlog:  # growth must begin anew from here
            self.reference = present._replace(at=first.at)
        else:
            self.reference = first._replace(rough=False)

    def next_cohort(self, reading: Reading) -> Window:
        now, usual, last = reading.now, reading.usual, self._last
        throughput = (reading.served - last.served) / (now - last.at) if now > last.at else inf
        self._last = Checkpoint(now, reading.in_flight, reading.served, throughput)
        length = max(usual.service_time * (1 + usual.spread), self._latency(reading) / 4)
        return Window(now, now + length, enough(usual.spread, 6, 16))

    def _latency(self, reading: Reading) -> float:
        return reading.usual.service_time * self._slowdown


def _error(reading: Reading) -> float:
    """The factor by which the quick ends of two cohorts may differ by chance."""
    return exp(reading.usual.spread * sqrt(3 / max(1, reading.cohort.count)))
