"""The experiment upwards: raise the limit, and see whether throughput follows."""

from math import log

from spillgate.admission.learning.estimate import Estimate, noise
from spillgate.admission.learning.round import Round

STEP = 1.4
WORTHWHILE = 0.25  # the least gain in throughput, for each gain in concurrency


class Lift:
    """Keeps the record of the steady rounds that a lifted one is compared with."""

    def __init__(self, spread: float) -> None:
        self._spread = min(1.0, spread)  # a busy service's count of answers is no noisier than Poisson's
        self._busy, self._crowd, self._slowdown = Estimate(), Estimate(), Estimate()

    @staticmethod
    def above(limit: int) -> int:
        return max(limit + 1, round(limit * STEP))

    def note_steady(self, done: Round) -> None:
        if abs(done.crowd - self._crowd.mean) > 0.15 * done.crowd:  # the limit has moved
            self._busy, self._crowd, self._slowdown = Estimate(), Estimate(), Estimate()
        count = done.reading.count
        self._busy.blend(done.busy, count)
        self._crowd.blend(done.crowd, count)
        self._slowdown.blend(done.reading.slowdown, count)

    def merit(self, lifted: Round) -> float:
        """By how many standard errors the lift was worth its latency."""
        more = log(max(1.1, lifted.crowd / self._crowd.mean))
        # Counts come in waves and latencies have outliers, so both measures must agree.
        by_count = log(max(0.01, lifted.busy / self._busy.mean))
        by_latency = more - log(lifted.reading.slowdown / self._slowdown.mean)
        surplus = min(by_count, by_latency) - WORTHWHILE * more
        return surplus / noise(self._spread, lifted.reading.count, self._busy.weight)
