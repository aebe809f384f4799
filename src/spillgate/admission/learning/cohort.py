"""Latency, read from requests in the order that they were admitted.

The first requests to finish are the fast ones, and under overload none may finish at all. A cohort is
chosen at admission and read at any time: a request that is still running counts with its age.

"Latency" here is the squared mean of square roots. A plain mean is too noisy under a long tail, and a
median is blind to a congested minority, such as the cache misses of a route that mostly hits.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import sqrt

from spillgate.admission.learning.baseline import Baseline
from spillgate.terms import Outcome

MATURE = 0.9  # the share of a cohort that must have ended before its mean can be trusted
TWICE = sqrt(2) - 1  # what doubling a time adds to its root
TINY = 4e-4  # seconds: differences below this are the scheduler's, not the service's


@dataclass(slots=True, eq=False)
class Sample:
    baseline: Baseline  # its route's
    started: float
    crowd: int  # in flight in its lane when it began, itself included
    crowd_at_end: int
    tenant: str | None = None
    took: float | None = None  # None while it runs
    outcome: Outcome | None = None  # stays None for work that moved away, which tells nothing
    hung_up: bool = False


@dataclass(slots=True)
class Reading:
    """Each latency counts as a multiple of its route's baseline, so several routes can be read together."""

    count: int = 0
    running: int = 0
    lost: int = 0  # failed slowly, or the caller left
    _roots: float = 0.0
    _to_come: float = 0.0  # a guess: whatever has not finished needs as long again
    _multiples: float = 0.0
    _crowds: float = 0.0
    _unit: float = 1.0

    def add(self, sample: Sample, now: float, instant: float) -> None:
        """Errors quicker than `instant` are left out: they are no measure of the service."""
        took, outcome = sample.took, sample.outcome
        if took is None:
            took = now - sample.started
            self.running += 1
            unfinished = True
            self.lost += sample.hung_up
        elif outcome is Outcome.SERVED or (outcome is not None and took >= instant):
            unfinished = outcome is not Outcome.SERVED and outcome is not Outcome.DECLINED
            self.lost += sample.hung_up or unfinished
        else:
            return
        self._unit = sample.baseline.mean or 1.0
        multiple = max(took, TINY) / self._unit
        root = sqrt(multiple)
        self.count += 1
        self._roots += root
        self._multiples += multiple
        self._crowds += (sample.crowd + sample.crowd_at_end) / 2
        if unfinished:
            self._to_come += TWICE * root

    def scale(self, factor: float) -> None:
        """As if every latency had been `factor` times as long."""
        self._roots *= sqrt(factor)
        self._to_come *= sqrt(factor)
        self._multiples *= factor

    @property
    def mature(self) -> bool:
        return self.running <= (1 - MATURE) * self.count

    @property
    def lossy(self) -> bool:
        return self.lost > self.count / 2

    @property
    def slowdown(self) -> float:
        return ((self._roots + self._to_come) / self.count) ** 2

    @property
    def least_slowdown(self) -> float:
        return (self._roots / self.count) ** 2

    @property
    def latency(self) -> float:
        """In seconds, for a reading of one route."""
        return self.slowdown * self._unit

    @property
    def crowd(self) -> float:
        return self._crowds / self.count

    @property
    def spread(self) -> float | None:
        if self.count < 2:
            return None
        variance = max(0.0, self._multiples / self.count / self.least_slowdown - 1)
        return 2 * sqrt(variance * self.count / (self.count - 1))


def read(samples: Iterable[Sample], now: float) -> Reading:
    reading = Reading()
    for sample in samples:
        reading.add(sample, now, sample.baseline.instant)
    return reading
