"""Keeps a proven bottleneck a little past its knee.

With N in flight and latency s times the baseline, N / s slots are doing useful work. Past the knee that is
the knee itself; below it, it is N. So a limit of GAIN * N / s settles at GAIN times the knee from either side.
"""

from spillgate.admission.learning.cohort import Reading, Sample
from spillgate.admission.learning.estimate import Estimate

GAIN = 1.5
PRECISION = 0.15
SAMPLES = (8, 150)
ROUND = (3, 15)  # baselines
SURE = 2.5  # standard errors
MEMORY = 4  # rounds
COLLAPSE = 0.7  # a knee that falls to this share of the proven one calls for a new experiment


class Hold:
    def __init__(self, knee: float, unit: Estimate, now: float) -> None:
        self._unit = unit
        self._wanted = min(SAMPLES[1], max(SAMPLES[0], round((unit.spread / PRECISION) ** 2)))
        self.knee = Estimate(max(1.0, knee), self._wanted / 2, unit.spread)
        self.slowdown = 1.0
        self.doubtful = False
        self.last_full = now
        self._proven = self.knee.mean
        self._start_round(now)

    @property
    def limit(self) -> int:
        return max(1, round(GAIN * self.knee.mean))

    def _start_round(self, now: float) -> None:
        self._began = self._updated = now
        self._area = 0.0  # slot-seconds
        self._reading = Reading()

    def note_in_flight(self, in_flight: int, now: float) -> None:
        """`in_flight` is the count that has stood since the last call."""
        self._area += in_flight * (now - self._updated)
        self._updated = now
        if in_flight >= self.limit:
            self.last_full = now

    def end(self, sample: Sample, now: float) -> None:
        self._reading.add(sample, now, sample.baseline.mean / 2)

    def review(self, now: float) -> None:
        reading, elapsed = self._reading, now - self._began
        rounds = elapsed / self._unit.mean
        if rounds < ROUND[0] or (reading.count < self._wanted and rounds < ROUND[1]):
            return
        full = self.last_full > self._began
        if reading.count:
            self.slowdown = reading.slowdown
            self._learn(self._area / elapsed / self.slowdown, reading.count, full)
        self.doubtful = full and (
            not reading.count or reading.lossy or self.knee.mean < COLLAPSE * self._proven
        )
        self._start_round(now)

    def _learn(self, useful: float, count: int, full: bool) -> None:
        knee = self.knee
        if useful <= 0 or (useful < knee.mean and not (full and self.slowdown > GAIN)):
            return  # demand was short, which says nothing about the knee
        if abs(knee.surprise(useful, count)) > SURE:
            knee.replace(useful, count)
        else:
            knee.weight = min(knee.weight, MEMORY * count)
            knee.blend(useful, count)
        self._proven = max(self._proven, knee.mean)
