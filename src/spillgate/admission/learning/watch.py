"""One route's baseline latency, and whether it has slowed down since.

While nothing is proven, a route runs under a *ramp*: a limit several times the concurrency that it has
shown it can use. A healthy route outgrows the ramp within a service time or two; a flooded one is kept
from piling up work that would take long to drain.
"""

from __future__ import annotations

from collections import deque
from math import exp, expm1, inf, log, sqrt
from typing import TYPE_CHECKING

from spillgate.admission.lane import Lane, Route
from spillgate.admission.learning.cohort import Reading, Sample, read
from spillgate.admission.learning.estimate import SAMPLES, Baseline, error
from spillgate.admission.limit import HARD_CAP
from spillgate.admission.request import Permit
from spillgate.terms import Outcome

if TYPE_CHECKING:
    from spillgate.admission.learning.bottleneck import Bottleneck
    from spillgate.admission.learning.learner import Learner

SMALLEST_COHORT = 3
FIRST_COHORT = 12
COHORT_WINDOW = 3  # service times: how long a cohort waits to fill
AT_ONCE = 0.25  # seconds, for want of a baseline
SLOW = 2.0  # times the baseline
SURE = 3.0  # standard errors
RAMP_FLOOR = 10
RAMP_GROWTH = 5
YOUNG_GROWTH = 2.5  # while the baseline is not well known, and may be congested
RAMP_MEMORY = 100  # service times, and at least as many seconds


