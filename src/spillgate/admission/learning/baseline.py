"""A route's typical latency when it is not congested."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from typing import TYPE_CHECKING

from spillgate.admission.learning.estimate import Estimate

if TYPE_CHECKING:
    from spillgate.admission.learning.cohort import Reading

WELL_KNOWN = 20  # samples
SPREAD_MEMORY = 500  # samples


@dataclass(slots=True)
class Baseline(Estimate):
    crowd: float = 0.0  # how many were in flight while it was measured
    spread_weight: float = 4.0  # it starts as a weak belief that latency spreads as an exponential's does

    @property
    def known(self) -> bool:
        return self.weight >= WELL_KNOWN

    @property
    def service_time(self) -> float:
        """The plain mean, which a long tail puts above the typical latency."""
        return self.mean * (1 + self.spread**2 / 4)

    @property
    def instant(self) -> float:
        """An error or a hang-up quicker than this says nothing about load."""
        return self.mean / 3

    def learn(self, reading: Reading, weight: float, crowd: float) -> None:
        self.blend(reading.latency, weight)
        self.crowd += (crowd - self.crowd) * weight / self.weight
        if reading.spread is not None and reading.mature:
            self.spread_weight = min(self.spread_weight, SPREAD_MEMORY) + weight
            variance = self.spread**2
            self.spread = sqrt(variance + (reading.spread**2 - variance) * weight / self.spread_weight)


def pool(baselines: Sequence[Baseline], shares: Sequence[float]) -> Baseline:
    """One baseline for several routes, each counting by its share of the slots."""
    pairs = list(zip(baselines, shares, strict=True))
    time = sum(baseline.service_time * share for baseline, share in pairs)
    variance = sum(baseline.spread**2 * share for baseline, share in pairs)
    weight = sum(baseline.weight for baseline in baselines)
    crowd = 1 + sum(baseline.crowd - 1 for baseline in baselines)  # each sample counts itself
    return Baseline(time / (1 + variance / 4), weight, sqrt(variance), crowd)
