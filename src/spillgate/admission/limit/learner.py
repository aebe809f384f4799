"""Learns the limits of one named lane, by moving its routes in and out of groups.

A healthy route has a lane of its own, whose ramp may delay a request but never refuses one. Routes that are
late form a group, and share its lane while its controller sets a limit. They are judged together, since each
alone may have too few requests to go by, and a route is split off only on evidence that it does not wait.
"""

from collections.abc import Callable
from dataclasses import replace
from math import inf

from spillgate.admission.events import LimitChanged, LookWanted, QueueSeen
from spillgate.admission.lane import Lane, Route
from spillgate.admission.limit.controller import Decision, State
from spillgate.admission.limit.first_pieces import FirstPieces
from spillgate.admission.limit.group import Group
from spillgate.admission.limit.in_force import HARD_CAP, Basis, Limit
from spillgate.admission.limit.membership import belongs, stands_apart
from spillgate.admission.limit.route_stats import (
    CHANCE_EVIDENCE,
    RAMP_FLOOR,
    SURE_EVIDENCE,
    RouteStats,
)
from spillgate.admission.limit.route_watch import COLD_DELAY, COLD_WAIT, RouteWatch
from spillgate.admission.limit.sight import (
    Waiters,
    count_of,
)
from spillgate.admission.limit.timing import STUCK
from spillgate.admission.scheduler import Scheduler

RATE_WINDOW = 0.25  # the least seconds over which the admission rate is measured