class Watch:
    def __init__(self, learner: Learner, route: Route) -> None:
        self.learner = learner
        self.route = route
        self.own_lane: Lane = route.lane
        self.bottleneck: Bottleneck | None = None
        self.apart = False  # it has shown that it does not share the others' bottleneck
        self.tried = False  # it has been through an experiment
        self.baseline = Baseline()
        self.throughput = 0.0
        self.slowdown = 1.0  # by the latest cohort that told
        self.surprise = 0.0
        self.lossy = False
        self.healthy_cohorts = 0  # in a row, while in a bottleneck
        self.ignore_losses_until = -inf
        self.next_review = -inf
        self.recent: deque[Sample] = deque(maxlen=SAMPLES[1])
        self._cohort: list[Sample] = []
        self._seats = FIRST_COHORT
        self._served = 0
        self._peak = 0.0
        self._reviewed = -inf

    @property
    def busy(self) -> float:
        """The slots that its throughput would fill if it were not congested."""
        return self.throughput * self.baseline.service_time

    @property
    def excess(self) -> float:
        """Seconds that a request takes beyond the baseline."""
        return (self.slowdown - 1) * self.baseline.mean

    @property
    def suspect(self) -> bool:
        return self.lossy or (self.slowdown > SLOW and self.surprise > SURE)

    @property
    def swamped(self) -> bool:
        """A route that starts into overload never shows a healthy latency to compare with, only a backlog."""
        lane = self.route.lane
        young = self.baseline.weight and not self.baseline.known and not self.tried
        return bool(young) and lane.queue.size > lane.in_flight / 2

    @property
    def crowded(self) -> bool:
        return bool(self.baseline.weight) and self.route.lane.in_flight > usual_most(
            1.3 * self.baseline.crowd
        )

    def hung_up(self, sample: Sample, now: float) -> None:
        """A caller that leaves before a healthy request would have ended was not timing out."""
        sample.hung_up = now - sample.started >= (self.baseline.service_time or AT_ONCE)

    def begin(self, permit: Permit, now: float) -> None:
        sample = permit.sample = Sample(self.baseline, now, self.route.lane.in_flight)
        self.recent.append(sample)
        if len(self._cohort) < self._seats:
            self._cohort.append(sample)
        permit.watched = not self.baseline.weight or self.bottleneck is not None
        if self.bottleneck is not None:
            self.bottleneck.begin(sample, now)

    def end(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        sample, permit.sample = permit.sample, None
        assert sample is not None
        sample.took = now - sample.started
        sample.outcome = outcome
        sample.crowd = (sample.crowd + self.route.lane.in_flight + 1) / 2
        self._served += outcome is Outcome.SERVED
        if self.bottleneck is not None:
            self.bottleneck.end(sample, now)
        if now >= self.next_review or not self.baseline.weight:
            self.learner.review(self, now)

    def review(self, now: float) -> None:
        if self.baseline.weight:
            self._judge_cohort(now)
        elif self._cohort:
            self._take_first_baseline(now)
        if self.baseline.weight:
            self._update_ramp(now)
            self.next_review = now + self.baseline.mean / 4

    def _take_first_baseline(self, now: float) -> None:
        """Take it from the very first requests, as soon as most of them have ended: later ones may be congested."""
        cohort, lane = self._cohort, self.own_lane
        oldest = max(now - sample.started if sample.took is None else sample.took for sample in cohort)
        reading = Reading()
        for seen, sample in enumerate(cohort, 1):
            reading.add(sample, now, instant=oldest / 2)
            self.lossy = reading.count >= SMALLEST_COHORT and reading.lossy
            enough = reading.count >= SMALLEST_COHORT or (reading.count and seen == len(cohort))
            if self.lossy or (enough and reading.running <= reading.count / 3):
                self.baseline.learn(reading.latency, reading.spread, reading.crowd, reading.count)
                self._peak = lane.in_flight
                self.throughput = self._served / oldest if oldest else 0.0
                self._reviewed = now - reading.latency
                self.restart()
                return
        if not reading.count and len(cohort) == self._seats:
            self.restart()
        elif self._served:
            self._peak = self._peak or lane.in_flight
            lane.limit.value = min(HARD_CAP, int(RAMP_FLOOR + self._peak + RAMP_GROWTH * self._served))
            lane.service_time = oldest

    def _judge_cohort(self, now: float) -> None:
        cohort, baseline = self._cohort, self.baseline
        if len(cohort) < SMALLEST_COHORT:
            return
        if now - cohort[0].started > COHORT_WINDOW * baseline.service_time:
            self._seats = len(cohort)
        reading = read(cohort, now)
        closed = len(cohort) == self._seats
        if reading.count:
            ripe = closed and reading.mature
            slowdown = reading.slowdown if ripe else reading.least_slowdown
            if ripe or slowdown > max(1.0, self.slowdown):
                self.slowdown = slowdown
                # A young baseline's spread is a guess, so the cohort's own stands in for it.
                known = baseline.known or reading.count < 2 * SMALLEST_COHORT
                spread = baseline.spread if known else reading.spread or 0.0
                self.surprise = log(slowdown) / error(spread, reading.count, baseline.weight)
            if not ripe:
                return
            self.lossy = reading.lossy and reading.count >= SMALLEST_COHORT and now > self.ignore_losses_until
            self.healthy_cohorts = self.healthy_cohorts + 1 if slowdown < 1.2 and self.bottleneck else 0
            if not self.lossy:
                self._learn(reading)
        if closed:
            self.restart()

    def _learn(self, reading: Reading) -> None:
        """Only an experiment may raise a baseline by much: latency under more load counts for little."""
        baseline, crowd = self.baseline, reading.crowd
        weight = float(reading.count)
        if self.slowdown < 1 / SLOW and self.surprise < -SURE - 1 and weight >= baseline.samples_wanted:
            baseline.weight = 0
        elif self.bottleneck is not None:
            return
        elif self.slowdown > 1:
            if self.route.lane.in_flight + self.route.lane.queue.size > usual_most(crowd):
                return
            if baseline.known:
                weight *= min(1.0, usual_most(baseline.crowd) / crowd) ** 4
            elif self.surprise > SURE:
                return
        baseline.learn(reading.latency, reading.spread, crowd, weight)

    def _update_ramp(self, now: float) -> None:
        time, elapsed = self.baseline.service_time, now - self._reviewed
        if elapsed > 0:
            window = time * min(4.0, 1 + 6 / (1 + self.busy))  # longer where requests are few
            self.throughput += (self._served / elapsed - self.throughput) * -expm1(-elapsed / window)
            earned = self.busy * (RAMP_GROWTH if self.baseline.known else YOUNG_GROWTH)
            self._peak = max(earned, self._peak * exp(-elapsed / (RAMP_MEMORY * max(1.0, time))))
            self._served = 0
            self._reviewed = now
        self.own_lane.service_time = time
        self.own_lane.limit.value = min(HARD_CAP, int(RAMP_FLOOR + self._peak))

    def restart(self) -> None:
        self._cohort = []
        self._seats = self.baseline.samples_wanted if self.baseline.weight else FIRST_COHORT

    def acquit(self, allowance: float, now: float) -> None:
        """Start afresh, with room for at least `allowance` requests."""
        self.slowdown, self.surprise, self.lossy, self.tried = 1.0, 0.0, False, True
        self._peak = max(self._peak, allowance - RAMP_FLOOR)
        self.restart()
        self._update_ramp(now)


def usual_most(mean: float) -> float:
    """The most requests that chance commonly puts in flight, around this mean."""
    return 1.1 * mean + 2 * sqrt(mean) + 1
