"""One route's baseline latency, and whether it has slowed down since.

While nothing is proven, a route runs under a *ramp*: a limit several times the concurrency that it has
shown it can use. A healthy route outgrows the ramp within a service time or two; a flooded one is kept
from piling up work that would take long to drain.
"""

from __future__ import annotations

from collections import deque
from math import exp, expm1, inf
from typing import TYPE_CHECKING

from spillgate.admission.lane import Lane, Route
from spillgate.admission.learning.cohort import Reading, Sample, read
from spillgate.admission.learning.estimate import Estimate
from spillgate.admission.limit import HARD_CAP
from spillgate.admission.request import Permit
from spillgate.terms import Outcome

if TYPE_CHECKING:
    from spillgate.admission.learning.bottleneck import Bottleneck
    from spillgate.admission.learning.learner import Learner

COHORT = 24
SMALLEST_COHORT = 3
COHORT_WINDOW = 3  # baselines: how long a cohort waits to fill
SLOW = 2.0  # times the baseline
SURE = 3.0  # standard errors
RAMP_FLOOR = 10
RAMP_GROWTH = 5
RAMP_MEMORY = 100  # baselines, and at least as many seconds
PRIOR = 4  # samples' worth of belief that latency spreads as an exponential's does


class Watch:
    def __init__(self, learner: Learner, route: Route) -> None:
        self.learner = learner
        self.route = route
        self.own_lane: Lane = route.lane
        self.bottleneck: Bottleneck | None = None
        self.apart = False  # it has shown that it does not share the others' bottleneck
        self.baseline = Estimate()
        self.busy = 0.0  # slots that its throughput would fill at the baseline latency
        self.slowdown = 1.0  # by the latest cohort that told
        self.surprise = 0.0
        self.lossy = False
        self.ignore_losses_until = -inf
        self.next_review = -inf
        self.recent: deque[Sample] = deque(maxlen=COHORT)
        self._cohort: list[Sample] = []
        self._seats = SMALLEST_COHORT
        self._crowding = 0  # in flight, summed over the cohort's admissions
        self._usual_crowding = Estimate()
        self._variance = Estimate(1.0, PRIOR)
        self._served = 0
        self._peak = 0.0
        self._reviewed = -inf

    @property
    def excess(self) -> float:
        """Seconds that a request takes beyond the baseline."""
        return (self.slowdown - 1) * self.baseline.mean

    @property
    def suspect(self) -> bool:
        return self.lossy or (self.slowdown > SLOW and self.surprise > SURE)

    def begin(self, permit: Permit, now: float) -> None:
        sample = permit.sample = Sample(self.baseline, now)
        self.recent.append(sample)
        if len(self._cohort) < self._seats:
            self._cohort.append(sample)
            self._crowding += self.route.lane.in_flight
        permit.watched = not self.baseline.weight
        if self.bottleneck is not None:
            self.bottleneck.begin(sample, now)

    def end(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        sample, permit.sample = permit.sample, None
        assert sample is not None
        sample.took = now - sample.started
        sample.outcome = outcome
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
        ages = [now - sample.started if sample.took is None else sample.took for sample in self.recent]
        reading = read(self._cohort, now, instant=max(ages) / 2)
        if len(self._cohort) == self._seats and not reading.count:
            self.restart()
        elif (reading.count and reading.mature) or (len(self._cohort) == self._seats and reading.lost == reading.count):
            self._adopt_first(reading, now)

    def _adopt_first(self, reading: Reading, now: float) -> None:
        self.baseline.replace(reading.latency, reading.count)
        self.lossy = reading.lossy and reading.count >= SMALLEST_COHORT
        self._usual_crowding.replace(self.route.lane.in_flight, reading.count)
        self._peak = self.route.lane.in_flight / RAMP_GROWTH
        self._reviewed = now - reading.latency
        self.restart()

    def _judge_cohort(self, now: float) -> None:
        cohort, baseline = self._cohort, self.baseline
        if len(cohort) < SMALLEST_COHORT:
            return
        if now - cohort[0].started > COHORT_WINDOW * baseline.mean:
            self._seats = len(cohort)
        reading = read(cohort, now)
        closed = len(cohort) == self._seats
        if reading.count:
            ripe = closed and reading.mature
            latency = reading.latency if ripe else reading.least_latency
            if ripe or latency > baseline.mean * max(1.0, self.slowdown):
                self.slowdown = latency / baseline.mean
                self.surprise = baseline.surprise(latency, reading.count)
            if not ripe:
                return
            self.lossy = reading.lossy and reading.count >= SMALLEST_COHORT and now > self.ignore_losses_until
            if not self.suspect:
                self._learn(reading, self._crowding / len(cohort))
        if closed:
            self.restart()

    def _learn(self, reading: Reading, crowding: float) -> None:
        """Only an experiment may raise a baseline by much: latency under more load counts for little."""
        baseline, usual = self.baseline, self._usual_crowding
        if self.slowdown < 1 / SLOW and self.surprise < -SURE and reading.count >= COHORT / 2:
            baseline.replace(reading.latency, reading.count)
            usual.replace(crowding, reading.count)
        elif self.bottleneck is None:
            weight = reading.count * min(1.0, (usual.mean + 3) / (crowding + 3)) ** 2
            deviation = reading.squares / reading.count - reading.least_latency**2
            baseline.blend(reading.latency, weight)
            usual.blend(crowding, weight)
            self._variance.blend(max(0.0, deviation) / baseline.mean**2, weight)
            baseline.spread = self._variance.mean**0.5

    def _update_ramp(self, now: float) -> None:
        mean, elapsed = self.baseline.mean, now - self._reviewed
        if elapsed > 0:
            faded = -expm1(-elapsed / mean)
            self.busy += (self._served * mean / elapsed - self.busy) * faded
            self._peak = max(self.busy, self._peak * exp(-elapsed / (RAMP_MEMORY * max(1.0, mean))))
            self._served = 0
            self._reviewed = now
        self.own_lane.service_time = mean
        self.own_lane.limit.value = min(HARD_CAP, int(RAMP_FLOOR + RAMP_GROWTH * self._peak))

    def restart(self) -> None:
        self._cohort = []
        self._seats = COHORT if self.baseline.weight else SMALLEST_COHORT
        self._crowding = 0

    def acquit(self, allowance: float, now: float) -> None:
        """Start afresh, with room for at least `allowance` requests."""
        self.slowdown, self.surprise, self.lossy = 1.0, 0.0, False
        self._peak = max(self._peak, (allowance - RAMP_FLOOR) / RAMP_GROWTH)
        self.restart()
        self._update_ramp(now)
