"""Hears of one route's requests. It sets the route's ramp, and asks for a look when concurrency has grown.

Until it is known whether a crowd is a flood, the *ramp* keeps it from piling up inside the service. It is
about twice the concurrency that throughput explains, and may delay a request but never refuses one. More than
that is lent readily only to the most valuable work: a lower tier, or a tenant that has most of the lane,
waits longer.
"""

from collections import deque
from collections.abc import Callable
from math import inf

from spillgate.admission.in_force import HARD_CAP
from spillgate.admission.lane import Permit, Route
from spillgate.admission.limit.baseline import SURE
from spillgate.admission.limit.first_pieces import FirstPieces
from spillgate.admission.limit.group import REVIEWS, Group
from spillgate.admission.limit.measure import FELT, SLIGHT
from spillgate.admission.limit.route_stats import RouteStats, by_chance
from spillgate.admission.passes import Passes, kind_of
from spillgate.admission.request import FEW
from spillgate.admission.scheduler import Scheduler
from spillgate.terms import Outcome

RAMP, RAMP_FLOOR = 2.2, 10  # the ramp over the slots that are busy, and the least that it is
LEAST_DELAY, COLD_DELAY = 0.25, 1.0  # seconds that it may delay any request, and one of a new route
MOST_DELAY, COLD_LESSER_DELAY = 8, 60.0  # for lesser work: in service times, and at most in seconds
QUICK = 0.001  # seconds: quicker routes get no looks, and pass the event loop's queue

Kinds = deque[tuple[str | None, int]]  # the tenants and tiers of the last requests to begin, on any route
FollowUp = Callable[["RouteWatch", float], None]  # what the learner does after a route's review


class RouteWatch:
    def __init__(self, route: Route, scheduler: Scheduler, kinds: Kinds, follow_up: FollowUp) -> None:
        self.route = route
        self.own_lane = route.lane  # under the ramp; the route is in it while it has no limit
        self.stats = RouteStats()
        self.passes = Passes(route, route.lane, self.stats, scheduler)
        self.end_calm = self.passes.end_calm
        self.group: Group | None = None
        self.apart_from: Group | None = None  # a group that it has been found not to wait with
        self.alike_at = 0.0  # when it last seemed to wait as the rest of its group does
        self.excused_until = -inf  # its requests are long polls, so its lateness says nothing until then
        self._kinds, self._follow_up = kinds, follow_up
        self._next_review = -inf
        self.set_ramp(0.0)

    def offered(self, now: float) -> bool:
        """Note an arrival. Returns whether the request earns passes."""
        if now >= self._next_review or self.passes.is_crowded():
            self._next_review = now
            self.review(now)
        return self.passes.earned > 0

    def begin(self, permit: Permit, now: float) -> None:
        stats, request, is_fresh = self.stats, permit.request, not permit.worked
        stats.begun, stats.tier = stats.begun + is_fresh, request.criticality
        number, on_passes = is_fresh * stats.begun, len(self.passes.running)
        self._kinds.append(kind := kind_of(request))
        sample = permit.sample = stats.begin(now - permit.worked, kind, number, on_passes, is_fresh)
        if self.group is not None and is_fresh:
            self.group.begin(sample)
            permit.watched |= not self.group.limited  # callers who hang up are a sign of a queue

    def first_piece(self, permit: Permit, now: float) -> None:
        if permit.sample is not None and permit.sample.number:
            pieces = self.stats.first_pieces = self.stats.first_pieces or FirstPieces()
            pieces.note(permit.sample, self.stats.running, now)

    def end(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        if (sample := permit.sample) is not None:  # else it began under a fixed limit
            permit.sample = None
            self.stats.end(sample, outcome, permit.hung_up and self.route.lane is self.own_lane, now)
        self.review(now)

    def review(self, now: float) -> None:
        if now < self._next_review:
            return
        stats, passes = self.stats, self.passes
        passes.count_finished()
        stats.learning = self.group is None and (stats.baseline.count < SURE or not self.own_lane.queue.size)
        stats.review(now)
        time = stats.baseline.value
        self.route.quick = 0 < time < QUICK
        # Reviewing quick work eight times in each service time would cost more than the work.
        least = QUICK if self.route.lane.queue.size else FEW * QUICK / 2
        self._next_review = now + max(time / REVIEWS, least, passes.review(self.group is None, now))
        if (pieces := stats.streams) is not None:
            self._next_review = min(self._next_review, now + pieces.usual / 2)
        self.set_ramp(now)
        self._follow_up(self, now)

    def wants_a_look(self, last_look: float, now: float) -> bool:
        """Yes if the route is crowded or late; but seldom once it is shed with no queue in sight."""
        stats, usual, lane = self.stats, self.stats.mark.busy, self.route.lane
        is_crowded = len(stats.running) + self.own_lane.queue.size > usual + 2 * by_chance(usual) + FEW / 2
        gap = FEW if lane.waits.shed_below and not lane.limit.bottleneck else 1 / REVIEWS
        is_due = now - last_look >= max(gap * stats.service_time(now), QUICK)
        return is_due and not self.route.quick and (is_crowded or self.group is not None)

    def set_ramp(self, now: float) -> None:
        lane, stats, baseline = self.own_lane, self.stats, self.stats.baseline
        time = self.route.service_time = lane.waits.service_time = baseline.value
        if not time:  # as in TCP's slow start, each request that ends lets in two
            ramp = RAMP_FLOOR + max(0, stats.begun - len(stats.running))
        elif self.group is None:  # a queue that nobody feels may as well be inside
            ramp = int(max(RAMP_FLOOR, RAMP * stats.busy + by_chance(stats.busy), FELT * stats.throughput))
        else:  # it may be only slower, and is given room for that
            slower = min(self.group.controller.onset.level, max(1.0, baseline.latency / time))
            ramp = max(FEW // 2, int(RAMP * stats.busy * slower + by_chance(stats.busy)))
        lane.limit.set(HARD_CAP if now < self.excused_until else min(HARD_CAP, ramp + stats.stuck))
        lane.limit.rate = stats.throughput
        age = stats.age(2 / FEW, now) if lane.queue.size else 0.0
        if age > time > 0 and baseline.latency > SLIGHT * time and stats.stuck < FEW:
            lane.delay = max(LEAST_DELAY, min(age, MOST_DELAY * time))
        else:
            lane.delay = max(LEAST_DELAY, min(COLD_DELAY, (time or inf) * (baseline.count < SURE)))
        kinds = set(self._kinds if lane.queue.size else ())
        lane.top_tier, lane.shared = max((tier for _, tier in kinds), default=0), len(dict(kinds)) > 1
        lane.lesser_delay = max(lane.delay, min(COLD_LESSER_DELAY, MOST_DELAY * max(time or inf, age)))
