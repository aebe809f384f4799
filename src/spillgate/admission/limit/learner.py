"""Learns the limits of one named lane, by moving its routes in and out of groups.

A healthy route has a lane of its own, under its ramp. Routes that are late form a group, and share its lane
while its controller sets a limit. Routes that are seen to wait for one object form a group of their own. The
others are judged together, since each alone may have too few requests to go by, and one is split off only on
evidence that it does not wait as the rest do.
"""

from collections import deque
from math import inf

from spillgate.admission.events import LimitChanged, LookWanted, QueueSeen, Slowed
from spillgate.admission.in_force import HARD_CAP, Basis, Limit
from spillgate.admission.lane import Lane, Route
from spillgate.admission.limit import sight
from spillgate.admission.limit.baseline import LEAP, MEMORY, SURE
from spillgate.admission.limit.controller import GAIN, Controller, State
from spillgate.admission.limit.first_pieces import slots_are_full
from spillgate.admission.limit.group import Group
from spillgate.admission.limit.measure import ALARM, Mark
from spillgate.admission.limit.route_stats import STUCK, RouteStats
from spillgate.admission.limit.sight import EVENT, Sighting, Waiters, count_of
from spillgate.admission.limit.watch import Kinds, RouteWatch
from spillgate.admission.policy import Policy, WallClock
from spillgate.admission.queue.wait_policy import Lesson
from spillgate.admission.request import FEW
from spillgate.admission.scheduler import Scheduler

APART = 4  # latencies for which a route must wait unlike the rest of its group, before it leaves
EXCUSE = 8.0  # seconds for which one look excuses a route of long polls, at the least


