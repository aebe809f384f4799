"""Times one route, a cohort at a time: to learn its baseline, and to notice when it has slowed down."""

from __future__ import annotations

from collections import deque
from math import inf, log
from typing import TYPE_CHECKING

from spillgate.admission.learning.baseline import Baseline
from spillgate.admission.learning.cohort import TINY, Reading, Sample, read
from spillgate.admission.learning.estimate import FEWEST_SAMPLES, MOST_SAMPLES, error, usual_most
from spillgate.admission.learning.ramp import Ramp
from spillgate.admission.request import Permit
from spillgate.admission.route import Route
from spillgate.terms import SERVED, Outcome

if TYPE_CHECKING:
    from spillgate.admission.learning.bottleneck import Bottleneck
    from spillgate.admission.learning.learner import Learner

SMALLEST_COHORT = 3
WINDOW = 3  # service times: how long a cohort waits to fill
AT_ONCE = 0.25  # seconds: for want of a baseline, a caller that leaves sooner was not timing out
HEALTHY, SLOW = 1.2, 2.0  # times the baseline
SURE = 3.0  # standard errors
REST = 0.05  # seconds
FEW = 6  # in flight
TIMED_OUT = 1 / 8  # of a first reading that mostly failed or timed out, and so is not the length of the work


class Watch:
    def __init__(self, learner: Learner, route: Route) -> None:
        self.learner = learner
        self.route = route
        self.own_lane = route.lane
        self.baseline = Baseline()
        self.ramp = Ramp()
        self.recent: deque[Sample] = deque(maxlen=MOST_SAMPLES)
        self.next_review = -inf
        # What the latest cohort showed:
        self.slowdown = 1.0
        self.surprise = 0.0  # standard errors; 0 until a cohort has been read
        self.lossy = False
        self.slow_since = inf  # every cohort since then has been slow
        # The learner's record of it:
        self.bottleneck: Bottleneck | None = None
        self.healthy_cohorts = 0  # in a row, while in a bottleneck
        self.apart = False  # it has shown that it does not share the others' bottleneck
        self.tied = False  # it slowed again once set apart, so only the shared limit keeps it healthy
        self.born_congested = False  # its first baseline was taken during an experiment on other routes
        self.tried = False  # it has been through an experiment
        self.ignore_losses_until = -inf
        self._resting = False
        self._cohort: list[Sample] = []
        self._seats = FEWEST_SAMPLES

    @property
    def busy(self) -> float:
        """The slots that its throughput would fill if it were not congested."""
        return self.ramp.throughput * self.baseline.service_time

    @property
    def excess(self) -> float:
        """Seconds that a request takes beyond the baseline."""
        return (self.slowdown - 1) * self.baseline.mean

    @property
    def quick(self) -> bool:
        """Whether looking after each request would cost as much as the request."""
        return self.baseline.known and self.baseline.mean < 2 * TINY

    @property
    def suspect(self) -> bool:
        return self.lossy or (self.slowdown > SLOW and self.surprise > SURE)

    def begin(self, permit: Permit, now: float) -> None:
        crowd = self.route.lane.in_flight
        if self._resting:
            if crowd == 1 and len(self._cohort) == self._seats:
                return
            if crowd > 1:
                self._resting, self.next_review = False, now
        sample = permit.sample = Sample(self.baseline, now, crowd, crowd, permit.request.tenant)
        self.recent.append(sample)
        if len(self._cohort) < self._seats:
            self._cohort.append(sample)
        if self.bottleneck is not None:
            self.bottleneck.begin(sample, now)
        permit.watched = (self.bottleneck is not None and not self.quick) or not self.baseline.weight

    def hung_up(self, sample: Sample, now: float) -> None:
        """A caller that leaves at once was not timing out."""
        sample.hung_up = now - sample.started >= (self.baseline.instant or AT_ONCE)

    def end(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        sample, permit.sample = permit.sample, None
        if outcome is SERVED:
            self.ramp.served += 1
        if sample is None or sample.baseline is not self.baseline:  # the latter began under other settings
            return
        sample.took = now - sample.started
        sample.outcome = outcome
        sample.crowd_at_end = self.route.lane.in_flight + 1
        if self.bottleneck is not None:
            self.bottleneck.end(sample, now)
        if now >= self.next_review:
            self.learner.review(self, now)

    def review(self, now: float) -> None:
        if self.baseline.weight:
            self._judge_cohort(now)
        elif self._cohort:
            self._take_first_baseline(now)
        if self.baseline.weight:
            self._set_ramp(now)
            # A quick route that runs one request at a time has nothing to limit, and is timed less often.
            self._resting = self.quick and self.bottleneck is None and self.route.lane.in_flight <= 1
            self.next_review = now + (REST if self._resting else self.baseline.mean / 4)

    def acquit(self, allowance: float, now: float) -> None:
        """Start afresh, with room for at least `allowance` requests."""
        self.slowdown, self.surprise, self.lossy, self.tried = 1.0, 0.0, False, True
        self.slow_since, self.born_congested = inf, False
        self.ramp.allow(allowance)
        self._next_cohort()
        self._set_ramp(now)

    def _set_ramp(self, now: float) -> None:
        if self.born_congested and self.learner.experimenting:  # its growth would spoil the experiment
            return
        self.ramp.update(self.baseline, now)
        self.own_lane.limit.set(self.ramp.limit)
        self.own_lane.service_time = self.baseline.service_time

    def _next_cohort(self) -> None:
        self._cohort = []
        self._seats = self.baseline.samples_wanted if self.baseline.weight else FEWEST_SAMPLES

    def _take_first_baseline(self, now: float) -> None:
        """Use the very first requests, as soon as most of them have ended. Later ones may be congested."""
        cohort, lane = self._cohort, self.own_lane
        longest = max(TINY, *(now - each.started if each.took is None else each.took for each in cohort))
        reading = Reading()
        for seen, sample in enumerate(cohort, 1):
            reading.add(sample, now, instant=longest / 2)
            self.lossy = reading.count >= SMALLEST_COHORT and reading.lossy
            enough = reading.count >= SMALLEST_COHORT or (reading.count and seen == len(cohort))
            if self.lossy or (enough and reading.running <= reading.count / 3):
                if self.lossy:
                    reading.scale(TIMED_OUT)
                self.baseline.learn(reading, reading.count, reading.crowd)
                self.born_congested = self.learner.experimenting
                self.ramp.start(lane.in_flight, longest, now)
                self._next_cohort()
                return
        if not reading.count and len(cohort) == self._seats:
            self._next_cohort()
        elif self.ramp.served or self.learner.experimenting:
            # Until something is served, slow and congested look the same, unless other routes are slow.
            lane.limit.set(self.ramp.first_limit(lane.in_flight))
            lane.service_time = longest

    def _judge_cohort(self, now: float) -> None:
        cohort = self._cohort
        if len(cohort) < SMALLEST_COHORT:
            return
        if now - cohort[0].started > WINDOW * self.baseline.service_time:
            self._seats = len(cohort)
        reading, closed = read(cohort, now), len(cohort) == self._seats
        if not (closed and reading.mature):
            # Bad news need not wait: however the rest end, the cohort is at least this slow.
            if reading.count and reading.least_slowdown > max(1.0, self.slowdown):
                self._note(reading, reading.least_slowdown, now)
            return
        if reading.count:
            self._note(reading, reading.slowdown, now)
            self.lossy = reading.lossy and reading.count >= SMALLEST_COHORT and now > self.ignore_losses_until
            healthy = self.bottleneck is not None and 1 / HEALTHY**2 < self.slowdown < HEALTHY
            self.healthy_cohorts = self.healthy_cohorts + 1 if healthy else 0
            reading = self._least_crowded(reading, now)
            if weight := self._weight_of(reading):
                self.baseline.learn(reading, weight, reading.crowd)
        self._next_cohort()

    def _note(self, reading: Reading, slowdown: float, now: float) -> None:
        # A young baseline's spread is a guess, so the cohort's own stands in for it.
        guess = not self.baseline.known and reading.count >= 2 * SMALLEST_COHORT
        spread = (reading.spread or 0.0) if guess else self.baseline.spread
        self.slowdown = slowdown
        self.slow_since = min(self.slow_since, now) if slowdown > HEALTHY else inf
        self.surprise = log(slowdown) / error(spread, reading.count, self.baseline.weight)

    def _least_crowded(self, reading: Reading, now: float) -> Reading:
        """A service with few slots queues even when calm. Requests that found it emptiest show its pace."""
        if reading.crowd >= FEW:
            return reading
        most = max(0.7 * self.baseline.crowd, min(sample.crowd for sample in self._cohort))
        emptiest = read((sample for sample in self._cohort if sample.crowd <= most), now)
        return emptiest if emptiest.count and emptiest.mature else reading

    def _weight_of(self, reading: Reading) -> float:
        """How much a cohort tells of the baseline. Only an experiment may raise that by much."""
        baseline, lane = self.baseline, self.route.lane
        if (
            self.slowdown < 1 / SLOW
            and self.surprise < -SURE - 1
            and reading.count >= baseline.samples_wanted
        ):
            baseline.weight = 0  # the service has become faster, which needs no experiment
            return reading.count
        if self.lossy or self.bottleneck is not None:
            return 0
        if self.slowdown <= 1:
            return reading.count
        if lane.in_flight + lane.queue.size > usual_most(reading.crowd):  # work is piling up
            return 0
        if not baseline.known:
            return reading.count if self.surprise < SURE else 0
        return reading.count * min(1.0, usual_most(baseline.crowd) / reading.crowd) ** 4
