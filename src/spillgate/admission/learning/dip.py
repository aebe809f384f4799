"""The experiment: lower the concurrency, and see whether latency follows.

If the service is past its knee, draining towards the knee costs no throughput, and fresh requests then
take less time. If the service is only slow, they take as long as before.

Below the knee, throughput falls along with the concurrency, and a full drain could take very long. So the
drain gets only the time that a saturated service would need, which is known once a quarter has drained.
"""

from enum import Enum, auto
from math import inf

from spillgate.admission.learning.cohort import Reading, Sample, read
from spillgate.admission.learning.estimate import Baseline, surprise
from spillgate.terms import Outcome

FEWEST = 4  # samples for any verdict
WINDOW = 8  # service times: how long the cohort waits to fill
SURE = 2.5  # standard errors
SAME = 1.3  # latencies within this factor count as the same
CUT = (2.5, 16)  # the least and the most that a first dip divides the concurrency by
SILENCE = 12  # service times without any request ending, after which the old work counts as stuck
STUCK = 30  # service times


class Verdict(Enum):
    FOLLOWED = auto()  # latency fell, or is as low as the baseline allows at this concurrency
    FLAT = auto()  # latency is high, and did not fall
    LOSSY = auto()  # most requests still fail or lose their caller
    STUCK = auto()  # too little ends to tell


class Dip:
    def __init__(
        self, aim: float, busy: float, crowd: int, before: list[Sample], unit: Baseline, now: float
    ) -> None:
        """Lower the limit to `aim` times the supposed knee, `busy`, from the `crowd` now in flight.

        `before` are the last requests admitted, and `unit` is the baseline of the routes taken together.
        """
        self.crowd = crowd
        self.busy = busy
        self.cohort: list[Sample] = []
        self.reading = Reading()
        self._began = now
        self._aim = aim
        self._before = before
        self._unit = unit
        self._old = crowd  # admitted before the dip, and still running
        self._work = 0.0
        self._last_end = now
        self._drained_by = inf
        self._probing = False
        self._seats = unit.samples_wanted

    @property
    def target(self) -> int:
        wanted = self._aim * self.busy
        if self._aim > 1:
            wanted = min(max(wanted, self.crowd / CUT[1]), self.crowd / CUT[0])
        return max(1, round(wanted))

    @property
    def limit(self) -> int:
        target = self.target
        return max(target, self._old + (target + 1) // 2) if self._probing else target

    def begin(self, sample: Sample) -> None:
        if len(self.cohort) < self._seats:
            self.cohort.append(sample)

    def end(self, sample: Sample, now: float) -> None:
        self._last_end = now
        if sample.started > self._began:
            return
        self._old = max(0, self._old - 1)
        elapsed, time = now - self._began, self._unit.service_time
        if self._drained_by == inf and self._old <= 0.75 * self.crowd:
            self._drained_by = now + 3 * max(elapsed, time / 2)
        if self._aim > 1 and not self.cohort and sample.outcome is Outcome.SERVED:
            # The drain measures the knee better than the trigger could.
            self._work += sample.baseline.service_time
            if elapsed > time and self._old > self.target:
                self.busy = self._work / elapsed

    def review(self, now: float) -> Verdict | None:
        time, cohort = self._unit.service_time, self.cohort
        if now > self._drained_by or now - self._last_end > SILENCE * time:
            self._probing = True
        if not cohort:
            return None
        if len(cohort) >= 2 * FEWEST and now - cohort[0].started > WINDOW * time:
            self._seats = len(cohort)
        after = self.reading = read(cohort, now)
        closed = len(cohort) == self._seats
        if after.count < FEWEST:
            self._seats += closed  # the rest were instant errors
        elif closed and after.mature:
            if after.lossy:
                return Verdict.LOSSY
            return Verdict.FOLLOWED if self._followed(after.slowdown, now) else self._flat()
        elif not self._explained(after.least_slowdown) and not self._fell(after.least_slowdown, now, sure=0):
            return Verdict.LOSSY if after.lossy else self._flat()
        if now - max(self._last_end, cohort[0].started) > STUCK * time:
            return Verdict.STUCK
        return None

    def _followed(self, slowdown: float, now: float) -> bool:
        return self._explained(slowdown) or self._fell(slowdown, now, sure=SURE - 1)

    def _explained(self, slowdown: float) -> bool:
        """Whether a knee at `busy` accounts for this slowdown."""
        ratio = slowdown / max(1.0, min(self.reading.crowd, self.target) / max(1.0, self.busy))
        return ratio < SAME or self._unit.surprise(ratio, self.reading.count) < SURE

    def _fell(self, slowdown: float, now: float, sure: float) -> bool:
        before = read(self._before, now)
        if not before.count or (ratio := before.slowdown / slowdown) < SAME:
            return False
        return surprise(ratio, self._unit.spread, self.reading.count, before.count) > sure

    def _flat(self) -> Verdict:
        """Latency that did not fall acquits the service only if the concurrency really fell."""
        return Verdict.FLAT if self.reading.crowd <= max(self.target, 0.7 * self.crowd) else Verdict.STUCK