class Learner:
    def __init__(self, name: str, scheduler: Scheduler, wall: WallClock, policy: Policy) -> None:
        self._name, self._scheduler, self._wall, self._policy = name, scheduler, wall, policy
        self._watches: dict[RouteStats, RouteWatch] = {}
        self._groups: list[Group] = []
        self._lesson = Lesson()
        self._asked = -inf  # when a look was last asked for
        self._kinds: Kinds = deque(maxlen=MEMORY)

    def adopt(self, route: Route) -> None:
        """Learn this route's limit from now on."""
        self._scheduler.transfer(route, self.new_lane())
        watch = route.watch = RouteWatch(route, self._scheduler, self._kinds, self._follow_up)
        self._watches[watch.stats] = watch

    def follow(self, policy: Policy, now: float) -> None:
        """Apply new settings. A change to or from shadow mode dissolves every group."""
        for watch in self._watches.values() if policy.shadow != self._policy.shadow else ():
            self._move(watch, None, now)
        self._policy = policy
        for lane in [each.own_lane for each in self._watches.values()] + [each.lane for each in self._groups]:
            lane.waits.max_wait = policy.max_wait

    def _follow_up(self, watch: RouteWatch, now: float) -> None:
        """Act on the review of one route."""
        if watch.wants_a_look(self._asked, now):
            self._asked = now
            self._scheduler.outbox.append(LookWanted())
        if watch.group is not None:
            self._review_member(watch, watch.group, now)
        elif (self._groups or watch.stats.lateness.evidence >= ALARM) and now >= watch.excused_until:
            self._find_a_group(watch, now)
        self._see_streams(watch, now)
        if (group := watch.group) is not None and now >= group.next_review:
            self._steer(group, now)
        self._scheduler.dispatch(watch.route.lane, now)

    def _find_a_group(self, watch: RouteWatch, now: float) -> None:
        """Put a late route into a group. Half of the evidence will do where others are late already.

        Long requests can fill a pool while only short ones show the wait. So a longer route that is held at
        its ramp joins too, if without it the limit has not worked, or leaves the latency at twice its aim.
        """
        lateness, is_held, left = watch.stats.lateness, watch.own_lane.queue.size > 0, watch.apart_from
        if watch.stats.baseline.value and not (lateness.evidence or is_held):
            return
        unseen = (each for each in self._groups if not each.line.keys and each is not left)
        group = next((each for each in unseen if each.explains(watch.stats, now)), None)
        fills = False
        if group is not None and (watch.stats.baseline.value or inf) > group.mean_time:
            controller, is_slow = group.controller, watch.stats.age(0, now) > group.controller.latency / APART
            is_far_off = group.limited and controller.slowdown > 2 * GAIN
            fills = (is_held and not controller.proven) or (is_far_off and (is_held or is_slow))
        if fills or lateness.evidence >= (ALARM if group is None else ALARM / 2):
            since = lateness.since if lateness.evidence else None
            self._move(watch, group or self._new_group(now), now, since)

    def _review_member(self, watch: RouteWatch, group: Group, now: float) -> None:
        stats = watch.stats
        if len(group.members) == 1 or (group.explains(stats, now) and not group.is_passed_by(stats.baseline)):
            watch.alike_at = now
        elif now - watch.alike_at > APART * group.latency_beside(stats, now):
            watch.apart_from = group
            self._move(watch, None, now)

    def _move(self, watch: RouteWatch, group: Group | None, now: float, since: Mark | None = None) -> None:
        """Put a route into `group`, or set it free. `since` has its counts from when it turned late."""
        if (old := watch.group) is not None:
            old.remove(watch.stats)
            if not old.members:
                self._groups.remove(old)
        watch.group, watch.alike_at, watch.stats.learning = group, now, group is None
        watch.passes.end_calm()
        if group is not None:
            group.add(watch.stats, since or watch.stats.mark)
        self._house(watch, now)

    def _house(self, watch: RouteWatch, now: float) -> None:
        """Put a route into its group's lane if that has a limit, and otherwise under its own ramp."""
        lane = watch.group.lane if watch.group is not None and watch.group.limited else watch.own_lane
        watch.set_ramp(now)
        self._scheduler.transfer(watch.route, lane)
        self._scheduler.dispatch(lane, now)

    def see(self, sightings: list[Sighting], now: float) -> None:
        """Act on one look: excuse long polls, group routes by their queue, and tell each group its line."""
        found: dict[Group, Waiters] = {group: {} for group in self._groups if group.line.keys}
        for sighting in sightings:
            waiters = self._waiters_of(sighting)
            delayed = {stats: own for stats, own in waiters.items() if sight.delays_everybody(stats, own)}
            for stats in delayed if sighting.kind == EVENT else ():
                if sight.are_polls(stats, delayed[stats]):
                    self._watches[stats].excused_until = now + EXCUSE + STUCK * stats.service_time(now)
                    self._move(self._watches[stats], None, now)
            if sighting.kind != EVENT and waiters and (group := self._group_for(sighting, delayed, now)):
                group.line.passed_by += ((not delayed) - group.line.passed_by) / (2 * FEW)
                lines = found.setdefault(group, {})
                if count_of(delayed) > count_of(lines):
                    self._name_queue(group, delayed, sighting.kind, sighting.place)
                lines |= {stats: list({*lines.get(stats, ()), *own}) for stats, own in delayed.items()}
        for group, lines in found.items():
            if group.members and (lines or not group.line.first_piece):
                group.line.first_piece = 0.0
                group.line.count(count_of(lines), group.members, now)
                self._steer(group, now)

    def _waiters_of(self, sighting: Sighting) -> Waiters:
        """The sighting's waiters by route, leaving out other lanes' requests and stuck or resumed ones."""
        waiters: Waiters = {}
        for permit in sighting.permits:
            watch, sample = permit.route and permit.route.watch, permit.sample
            if isinstance(watch, RouteWatch) and sample and sample.number and sample.timed:
                waiters.setdefault(watch.stats, []).append(sample)
        return {stats: own for stats, own in waiters.items() if stats in self._watches}

    def _group_for(self, sighting: Sighting, waiters: Waiters, now: float) -> Group | None:
        """The group of this queue's waiters, which is started if it is a bottleneck."""
        watches = [self._watches[stats] for stats in waiters]
        group = next((each for each in self._groups if sighting.key in each.line.keys), None)
        if group is None:
            if not sight.is_a_bottleneck(waiters):
                return None
            # A group whose other members are not in this line may be late for another reason.
            theirs = (each.group for each in watches if each.group is not None)
            fitting = (each for each in theirs if each.line.keys or waiters.keys() >= each.members.keys())
            group = next(fitting, None) or self._new_group(now)
            group.line.keys.append(sighting.key)
        for watch in watches:
            if watch.group is not group:
                self._move(watch, group, now, min(each.mark for each in waiters[watch.stats]))
        return group

    def _see_streams(self, watch: RouteWatch, now: float) -> None:
        """Treat overdue first pieces as a queue in sight, once they show that a model's slots are full."""
        stats, group, lane = watch.stats, watch.group, watch.route.lane
        if (pieces := stats.streams) is None or (group and (group.line.keys or len(group.members) > 1)):
            return
        overdue = pieces.overdue(stats.running, now)
        if group is None or not group.line.first_piece:
            if not slots_are_full(overdue, inf if lane.waits.shed_below else lane.queue.size, stats.mark):
                return
            if group is None:
                self._move(watch, group := self._new_group(now), now, overdue[-1].mark)
            self._name_queue(group, {stats: overdue}, "a first piece", None)
        group.line.first_piece = pieces.usual
        group.line.count(len(overdue), [stats], now)

    def _name_queue(self, group: Group, waiters: Waiters, kind: str, place: str | None) -> None:
        ranked = sorted(waiters, key=lambda stats: -len(waiters[stats]))
        routes = tuple(self._watches[each].route.name for each in ranked)
        group.line.seen = QueueSeen(routes, count_of(waiters), kind, place)

    def _steer(self, group: Group, now: float) -> None:
        """Review a group, report any change of its limit, and apply that."""
        controller, outbox = group.controller, self._scheduler.outbox
        watches, before = [self._watches[stats] for stats in group.members], controller.limit
        queued = group.lane.queue.size + sum(each.own_lane.queue.size for each in watches)
        baseline = group.mean_time or inf
        decision = group.review(queued, now, self._wall(now))
        routes = tuple(each.route.name for each in watches)
        if decision.state is State.OPEN and decision.slower > LEAP:
            outbox.append(Slowed(routes, group.mean_time, group.mean_time * decision.slower))
        if controller.limit != before:
            old = before or sum(len(stats.running) for stats in group.members)
            outbox.append(LimitChanged(routes, old, controller.limit, decision.reason, controller.inputs))
        was_too_low = group.mean_time > LEAP * baseline or decision.state is State.WATCH
        if was_too_low and self._scheduler.recorder is not None:
            self._scheduler.recorder.of(watches[0].route).false["experiment"] += group.lane.limit.refused
            group.lane.limit.refused = 0
        if controller.limit is not None:
            self._apply(group, controller.limit, now)
        if before is None and group.limited:
            group.lane.queue.inherit(max(watches, key=lambda each: each.own_lane.in_flight).own_lane.queue)
        for watch in watches if (before is None) == group.limited else ():
            self._house(watch, now)
        if before is None and group.limited:
            since = min(mark.at for mark in group.members.values())
            group.lane.waits.inherit(group.lane.in_flight - group.lane.stuck, since, now)
        for watch in watches if decision.state is State.OPEN else ():
            self._move(watch, None, now)

    def _apply(self, group: Group, limit: int, now: float) -> None:
        """Tell a group's lane of its limit, in which stuck work does not count, and of what goes with it."""
        controller, lane = group.controller, group.lane
        lane.stuck, lane.limit.knee = sum(stats.stuck for stats in group.members), controller.knee
        lane.limit.undipped, lane.limit.wasted = round(controller.law) + lane.stuck, controller.wasted
        one_more = (lane.in_flight + 1) * (now - group.last_start > controller.pause)  # if none began lately
        lane.limit.set(min(HARD_CAP, max(limit + lane.stuck, one_more)), Basis.PROVEN)
        lane.waits.service_time, lane.waits.first_piece = group.mean_time, group.line.first_piece
        lane.limit.rate = max(controller.knee, limit / GAIN) / group.mean_time
        lane.waits.on_trial, lane.limit.bottleneck = not controller.proven, group.line.seen
        is_sure = min((each.least * (each.count >= SURE) for each in group.baselines), default=0) >= 1 / 2
        lane.limit.is_guessed = self._policy.shadow and not (is_sure or controller.in_sight)
        self._scheduler.dispatch(lane, now)

    def _new_group(self, now: float) -> Group:
        self._groups.append(Group(self.new_lane(), now, Controller(self._wall(now), not self._policy.shadow)))
        return self._groups[-1]

    def new_lane(self) -> Lane:
        ramp = Limit(1, Basis.UNPROVEN)
        return self._scheduler.new_lane(self._name, ramp, self._policy.max_wait, self._lesson)
