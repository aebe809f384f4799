"""Keeps a proven bottleneck a little past its knee.

By Little's law, throughput X at the baseline service time S fills X * S slots. Past the knee that is the
knee itself; below it, it is the limit. So a limit of GAIN * X * S settles at GAIN times the knee from either
side. Concurrency over slowdown measures the same thing with other errors; the larger of the two is taken,
since too low a limit loses goodput and a slightly high one only adds latency.
"""

from spillgate.admission.learning.cohort import Reading, Sample
from spillgate.admission.learning.estimate import Baseline, Estimate
from spillgate.terms import Outcome

GAIN = 1.5
ROUND = (3, 15)  # service times
SURE = 3.0  # standard errors
MEMORY = 10  # rounds
COLLAPSE = 0.7  # a knee that falls to this share of the proven one calls for a new experiment


class Hold:
    def __init__(self, knee: float, unit: Baseline, now: float) -> None:
        self.knee = Estimate(max(1.0, knee), unit.samples_wanted / 2, unit.spread)
        self.slowdown = 1.0
        self.rounds = 0  # in which the limit was reached
        self.doubtful = False
        self.last_full = now
        self._unit = unit
        self._proven = self.knee.mean
        self._start_round(now)

    @property
    def limit(self) -> int:
        return max(1, round(GAIN * self.knee.mean))

    def _start_round(self, now: float) -> None:
        self._began = self._updated = now
        self._area = 0.0  # slot-seconds held
        self._work = 0.0  # slot-seconds that the requests served would have needed
        self._reading = Reading()

    def note_in_flight(self, in_flight: int, now: float) -> None:
        """`in_flight` is the count that has stood since the last call."""
        self._area += in_flight * (now - self._updated)
        self._updated = now
        if in_flight >= self.limit:
            self.last_full = now

    def end(self, sample: Sample, now: float) -> None:
        self._reading.add(sample, now, sample.baseline.mean / 2)
        if sample.outcome is Outcome.SERVED:
            self._work += sample.baseline.service_time

    def review(self, now: float) -> None:
        reading, elapsed = self._reading, now - self._began
        length = elapsed / self._unit.service_time
        if length < ROUND[0] or (reading.count < self._unit.samples_wanted and length < ROUND[1]):
            return
        full = self.last_full > self._began
        self.rounds += full
        if reading.count:
            self.slowdown = reading.slowdown
            self._learn(max(self._work, self._area / self.slowdown) / elapsed, reading.count, full)
        self.doubtful = full and (not reading.count or reading.lossy or self.knee.mean < COLLAPSE * self._proven)
        self._start_round(now)

    def _learn(self, useful: float, count: int, full: bool) -> None:
        knee = self.knee
        if useful <= 0 or (useful < knee.mean and not (full and self.slowdown > GAIN)):
            return  # demand was short, which says nothing about the knee
        if abs(knee.surprise(useful / knee.mean, count)) > SURE:
            knee.replace(useful, count)
        else:
            knee.weight = min(knee.weight, MEMORY * count)
            knee.blend(useful, count)
        if self.rounds <= 3:
            self._proven = max(self._proven, knee.mean)
