"""Hears of one route's requests. It sets the route's ramp, and asks for a look when concurrency has grown."""

from math import inf, sqrt
from typing import Protocol

from spillgate.admission.lane import Lane, Permit, Route
from spillgate.admission.limit.first_pieces import FirstPieces
from spillgate.admission.limit.group import Group
from spillgate.admission.limit.held import GAIN
from spillgate.admission.limit.in_force import HARD_CAP
from spillgate.admission.limit.passes import Passes
from spillgate.admission.limit.route_stats import (
    CHANCE_EVIDENCE,
    FEW,
    LATE,
    RouteStats,
    kind_of,
)
from spillgate.admission.limit.timing import UNSURE, Mark
from spillgate.admission.scheduler import Scheduler
from spillgate.terms import SERVED, Outcome

ABANDONED = Outcome.ABANDONED

QUICK = 0.001  # seconds: quicker routes are not watched for hang-ups, and pass the event loop's queue
COLD_DELAY = 1.0  # seconds that the ramp may delay a request, while the route is young
COLD_WAIT = 20.0  # seconds that it may do so in a growing crowd, while nothing at all has been served
LESSER_WAIT = 4  # service times that the ramp may delay a lower tier, while those ahead are overdue
YOUNG = 5  # service times for which a new route counts as young
LOOKS = 8  # looks in each service time, while they find waiters
RAREST_LOOK = 8.0  # the most seconds between looks that find nothing, or a service time if that is longer
SHORT = 0.05  # seconds: a slower route is never calm, and all of its requests are timed
TIMED, LEAST_TIMED = 200, 2  # requests to time each second while calm: in all, and at least on each route
# The least and most seconds between reviews of a calm route. In between, one per FEW timed requests.
SOONEST_REVIEW, LATEST_REVIEW = 0.02, 0.5


class Reviewer(Protocol):
    """The learner, as a route sees it."""

    def review(self, watch: "RouteWatch", now: float) -> None: ...

    def set_free(self, watch: "RouteWatch", group: Group, now: float, reason: str) -> None: ...

    def others_are_late(self, watch: "RouteWatch") -> bool: ...

    def rate(self, now: float) -> float: ...

    def ask_for_a_look(self, interval: float, now: float) -> bool: ...

    def see_streams(self, watch: "RouteWatch", pieces: FirstPieces, now: float) -> None: ...


