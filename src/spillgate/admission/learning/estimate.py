"""A running mean that tells noise from change."""

from dataclasses import dataclass
from math import hypot, log, sqrt

LEAST_SPREAD = 0.25
DRIFT = (0.04, 0.05)  # error that more samples do not average out: a constant, and a share of the spread
PRECISION = 0.15  # the relative error that a reading aims for
FEWEST_SAMPLES, MOST_SAMPLES = 12, 150


@dataclass(slots=True)
class Estimate:
    """`spread` is one sample's relative error, and `weight` is how many samples stand behind the mean."""

    mean: float = 0.0
    weight: float = 0.0
    spread: float = 1.0

    @property
    def samples_wanted(self) -> int:
        return min(MOST_SAMPLES, max(FEWEST_SAMPLES, round((self.spread / PRECISION) ** 2)))

    def surprise(self, ratio: float, count: float) -> float:
        """How many standard errors above this one lies a mean of `count` samples that is `ratio` times it."""
        return log(ratio) / error(self.spread, count, self.weight)

    def blend(self, value: float, weight: float) -> None:
        self.weight += weight
        self.mean += (value - self.mean) * weight / self.weight


def noise(spread: float, count: float, other_count: float) -> float:
    """The sampling error in the logarithm of the ratio of two means."""
    return max(LEAST_SPREAD, spread) * sqrt(1 / count + 1 / max(1.0, other_count))


def error(spread: float, count: float, other_count: float) -> float:
    """The same, with room for drift between the two."""
    return hypot(noise(spread, count, other_count), DRIFT[0] + DRIFT[1] * max(LEAST_SPREAD, spread))


def usual_most(mean: float) -> float:
    """The most requests that chance commonly puts in flight, around this mean."""
    return 1.1 * mean + 2 * sqrt(mean) + 1
