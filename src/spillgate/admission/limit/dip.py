"""When the limit is cut to measure the baseline again, how deeply, and for how long.

Under a limit every request waits a little, so none shows the baseline. Work may get cheaper or dearer
meanwhile, and a process that started in a flood has never seen it without a queue. So now and then the limit
is at least halved, and the requests that begin once the queue has drained are timed.

That only works if all processes that fill the queue dip together. They do so without talking, at multiples of
a power of two seconds on the wall clock. All see about the same latency, and so choose about the same period;
where two periods differ, the longer is a multiple of the shorter.
"""

from math import ceil, inf, log2

from spillgate.admission.limit.baseline import MEMORY, Baseline
from spillgate.admission.limit.measure import MARGIN, Measure, Sample, measure

DEPTH, DEEPEST = 0.5, 0.15  # the share of the requests in flight that a dip keeps: at most, and at the least
SOON, SELDOM = 3, 24  # latencies between dips: while the baseline is in doubt, and otherwise
FEWEST = 3  # slots that a dip keeps, unless that is over half. It times twice as many requests, if it can.
LONGEST = 1.5  # latencies for which it waits for those


class Dip:
    def __init__(self, wall: float) -> None:
        self.limit = 0
        self.cohort: list[Sample] = []
        self.until = self.ends = self._opens = -inf
        self._length = 0.0
        self._wall = wall

    def is_due(self, wall: float, latency: float, in_doubt: bool) -> bool:
        """Whether a shared instant has just passed. Call it at every review."""
        period = 2.0 ** ceil(log2((SOON if in_doubt else SELDOM) * latency))
        before, self._wall = self._wall, wall
        return wall // period != before // period and wall % period < latency

    def begin(self, in_flight: int, share: float, latency: float, now: float) -> None:
        """Cut to `share` of `in_flight`. The rest drain, and then one turnover of the slots is timed."""
        depth = max(DEEPEST, min(DEPTH, share))
        self.limit = max(1, round(depth * in_flight), min(FEWEST, in_flight // 2))
        self.cohort, self._opens, self._length = [], now + (1 - depth) * latency, depth * latency
        self.until = self._opens + LONGEST * latency
        # On a shared CPU, a crowd slows those that began before it. So the limit returns in two steps.
        self.ends = self.until + self._length

    def takes(self, sample: Sample) -> bool:
        """Whether the request began during the dip. It joins the cohort if the queue had drained by then."""
        if sample.started >= self.ends:
            return False
        if self._opens <= sample.started < self.until and len(self.cohort) < MEMORY:
            self.cohort.append(sample)
            if len(self.cohort) == min(2 * FEWEST, self.limit + 1):
                self.until = min(self.until, max(sample.started, self.cohort[0].started + self._length))
                self.ends = self.until + self._length
        return True

    def conclude(self, baselines: list[Baseline], now: float) -> Measure | None:
        """Once each route's part of the cohort is complete, move its baseline towards what that shows."""
        if not self.cohort or now < self.until:
            return None
        cohort, kinds = self.cohort, {each.baseline for each in self.cohort}
        own = {kind: measure([each for each in cohort if each.baseline is kind], now) for kind in kinds}
        if not all(each.complete for each in own.values()):
            return None
        self.cohort, whole = [], measure(cohort, now)
        for baseline in baselines if whole.size else ():
            part = own.get(baseline, Measure())
            others = min(1, len(own) - (baseline in own))  # the other routes' requests count as one more
            if size := part.size + others:
                total = part.slowdown * part.size + min(whole.slowdown, MARGIN) * others
                baseline.remeasure(total / size, part.quickest, size)
        return whole if whole.size else None
