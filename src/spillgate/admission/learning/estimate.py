"""A running mean that tells noise from change."""

from dataclasses import dataclass
from math import log, sqrt

LEAST_SPREAD = 0.25  # even steady work drifts by this much, in ways that more samples do not average out
LEAST_ERROR = 0.04


@dataclass(slots=True)
class Estimate:
    """`spread` is one sample's standard deviation over the mean; `weight` is how many samples stand behind it."""

    mean: float = 0.0
    weight: float = 0.0
    spread: float = 1.0

    def error(self, count: float) -> float:
        """The relative standard error of comparing the mean of `count` new samples with this one."""
        spread = max(LEAST_SPREAD, self.spread)
        return max(LEAST_ERROR, spread * sqrt(1 / count + 1 / max(1.0, self.weight)))

    def surprise(self, value: float, count: float) -> float:
        """How many standard errors above this mean the new one lies."""
        return log(value / self.mean) / self.error(count)

    def blend(self, value: float, weight: float) -> None:
        self.weight += weight
        self.mean += (value - self.mean) * weight / self.weight

    def replace(self, value: float, weight: float) -> None:
        self.mean = value
        self.weight = weight
