"""The experiment: lower the concurrency below the supposed knee, and see whether latency comes back.

By Little's law, throughput X at baseline latency R fills X * R slots. If the service is past its knee,
that is the knee, draining to below it costs almost no throughput, and fresh requests then take R again.
If the service is only slow, they take as long as before.

Below the knee, throughput falls along with the concurrency, and a full drain could take very long. So the
drain gets only the time that a saturated service would need, which is known once a quarter has drained.
"""

from enum import Enum, auto
from math import inf

from spillgate.admission.learning.cohort import Reading, Sample, read
from spillgate.admission.learning.estimate import Estimate
from spillgate.terms import Outcome

PRECISION = 0.12  # the relative error to aim for
SAMPLES = (6, 200)
WINDOW = 8  # baselines: how long the cohort waits to fill
SURE = 2.0  # standard errors
SAME = 1.25  # latencies within this factor count as the same
DEEPEST = 16  # one dip divides the concurrency by no more than this
SILENCE = 12  # baselines without any request ending, after which the old work counts as stuck
STUCK = 30  # baselines


class Verdict(Enum):
    RESTORED = auto()  # latency is back at the baseline
    FASTER = auto()  # latency is below the baseline, so that was itself congested
    FOLLOWED = auto()  # latency fell, but not to the baseline
    FLAT = auto()  # latency did not fall
    LOSSY = auto()  # most requests still fail or lose their caller
    STUCK = auto()  # nothing ends


class Dip:
    def __init__(
        self, depth: float, busy: float, in_flight: int, before: list[Sample], unit: Estimate, now: float
    ) -> None:
        """`unit` is the baseline of the routes taken together; `before` are the last requests admitted."""
        self.began = now
        self.crowd = in_flight
        self.busy = busy
        self.cohort: list[Sample] = []
        self.reading = Reading()
        self._depth = depth
        self._before = before
        self._unit = unit
        self._old = in_flight  # admitted before the dip, and still running
        self._work = 0.0
        self._last_end = now
        self._drained_by = inf
        self._probing = False
        self._crowding = 0
        self._seats = min(SAMPLES[1], max(SAMPLES[0], round((unit.spread / PRECISION) ** 2)))

    @property
    def target(self) -> int:
        return max(1, int(min(self.busy, self.crowd) * self._depth), self.crowd // DEEPEST)

    @property
    def limit(self) -> int:
        if self._probing:
            return max(self.target, self._old + (self.target + 1) // 2)
        return self.target

    @property
    def concurrency(self) -> float:
        """How many were in flight as the cohort went in."""
        return self._crowding / len(self.cohort)

    def begin(self, sample: Sample, in_flight: int) -> None:
        if len(self.cohort) < self._seats:
            self.cohort.append(sample)
            self._crowding += in_flight

    def end(self, sample: Sample, now: float) -> None:
        self._last_end = now
        if sample.started > self.began:
            return
        self._old = max(0, self._old - 1)
        if self._drained_by == inf and self._old <= 0.75 * self.crowd:
            self._drained_by = now + 3 * max(now - self.began, self._unit.mean / 2)
        if not self.cohort and sample.outcome is Outcome.SERVED:
            self._work += sample.baseline.mean
            if now - self.began > self._unit.mean:
                self.busy = self._work / (now - self.began)

    def review(self, now: float) -> Verdict | None:
        unit, cohort = self._unit, self.cohort
        if now > self._drained_by or now - self._last_end > SILENCE * unit.mean:
            self._probing = True
        if not cohort:
            return None
        if len(cohort) >= SAMPLES[0] and now - cohort[0].started > WINDOW * unit.mean:
            self._seats = len(cohort)
        after = self.reading = read(cohort, now)
        if not after.count:
            self._seats += len(cohort) == self._seats  # all were instant errors
            return None
        if len(cohort) == self._seats and after.mature:
            return self._judge(after, now)
        if after.count >= SAMPLES[0] / 2 and self._slower(after.least_slowdown, after.count):
            if after.lossy:
                return Verdict.LOSSY
            if not self._followed(after.least_slowdown, now):
                return self._flat()
        if now - self._last_end > STUCK * unit.mean and now - cohort[0].started > STUCK * unit.mean:
            return Verdict.STUCK
        return None

    def _judge(self, after: Reading, now: float) -> Verdict:
        if after.lossy:
            return Verdict.LOSSY
        if self._slower(after.slowdown, after.count):
            return Verdict.FOLLOWED if self._followed(after.slowdown, now) else self._flat()
        if self._unit.surprise(after.slowdown * self._unit.mean, after.count) < -SURE:
            return Verdict.FASTER
        return Verdict.RESTORED

    def _slower(self, slowdown: float, count: int) -> bool:
        return slowdown > SAME and self._unit.surprise(slowdown * self._unit.mean, count) > SURE

    def _followed(self, slowdown: float, now: float) -> bool:
        before = read(self._before, now)
        return bool(before.count) and slowdown * SAME**2 < before.slowdown

    def _flat(self) -> Verdict:
        """Latency that did not fall acquits the service only if the concurrency really fell."""
        fell = self.concurrency <= max(self.target, 0.7 * self.crowd)
        return Verdict.FLAT if fell else Verdict.STUCK
