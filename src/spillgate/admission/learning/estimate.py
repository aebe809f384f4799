"""Running means that tell noise from change."""

from dataclasses import dataclass
from math import hypot, log, sqrt

LEAST_SPREAD = 0.25
DRIFT = (0.04, 0.05)  # error that more samples do not average out: a constant, and a share of the spread
WELL_KNOWN = 20  # samples behind a baseline
SPREAD_MEMORY = 500  # samples
PRECISION = 0.15  # the relative error that a reading aims for
SAMPLES = (12, 150)  # the fewest and the most in a reading


@dataclass(slots=True)
class Estimate:
    """`spread` is one sample's relative error, and `weight` is how many samples stand behind the mean."""

    mean: float = 0.0
    weight: float = 0.0
    spread: float = 1.0

    @property
    def samples_wanted(self) -> int:
        return min(SAMPLES[1], max(SAMPLES[0], round((self.spread / PRECISION) ** 2)))

    def surprise(self, ratio: float, count: float) -> float:
        """How many standard errors above this one lies a mean of `count` samples that is `ratio` times it."""
        return log(ratio) / error(self.spread, count, self.weight)

    def blend(self, value: float, weight: float) -> None:
        self.weight += weight
        self.mean += (value - self.mean) * weight / self.weight

    def replace(self, value: float, weight: float) -> None:
        self.mean = value
        self.weight = weight


def error(spread: float, count: float, other_count: float, *, drift: bool = True) -> float:
    """The standard error of the logarithm of the ratio of two means."""
    spread = max(LEAST_SPREAD, spread)
    noise = spread * sqrt(1 / count + 1 / max(1.0, other_count))
    return hypot(noise, DRIFT[0] + DRIFT[1] * spread) if drift else noise


@dataclass(slots=True)
class Baseline(Estimate):
    """A route's typical latency when it is not congested."""

    crowd: float = 0.0  # how many were in flight while it was measured
    spread_weight: float = 4.0  # it starts as a weak belief that latency spreads as an exponential's does

    @property
    def known(self) -> bool:
        return self.weight >= WELL_KNOWN

    @property
    def service_time(self) -> float:
        """The plain mean, which a long tail puts above the typical latency."""
        return self.mean * (1 + self.spread**2 / 4)

    def learn(self, latency: float, spread: float | None, crowd: float, weight: float) -> None:
        self.blend(latency, weight)
        self.crowd += (crowd - self.crowd) * weight / self.weight
        if spread is not None:
            self.spread_weight = min(self.spread_weight, SPREAD_MEMORY) + weight
            self.spread = sqrt(self.spread**2 + (spread**2 - self.spread**2) * weight / self.spread_weight)
