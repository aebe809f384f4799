"""Routes that seem to wait for the same thing. It takes the readings for their controller."""

from collections import deque
from itertools import islice
from math import inf

from spillgate.admission.lane import Lane
from spillgate.admission.limit.baseline import SURE, Baseline
from spillgate.admission.limit.controller import Controller, Decision
from spillgate.admission.limit.measure import LATE, MARGIN, Mark, Measure, Sample, measure
from spillgate.admission.limit.onset import Onset
from spillgate.admission.limit.reading import Reading
from spillgate.admission.limit.route_stats import STUCK, RouteStats
from spillgate.admission.limit.sight import SeenLine
from spillgate.admission.request import FEW

REVIEWS = 8  # in each service time


class Group:
    def __init__(self, lane: Lane, now: float, controller: Controller) -> None:
        self.lane = lane  # the members share this lane only while there is a limit
        self.members: dict[RouteStats, Mark] = {}  # with their counts from when they turned late
        self.controller = controller
        self.line = SeenLine()
        self.next_review, self.last_start = -inf, now
        self.mean_time = 0.0  # of the last reading
        self._cohorts: deque[list[Sample]] = deque([[]])  # only the last takes new requests

    @property
    def limited(self) -> bool:
        return self.controller.limit is not None

    @property
    def baselines(self) -> list[Baseline]:
        return [each for stats in self.members for each in stats.known]

    def add(self, stats: RouteStats, since: Mark) -> None:
        if not self.members:
            late = (each for each in stats.running if each.started >= since.at and each.baseline.value)
            self._cohorts[0] = list(islice(late, FEW))
        elif not self.limited:  # what the others have shown may be only a part of the onset
            self.controller.onset, self.controller.slowdown = Onset(), LATE
        if self.limited and self.baselines and not stats.baseline.value:
            stats.borrow(self.mean_time, self.controller.latency, self.last_start)
        self.members[stats] = since

    def remove(self, stats: RouteStats) -> None:
        del self.members[stats]
        for cohort in (*self._cohorts, self.controller.dip.cohort):
            cohort[:] = [each for each in cohort if each.baseline not in stats.baselines]
        stats.leave_group()

    def latency_beside(self, stats: RouteStats, now: float) -> float:
        """How long the requests of the other members take at present, at the most."""
        others = (each for each in self.members if each is not stats)
        return max(max(each.age(1 / 2, now), *(kind.latency for kind in each.baselines)) for each in others)

    def explains(self, stats: RouteStats, now: float) -> bool:
        """Whether this queue could be why a route is late: it is neither far quicker nor far slower.

        But long work of a lower tier stays with short work of a higher one, which it would crowd out.
        """
        own, baseline, tiers = stats.age(1 / 2, now), stats.baseline, [each.tier for each in self.members]
        is_quick = stats.tier <= min(tiers) and FEW * max(own, baseline.latency) < self.mean_time
        is_slow = own >= STUCK * (self.latency_beside(stats, now) + baseline.value)
        return not (baseline.value and (is_quick or (is_slow and stats.tier >= max(tiers))))

    def is_passed_by(self, own: Baseline) -> bool:
        """Whether this work is on time, although other work has a wait that is long enough to show in it."""
        late = (each for each in self.baselines if each.latency > MARGIN * each.value)
        return own.latency < MARGIN * own.value and any(2 * each.wait > own.value for each in late)

    def begin(self, sample: Sample) -> None:
        """Put a request that has begun into a cohort."""
        self.last_start, cohort, controller = sample.started, self._cohorts[-1], self.controller
        is_behind_a_pile = self.lane.in_flight - self.lane.stuck > 2 * (controller.limit or inf) + 1
        if not sample.baseline.value or controller.dip.takes(sample) or is_behind_a_pile:
            return
        is_closed = len(cohort) >= FEW and sample.started > cohort[0].started + controller.latency / 2
        if is_closed and len(self._cohorts) < FEW:
            self._cohorts.append([sample])
        elif not is_closed and len(cohort) < SURE:
            cohort.append(sample)

    def review(self, queued: int, now: float, wall: float) -> Decision:
        """Take a reading of the members, and return the controller's decision on it."""
        controller, was_limited, had_risen = self.controller, self.limited, self.controller.onset.rose
        front = max(stats.front for stats in self.members)
        for stats in self.members:
            stats.front = front if stats.is_stalled(now) else stats.front
            stats.dips_until = controller.dip.ends + controller.latency / 2
            if now - stats.mark.at > stats.baseline.value > 0:  # it has had no requests to review it
                stats.review(now)
        timed = self._next_cohort(now), controller.dip.conclude(self.baselines, now)
        reading = Reading(self.members, now, wall, queued, self.lane.waits.shed_below > 0, self.line, *timed)
        decision = controller.review(reading)
        if self.limited and not was_limited:
            self._cohorts.append([])
        for baseline in self.baselines if controller.onset.rose and not had_risen else ():
            baseline.least = 1.0  # more is served than while it was learned, so there was no queue then
        for baseline in self.baselines if decision.slower != 1 else ():
            baseline.adopt(decision.slower, is_least=self.limited)
            self._cohorts = deque([[]])
        self.mean_time, self.line.service_time = reading.mean_time, reading.service_time
        self.next_review = now + min(self.mean_time / REVIEWS, self.line.first_piece or inf)
        return decision

    def _next_cohort(self, now: float) -> Measure:
        """What the oldest cohort shows. Once that is complete, it is dropped."""
        cohorts = self._cohorts
        while len(cohorts) > 1 and not cohorts[0]:
            cohorts.popleft()
        found = measure(cohorts[0], now) if len(cohorts) > 1 else Measure()
        if found.complete:
            cohorts.popleft()
        # Where long and short work share a queue, its wait comes and goes, so a prompt one proves nothing.
        return found if len(self.baselines) == 1 else found._replace(quickest=inf)
