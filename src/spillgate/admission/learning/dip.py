"""The experiment: lower the concurrency, and see whether latency follows.

If the service is past its knee, draining towards the knee costs no throughput, and fresh requests then
take less time. If the service is only slow, they take as long as the last ones before the cut.
"""

from enum import Enum
from math import log

from spillgate.admission.learning.baseline import Baseline
from spillgate.admission.learning.cohort import Reading, Sample, read
from spillgate.admission.learning.estimate import FEWEST_SAMPLES, error
from spillgate.admission.learning.mix import mix_effect, tenant_skew
from spillgate.terms import Outcome

QUORUM = 4  # samples for any verdict
WINDOW = 8  # service times: how long the cohort waits to fill
SURE = 2.5  # standard errors
SHARE = 0.75  # of the cut that latency is expected to follow: the last requests before it gain from it too
FULLY = 0.8
SILENCE = 12  # service times without any request ending, after which the old work counts as stuck
STUCK = 30  # service times, and at least as many seconds


class Verdict(Enum):
    FOLLOWED = "latency fell"
    FLAT = "latency did not fall"
    UNCLEAR = "latency changed by no more than its noise"
    LOSSY = "most requests still failed or lost their caller"
    STUCK = "nothing finished"


class Dip:
    def __init__(self, target: float, crowd: int, before: list[Sample], unit: Baseline, now: float) -> None:
        """`before` are requests that ran among `crowd`, and `unit` is the baseline of the routes together."""
        self.target = max(1, round(target))
        self.crowd = crowd
        self.before = before
        self.busy = 0.0  # throughput while draining, in slots: the knee, if the service was past it
        self.still_past_knee = False  # latency fell by nearly the whole cut, so it would fall further
        self.cohort: list[Sample] = []
        self.reading = Reading()
        self._skew = 1.0
        self._began = self._last_end = now
        self._unit = unit
        self._work = 0.0
        self._stuck = 0  # old work that will not make way for the cohort
        self._seats = unit.samples_wanted

    @property
    def limit(self) -> int:
        return self.target + self._stuck

    def begin(self, sample: Sample) -> None:
        if len(self.cohort) < self._seats and sample.crowd <= self.limit:
            self.cohort.append(sample)

    def end(self, sample: Sample, now: float) -> None:
        self._last_end = now
        if self._stuck and sample.started <= self._began:
            self._stuck -= 1
        if sample.outcome is Outcome.SERVED:
            self._work += sample.baseline.service_time

    def review(self, in_flight: int, now: float) -> Verdict | None:
        if verdict := self._judge(in_flight, now):
            self._skew = tenant_skew(self.before, self.cohort, now)
            self.reading.scale(self._skew)
        return verdict

    def reading_of(self, baseline: Baseline, now: float) -> Reading:
        """One route's part of the cohort."""
        own = read([sample for sample in self.cohort if sample.baseline is baseline], now)
        own.scale(self._skew)
        return own

    def _judge(self, in_flight: int, now: float) -> Verdict | None:
        time, cohort = self._unit.service_time, self.cohort
        self.busy = self._work / max(time, now - self._began)
        if len(cohort) < QUORUM and now - self._last_end > SILENCE * time and in_flight >= self.limit:
            self._stuck, self._last_end = in_flight, now
        if not cohort:
            return None
        if len(cohort) >= FEWEST_SAMPLES and now - cohort[0].started > WINDOW * time:
            self._seats = len(cohort)
        after = self.reading = read(cohort, now)
        closed = len(cohort) == self._seats
        if after.count < QUORUM:
            self._seats += closed  # the rest were instant errors
        elif after.lossy and after.running == after.count and self._stuck:
            return Verdict.STUCK
        elif closed and after.mature:
            return Verdict.LOSSY if after.lossy else self._compare(after.slowdown, now)
        elif self._compare(after.least_slowdown, now) is Verdict.FLAT:  # waiting could only make it flatter
            return Verdict.LOSSY if after.lossy else Verdict.FLAT
        if now - max(self._last_end, cohort[0].started) > STUCK * max(1.0, time):
            return Verdict.STUCK
        return None

    def _compare(self, slowdown: float, now: float) -> Verdict:
        before, after = read(self.before, now), self.reading
        if not before.count:
            return Verdict.UNCLEAR
        fall = log(before.slowdown / slowdown) - mix_effect(self.before, self.cohort, now)
        cut = log(max(1, self.crowd) / self.limit)
        self.still_past_knee = fall > FULLY * cut > 0
        expected = SHARE * cut
        if self._unit.known:  # latency cannot fall below a true baseline
            expected = min(expected, log(before.slowdown))
        # Waiting in line makes latencies alike, and a fall the plainer.
        seen = max(before.spread or 0, after.spread or 0, self._unit.spread / 2)
        if fall > max(SURE * error(seen, after.count, before.count), expected / 2):
            return Verdict.FOLLOWED
        noise = SURE * error(self._unit.spread, after.count, before.count)
        if expected > 0 and fall < min(expected - noise, expected / 2):
            return Verdict.FLAT
        return Verdict.UNCLEAR