class RouteWatch:
    def __init__(self, learner: Reviewer, route: Route, own_lane: Lane, scheduler: Scheduler) -> None:
        self.route = route
        self.own_lane = own_lane
        self.stats = RouteStats()
        self.group: Group | None = None
        self.apart_from: Group | None = None  # the group it was split from, which it does not readily rejoin
        self.last_served = 0.0  # when a request was last served; updated only while in a group
        self.beside: tuple[Group, Mark] | None = (
            None  # a limited group that the route is not in, and the route's mark when first compared with it
        )
        self.quick = False
        self.excused_until = -inf  # its lateness says nothing until then
        self.look_interval = 0.0  # it doubles with each look that finds none of this route waiting
        self._looked, self._load_then = -inf, 0
        self._learner = learner
        self._next_review = -inf
        self._passes = Passes(route, self.stats, scheduler)
        self._calm_below = 0  # the calm ends at this many requests in flight; 0 if the route is not calm
        self._earned = 0  # passes that each timed request earns; 0 unless the route is calm and busy

    def offered(self, now: float) -> bool:
        """Count an arrival. Returns whether the request earns passes."""
        if self._calm_below and self._load() >= self._calm_below:
            self.end_calm()
        if now >= self._next_review:
            self.review(now)
        self.stats.offered += 1
        return self._earned > 0

    def issue_passes(self, now: float) -> Passes:
        self._passes.issue(self._earned, self._calm_below - self.own_lane.in_flight, now + LATEST_REVIEW)
        return self._passes

    def _load(self) -> int:
        return self.own_lane.in_flight + self.own_lane.queue.size + len(self._passes.running)

    def end_calm(self) -> None:
        if self._calm_below:
            self._next_review = min(self._next_review, self.stats.mark.at + QUICK)
        self._calm_below = 0
        self._stop_earning()

    def _stop_earning(self) -> None:
        if self._earned:
            self._earned = 0
            self._passes.withdraw()

    def begin(self, permit: Permit, now: float) -> None:
        kind, on_passes = kind_of(permit.request), len(self._passes.running)
        sample = permit.sample = self.stats.begin(now - permit.worked, kind, not permit.worked, on_passes)
        if self.group is not None and (self.group.begin(sample) or not self.group.limited):
            permit.watched |= not self.quick

    def first_piece(self, permit: Permit, now: float) -> None:
        if permit.sample is not None and permit.sample.number:
            pieces = self.stats.first_pieces = self.stats.first_pieces or FirstPieces()
            pieces.note(permit.sample, self.group is not None and self.group.limited, now)

    def hung_up(self, permit: Permit, now: float) -> None:
        if permit.sample is not None:
            self.stats.miss(permit.sample, now)

    def end(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        sample, permit.sample, stats = permit.sample, None, self.stats
        if sample is None:  # it began under a fixed limit
            return
        if outcome is ABANDONED:
            stats.miss(sample, now)
        elif (permit.answered or now) > permit.request.deadline and not permit.request.detached:
            stats.miss(sample, permit.request.deadline)
        stats.end(sample, outcome, now)
        if self._calm_below and (sample.lost or now - sample.started > LATE * sample.baseline.latency):
            self._next_review = min(self._next_review, stats.mark.at + SOONEST_REVIEW)
        if self.group is not None:
            self.group.end(stats, sample, now)
            self.last_served = now if outcome is SERVED else self.last_served
        if stats.earliest and stats.outgrow_trials(self._learner.others_are_late(self), now):
            self._next_review = now
            if self.group is not None:
                self._learner.set_free(self, self.group, now, "its first requests were quicker than most")
        if now >= self._next_review:
            self.review(now)
        elif self.own_lane.queue.size:
            self.set_ramp(now)

    def review(self, now: float) -> None:
        if now < self._next_review:
            return
        baseline = self.stats.baseline
        if self._earned:
            self._passes.count_finished()
        self.stats.review(now, self.own_lane.queue.size)
        self.quick = 0 < baseline.mean < QUICK
        # Reviewing quick work eight times in each service time would cost more than the work.
        leisurely = self.quick and self.group is None and not self.route.lane.queue.size
        self._next_review = now + max(baseline.latency / 8, 4 * QUICK if leisurely else QUICK / 4)
        self.set_ramp(now)
        self._review_calm(now)
        if not (self.quick or self._earned):
            self._seek_a_queue(now)
        self._learner.review(self, now)

    def _review_calm(self, now: float) -> None:
        """A route of short requests is calm while no more are in flight than its throughput explains."""
        stats, limit, own = self.stats, self.own_lane.limit, self.stats.mark.throughput
        is_short = stats.baseline.weight >= 2 * UNSURE and stats.baseline.mean < SHORT
        if not is_short or self.group or limit.ceiling or stats.streams(now):
            return self.end_calm()
        if self._load() >= (most := min(limit.value, int(self._load_by_chance(own)))):
            return self.end_calm()
        # In a busy process, quiet routes share the `TIMED` requests a second. A route with late requests goes
        # by its own rate alone.
        shared = (
            0.0
            if stats.evidence > CHANCE_EVIDENCE
            else min(self._learner.rate(now) / TIMED, own / LEAST_TIMED)
        )
        # Keep the passes even. With one pass each, of two kinds of request that alternate, one is never
        # timed.
        if earned := 2 * int(max(own / TIMED, shared) / 2):
            self._earned = earned
        else:
            self._stop_earning()
        wait = 0.0 if stats.evidence else min(LATEST_REVIEW, FEW * (earned + 1) / (own or 1.0))
        self._calm_below, self._next_review = most, now + max(SOONEST_REVIEW, wait)
        return None

    def _load_by_chance(self, throughput: float) -> float:
        """The most that are in flight at this throughput, when nothing delays them."""
        usual = throughput * self.stats.baseline.mean
        return usual + 3 * sqrt(usual) + FEW

    def _seek_a_queue(self, now: float) -> None:
        """Check first pieces for a flood, and ask for a look if the route is crowded or in a group."""
        stats, group = self.stats, self.group
        if stats.first_pieces is not None and (pieces := stats.streams(now)):
            self._next_review = min(self._next_review, now + pieces.usual / 2)
            if group is None or not group.in_sight:
                self._learner.see_streams(self, pieces, now)
        load = len(stats.running) + self.own_lane.queue.size
        if group is None and load <= self._load_by_chance(stats.mark.long_run):
            self._load_then = 0
            return
        time = stats.time_so_far(now)
        if load > 1.25 * self._load_then or (group is not None and group.in_sight and group.sightings.keys):
            self.look_interval = 0.0
        least = max(time / LOOKS, QUICK)
        if now - self._looked >= self.look_interval and self._learner.ask_for_a_look(least, now):
            self._looked, self._load_then = now, max(load, self._load_then)
            self.look_interval = min(2 * max(least, self.look_interval), max(RAREST_LOOK, time))

    def set_ramp(self, now: float) -> None:
        """Until it is known whether a crowd is a flood, the ramp keeps it from piling up in the service."""
        lane, stats, group = self.own_lane, self.stats, self.group
        only_slower = group is not None and (not group.surged or group.controller.late_work_ends)
        lane.limit.set(
            HARD_CAP if only_slower or now < self.excused_until else min(HARD_CAP, int(stats.ramp))
        )
        if not stats.baseline.weight:
            return
        time = self.route.service_time = lane.service_time = stats.baseline.mean
        lane.rate = stats.mark.throughput
        lane.crowded_delay = YOUNG * time if now - (stats.born or 0.0) < YOUNG * time else 0.0
        overdue = lane.queue.size and stats.is_overdue(now)
        lane.delay = max(GAIN * time if overdue else 0.0, min(COLD_DELAY, lane.crowded_delay))
        # Should the crowd be a flood, higher tiers would wait behind all of it that has been let in.
        lane.lesser_delay = LESSER_WAIT * time if overdue else time