class Learner:
    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        wall: Callable[[float], float],
        max_wait: float | None,
        *,
        enforcing: bool,
    ) -> None:
        self._name = name
        self._scheduler = scheduler
        self._wall = wall
        self._max_wait = max_wait
        self._enforcing = enforcing
        self.watches: dict[RouteStats, RouteWatch] = {}
        # Routes that seem late, but on too little evidence for a group.
        self._suspects: dict[RouteWatch, None] = {}
        self.groups: list[Group] = []
        self._asked = -inf  # when a look was last asked for
        self._rate, self._admitted, self._counted_at = 0.0, 0, -inf

    def new_route(self, name: str) -> Route:
        route = Route(name, self._new_lane())
        self.adopt(route)
        return route

    def adopt(self, route: Route) -> None:
        watch = route.watch = RouteWatch(self, route, self._new_lane(), self._scheduler)
        self.watches[watch.stats] = watch
        self._scheduler.transfer(route, watch.own_lane)

    def follow(self, max_wait: float | None, enforcing: bool, now: float) -> None:
        """Apply new settings. A change of `enforcing` dissolves every group."""
        for group in list(self.groups) if enforcing != self._enforcing else ():
            self._dissolve(group, now)
        self._max_wait, self._enforcing = max_wait, enforcing
        for lane in [each.own_lane for each in self.watches.values()] + [each.lane for each in self.groups]:
            lane.waits.max_wait = max_wait

    def review(self, watch: RouteWatch, now: float) -> None:
        if (
            self.groups
            or self._suspects
            or watch.stats.evidence > CHANCE_EVIDENCE
            or not watch.stats.learning
        ):
            self._regroup(watch, now)
        if (group := watch.group) is not None and now >= group.next_review:
            self.steer(group, now)
        if watch.route.lane.queue.size:
            self._scheduler.dispatch(watch.route.lane, now)

    def others_are_late(self, watch: RouteWatch) -> bool:
        in_groups = sum(len(group.members) for group in self.groups) - (watch.group is not None)
        return in_groups > 0 or len(self._suspects) > (watch in self._suspects)

    def rate(self, now: float) -> float:
        """The requests that the process has admitted in a second, lately."""
        if (elapsed := now - self._counted_at) > RATE_WINDOW:
            admitted = sum(self._scheduler.tally.admitted)
            self._rate = (admitted - self._admitted) / elapsed
            self._admitted, self._counted_at = admitted, now
        return self._rate

    def ask_for_a_look(self, interval: float, now: float) -> bool:
        """Ask for a look, unless any route has in the last `interval` seconds. Returns whether it asked."""
        if due := now - self._asked >= interval:
            self._asked = now
            self._scheduler.outbox.append(LookWanted())
        return due

    def see_streams(self, watch: RouteWatch, pieces: FirstPieces, now: float) -> None:
        """Start a limit for a route, or tighten a learned one, if its overdue first pieces show a flood."""
        stats = watch.stats
        late = {stats: pieces.overdue(stats.running, 1, now)}
        lane = watch.route.lane
        if pieces.show_full_slots(late[stats], inf if lane.waits.shed_below else lane.queue.size):
            group = watch.group or self.new_group(now)
            if watch.group is None:
                self.join(watch, group, now)
            group.flooded_since(late)

    def name_queue(self, group: Group, waiters: Waiters, kind: str, place: str | None) -> None:
        ranked = sorted(waiters, key=lambda stats: -len(waiters[stats]))
        routes = tuple(self.watches[stats].route.name for stats in ranked)
        group.seen = QueueSeen(routes, count_of(waiters), kind, place)

    def new_group(self, now: float) -> Group:
        self.groups.append(group := Group(self._new_lane(), now, enforcing=self._enforcing))
        return group

    def _regroup(self, watch: RouteWatch, now: float) -> None:
        """Move a route out of its limited group, into one that it belongs to, or among the suspects."""
        group, held = watch.group, [each for each in self.groups if each.limited]
        if group is not None and group.limited:
            if len(group.members) > 1 and stands_apart(watch, group, now):
                watch.apart_from = group
                return self.leave(watch, group)
            held = [] if group.in_sight else held[: held.index(group)]  # it may still join an older one
        if now < watch.excused_until:
            return None
        if joined := next((each for each in held if not each.in_sight and belongs(watch, each, now)), None):
            if group is not None:
                self.leave(watch, group)
            self.join(watch, joined, now)
        elif group is None:
            # What a route learns beside a flood may be that flood's queue, unless that queue is in sight.
            watch.stats.learning = all(each.in_sight for each in held)
            self._suspect(watch, now)
        return None

    def _suspect(self, watch: RouteWatch, now: float) -> None:
        """Start a group if this route is proved late, or if the suspects are when taken together.

        A route may have too few requests to prove anything alone, so the suspects add up their evidence
        beyond `CHANCE_EVIDENCE`.
        """
        if watch.stats.evidence <= CHANCE_EVIDENCE:
            self._suspects.pop(watch, None)
            return
        self._suspects[watch] = None
        late = [watch]
        if watch.stats.evidence < SURE_EVIDENCE:
            late = [
                each
                for each in self._suspects
                if now - each.stats.last_late < STUCK * each.stats.baseline.mean
            ]
            if (
                sum(each.stats.evidence - CHANCE_EVIDENCE for each in late)
                < SURE_EVIDENCE + len(self.watches) / 8
            ):
                return
        group = self.new_group(now)
        for each in late:
            self.join(each, group, now)

    def join(self, watch: RouteWatch, group: Group, now: float) -> None:
        self._suspects.pop(watch, None)
        watch.end_calm()
        watch.group, watch.stats.learning, watch.last_served = group, False, now
        group.add(watch.stats, now)
        if group.limited:
            self._scheduler.transfer(watch.route, group.lane)

    def leave(self, watch: RouteWatch, group: Group) -> None:
        group.remove(watch.stats)
        watch.group, watch.stats.learning = None, True
        self._scheduler.transfer(watch.route, watch.own_lane)
        if not group.members:
            self.groups.remove(group)

    def members(self, group: Group) -> list[RouteWatch]:
        return [self.watches[stats] for stats in group.members]

    def _dissolve(self, group: Group, now: float) -> None:
        for watch in self.members(group):
            if group.controller.unloaded != 1:
                watch.stats.rescale(group.controller.unloaded)
            self.set_free(watch, group, now)

    def set_free(self, watch: RouteWatch, group: Group, now: float, reason: str = "") -> None:
        """Take a route out of its group, forget its lateness, and widen its ramp to fit its present load."""
        if reason and len(group.members) == 1:
            self._announce(group, Decision(State.OPEN, None, reason))
        self.leave(watch, group)
        stats = watch.stats
        stats.forget_lateness()
        stats.ramp = max(stats.ramp, 2 * (watch.own_lane.in_flight + watch.own_lane.queue.size))
        watch.set_ramp(now)
        self._scheduler.dispatch(watch.own_lane, now)

    def steer(self, group: Group, now: float) -> None:
        """Review a group and apply the decision: dissolve the group, or set or lift its lane's limit."""
        before, lane = group.controller.decision, group.lane
        decision = group.review(now, self._wall(now))
        self._report(group, before, decision)
        if decision.state is State.OPEN:
            self._dissolve(group, now)
        elif decision.limit is not None:
            lane.stuck = sum(stats.stuck for stats in group.members)
            lane.limit.set(min(HARD_CAP, decision.limit + lane.stuck), Basis.PROVEN)
            lane.service_time = group.service_time * group.controller.unloaded
            lane.rate = max(group.controller.held.knee / lane.service_time, group.usual_rate)
            lane.waits.tentative = group.controller.held.tentative
            lane.waits.first_piece = group.first_piece if group.in_sight else 0.0
            self._show_queue(group, now)
            if before.limit is None:
                lane.waits.inside_since = group.queue_began or group.late_since
                for watch in self.members(group):
                    self._scheduler.transfer(watch.route, lane)
            elif lane.in_flight <= lane.limit.value:
                lane.waits.inside_since = inf
            self._scheduler.dispatch(lane, now)
        elif before.limit is not None:
            lane.waits.forgive()
            for watch in self.members(group):
                watch.stats.misjudged |= before.state is State.SEEN
                watch.set_ramp(now)
                self._scheduler.transfer(watch.route, watch.own_lane)
                self._scheduler.dispatch(watch.own_lane, now)

    def _show_queue(self, group: Group, now: float) -> None:
        """Record on the lane which queue is the bottleneck. Log that once, when it has led to refusals."""
        lane = group.lane
        if group.first_piece and not group.sightings.keys:
            late = {
                stats: samples
                for stats in group.members
                if stats.first_pieces and (samples := stats.first_pieces.overdue(stats.running, 1, now))
            }
            if count_of(late) > (group.seen.waiting if group.seen and not group.logged else 0):
                self.name_queue(group, late, "a first piece", None)
        lane.by_looks = group.in_sight and not group.first_piece
        lane.bottleneck = group.seen if group.in_sight or group.sightings.do_wait(group.members) else None
        if lane.bottleneck is not None and lane.refused and not group.logged:
            group.logged = True
            self._scheduler.outbox.append(replace(lane.bottleneck, limit=lane.limit.value))

    def _report(self, group: Group, before: Decision, decision: Decision) -> None:
        """Count the refusals under a mistaken limit as false ones, and announce a change of the limit."""
        if decision.mistaken and self._scheduler.recorder is not None:
            self._scheduler.recorder.lanes[self._name].false["experiment"] += group.lane.refused
        if decision.mistaken or (before.state is State.DIP and decision.state is not State.DIP):
            group.lane.refused = 0
        # A new value alone is not announced: it may be only the slot that `keep_a_trickle` lends.
        if (decision.state, decision.reason) != (before.state, before.reason) or decision.state is State.DIP:
            self._announce(group, decision)

    def _announce(self, group: Group, decision: Decision) -> None:
        if decision.limit != group.announced:
            routes = [watch.route for watch in self.members(group)]
            old = group.announced or sum(sum(route.running) for route in routes)
            self._scheduler.outbox.append(
                LimitChanged(tuple(each.name for each in routes), old, decision.limit, decision.reason)
            )
            group.announced = decision.limit

    def _new_lane(self) -> Lane:
        lane = Lane(self._name, Limit(RAMP_FLOOR, Basis.UNPROVEN), self._max_wait)
        lane.delay, lane.crowded_delay = COLD_DELAY, COLD_WAIT
        return lane
