"""A stretch of time under one limit, and the work that got done in it."""

from spillgate.admission.learning.cohort import Reading, Sample
from spillgate.terms import Outcome

LATE = 0.1
MOST_USEFUL = 1.25  # of the slots held: more only shows that the baseline is too high


class Round:
    def __init__(self, now: float) -> None:
        self.began = self.ended = now
        self.reading = Reading()
        self._area = 0.0  # slot-seconds held
        self._work = 0.0  # slot-seconds that the requests served would have needed at their baselines

    def note_in_flight(self, in_flight: int, now: float) -> None:
        """`in_flight` is the count that has stood since the last call."""
        if now > self.ended:
            self._area += in_flight * (now - self.ended)
            self.ended = now

    def end(self, sample: Sample, now: float) -> None:
        if now > self.began:
            self.reading.add(sample, now, sample.baseline.instant)
            if sample.outcome is Outcome.SERVED:
                self._work += sample.baseline.service_time

    @property
    def length(self) -> float:
        return self.ended - self.began

    @property
    def crowd(self) -> float:
        """The mean in flight."""
        return self._area / self.length

    @property
    def busy(self) -> float:
        """Throughput, in slots."""
        return self._work / self.length

    @property
    def late(self) -> bool:
        """Whether more than a few callers gave up on their admitted work."""
        return self.reading.lost > max(1, LATE * self.reading.count)

    @property
    def useful(self) -> float:
        """Slots doing useful work, measured by throughput and by latency, which err in different ways.

        The larger is taken: too low a limit loses goodput, and a slightly high one only adds latency.
        """
        return max(0.01, min(MOST_USEFUL * self.crowd, max(self.busy, self.crowd / self.reading.slowdown)))
