"""Learns the limits of one named lane, by moving its routes in and out of groups.

A healthy route has a lane of its own, whose ramp may delay a request but never refuses one. Routes that are
late form a group, and share its lane while its controller sets a limit. They are judged together, since each
alone may have too few requests to go by, and a route is split off only on evidence that it does not wait.
"""

from collections.abc import Callable
from dataclasses import replace
from math import inf, sqrt

from spillgate.admission.events import LimitChanged, LookWanted, QueueSeen
from spillgate.admission.lane import Lane, Permit, Route
from spillgate.admission.limit.controller import State, Step
from spillgate.admission.limit.first_pieces import FirstPieces
from spillgate.admission.limit.group import Group
from spillgate.admission.limit.held import GAIN
from spillgate.admission.limit.in_force import HARD_CAP, Basis, Limit
from spillgate.admission.limit.readings import beyond_chance
from spillgate.admission.limit.route_stats import (
    CHANCE,
    FEW,
    LATE,
    OVERDUE,
    PROOF,
    RAMP_FLOOR,
    STUCK,
    SURGE,
    RouteStats,
)
from spillgate.admission.limit.sight import Sighting, Waiters, count_of, is_flooded, starts_a_limit
from spillgate.admission.limit.timing import Mark, Sample
from spillgate.admission.scheduler import Scheduler
from spillgate.terms import SERVED, Outcome

ABANDONED = Outcome.ABANDONED

QUICK = 0.001  # seconds: quicker routes are not watched for hang-ups, and pass the event loop's queue
COLD_DELAY = 1.0  # seconds that the ramp may delay a request, while the route is young
COLD_WAIT = 20.0  # the same in a growing crowd, while nothing at all has been served
YOUNG = 5  # service times
LOOKS = 8  # in a service time, while they find waiters
RAREST_LOOK = 8.0  # seconds, or a service time, to which looks that find nothing back off
SHARES_THE_WAIT = 0.2  # of a route's requests in flight: with fewer waiting, the queue is little to it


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
        self._watches: dict[RouteStats, RouteWatch] = {}
        self._suspects: dict[RouteWatch, None] = {}
        self._groups: list[Group] = []
        self._asked = -inf  # for a look

    def new_route(self, name: str) -> Route:
        route = Route(name, self._new_lane())
        self.adopt(route)
        return route

    def adopt(self, route: Route) -> None:
        watch = route.watch = RouteWatch(self, route, self._new_lane())
        self._watches[watch.stats] = watch
        self._scheduler.transfer(route, watch.own_lane)

    def follow(self, max_wait: float | None, enforcing: bool, now: float) -> None:
        for group in list(self._groups) if enforcing != self._enforcing else ():
            self._dissolve(group, now)
        self._max_wait, self._enforcing = max_wait, enforcing
        for lane in [each.own_lane for each in self._watches.values()] + [each.lane for each in self._groups]:
            lane.waits.max_wait = max_wait

    def review(self, watch: "RouteWatch", now: float) -> None:
        if self._groups or self._suspects or watch.stats.evidence > CHANCE or not watch.stats.learning:
            self._regroup(watch, now)
        if (group := watch.group) is not None and now >= group.next_review:
            self._steer(group, now)
        if watch.route.lane.queue.size:
            self._scheduler.dispatch(watch.route.lane, now)

    def ask_for_a_look(self, interval: float, now: float) -> bool:
        """False if another route has just done so."""
        if due := now - self._asked >= interval:
            self._asked = now
            self._scheduler.outbox.append(LookWanted())
        return due

    def see(self, sightings: list[Sighting], now: float) -> None:
        """Take in a look. Routes that wait for one object come under one limit."""
        found: dict[Group, set[Sample]] = {}
        for sighting in sightings:
            waiters = self._waiters_of(sighting)
            if waiters and (group := self._group_for(sighting, waiters, now)) is not None:
                waiting = found.setdefault(group, set())
                own = {stats: samples for stats, samples in waiters.items() if stats in group.members}
                if count_of(own) > len(waiting):
                    self._name_queue(group, own, sighting.kind, sighting.place)
                waiting.update(*own.values())
        for group in list(self._groups):
            group.note_look(found.get(group, set()), now)
            if group.sightings.flooded or group.limited:
                self._steer(group, now)
            if group.in_sight and not group.first_piece:
                self._part_with_bystanders(group, now)

    def see_streams(self, watch: "RouteWatch", pieces: FirstPieces, now: float) -> None:
        """The same, for a route with no limit whose first pieces may be overdue."""
        stats = watch.stats
        late = {stats: pieces.overdue(reversed(stats.running), OVERDUE, now)}
        if count_of(late) >= FEW * pieces.gap and is_flooded(late, watch.own_lane.queue.size, now):
            group = watch.group or self._new_group(now)
            if watch.group is None:
                self._join(watch, group, now)
            group.sightings.flooded, group.next_review = True, now

    def _waiters_of(self, sighting: Sighting) -> Waiters:
        waiters: Waiters = {}
        for permit in sighting.permits:
            watch, sample = permit.route and permit.route.watch, permit.sample
            ours = isinstance(watch, RouteWatch) and watch.stats in self._watches
            if (
                ours
                and isinstance(watch, RouteWatch)
                and sample
                and sample.number
                and sample in watch.stats.running
            ):
                waiters.setdefault(watch.stats, set()).add(sample)
        return waiters

    def _group_for(self, sighting: Sighting, waiters: Waiters, now: float) -> Group | None:
        """The group that this queue belongs to, if it is one. The routes that it delays join that."""
        delayed = {
            stats: samples
            for stats, samples in waiters.items()
            if len(samples) > SHARES_THE_WAIT * len(stats.running)
        }
        watches = [self._watches[stats] for stats in delayed]
        group = next(
            (each for each in self._groups if each.limited and sighting.key in each.sightings.keys), None
        )
        if group is None and count_of(waiters) < 2:  # a request's own semaphore
            return None
        for watch in watches:
            watch.look_interval = 0.0
        groups = [each for each in self._groups if any(watch.group is each for watch in watches)]
        group = group or next((each for each in groups if each.limited), None)
        if group is None:
            if not delayed or not starts_a_limit(
                delayed, sum(each.own_lane.queue.size for each in watches), now
            ):
                return None
            group = self._new_group(now)
            group.sightings.flooded = True
        if sighting.key not in group.sightings.keys:
            group.sightings.keys.append(sighting.key)
        for watch in watches if group.in_sight or group.sightings.flooded else ():
            if watch.group is not group and (group is not watch.apart_from or count_of(delayed) > PROOF):
                if watch.group is not None:
                    self._leave(watch, watch.group)
                self._join(watch, group, now)
        return group

    def _name_queue(self, group: Group, waiters: Waiters, kind: str, place: str | None) -> None:
        ranked = sorted(waiters, key=lambda stats: -len(waiters[stats]))
        routes = tuple(self._watches[stats].route.name for stats in ranked)
        group.seen = QueueSeen(routes, count_of(waiters), kind, place)

    def _part_with_bystanders(self, group: Group, now: float) -> None:
        for watch in self._members(group):
            if group.sightings.do_wait([watch.stats]) is False:
                watch.stats.misjudged, watch.apart_from = True, group
                if len(group.members) == 1:
                    self._announce(group, Step(State.OPEN, None, "most requests do not wait in that queue"))
                self._set_free(watch, group, now)

    def _new_group(self, now: float) -> Group:
        self._groups.append(group := Group(self._new_lane(), now, enforcing=self._enforcing))
        return group

    def _regroup(self, watch: "RouteWatch", now: float) -> None:
        group, held = watch.group, [each for each in self._groups if each.limited]
        if group is not None and group.limited:
            if len(group.members) > 1 and _stands_apart(watch, group, now):
                watch.apart_from = group
                return self._leave(watch, group)
            held = [] if group.in_sight else held[: held.index(group)]  # it may still join an older one
        if joined := next((each for each in held if not each.in_sight and _belongs(watch, each, now)), None):
            if group is not None:
                self._leave(watch, group)
            self._join(watch, joined, now)
        elif group is None:
            # What a route learns beside a flood may be that flood's queue, unless that queue is in sight.
            watch.stats.learning = all(each.in_sight for each in held)
            self._suspect(watch, now)
        return None

    def _suspect(self, watch: "RouteWatch", now: float) -> None:
        """Routes with too few requests to prove anything alone add up what they have beyond chance."""
        if watch.stats.evidence <= CHANCE:
            self._suspects.pop(watch, None)
            return
        self._suspects[watch] = None
        late = [watch]
        if watch.stats.evidence < PROOF:
            late = [
                each
                for each in self._suspects
                if now - each.stats.last_late < STUCK * each.stats.baseline.mean
            ]
            if sum(each.stats.evidence - CHANCE for each in late) < PROOF + len(self._watches) / 8:
                return
        group = self._new_group(now)
        for each in late:
            self._join(each, group, now)

    def _join(self, watch: "RouteWatch", group: Group, now: float) -> None:
        self._suspects.pop(watch, None)
        watch.group, watch.stats.learning, watch.last_served = group, False, now
        group.add(watch.stats, now)
        if group.limited:
            self._scheduler.transfer(watch.route, group.lane)

    def _leave(self, watch: "RouteWatch", group: Group) -> None:
        group.remove(watch.stats)
        watch.group, watch.stats.learning = None, True
        self._scheduler.transfer(watch.route, watch.own_lane)
        if not group.members:
            self._groups.remove(group)

    def _members(self, group: Group) -> list["RouteWatch"]:
        return [self._watches[stats] for stats in group.members]

    def _dissolve(self, group: Group, now: float) -> None:
        for watch in self._members(group):
            if group.controller.unloaded != 1:
                watch.stats.rescale(group.controller.unloaded)
            self._set_free(watch, group, now)

    def _set_free(self, watch: "RouteWatch", group: Group, now: float) -> None:
        self._leave(watch, group)
        stats = watch.stats
        stats.forget_lateness()
        stats.ramp = max(stats.ramp, 2 * (watch.own_lane.in_flight + watch.own_lane.queue.size))
        watch.set_ramp(now)
        self._scheduler.dispatch(watch.own_lane, now)

    def _steer(self, group: Group, now: float) -> None:
        before, lane = group.controller.step, group.lane
        step = group.review(now, self._wall(now))
        self._report(group, before, step)
        if step.state is State.OPEN:
            self._dissolve(group, now)
        elif step.limit is not None:
            lane.stuck = sum(stats.stuck for stats in group.members)
            lane.limit.set(min(HARD_CAP, step.limit + lane.stuck), Basis.PROVEN)
            lane.service_time = group.service_time * group.controller.unloaded
            lane.rate = max(group.controller.held.knee / lane.service_time, group.usual_rate)
            lane.waits.tentative, lane.waits.first_piece = group.controller.held.tentative, group.first_piece
            self._show_queue(group, now)
            if before.limit is None:
                lane.waits.inside_since = group.late_since
                for watch in self._members(group):
                    self._scheduler.transfer(watch.route, lane)
            elif lane.in_flight <= lane.limit.value:
                lane.waits.inside_since = inf
            self._scheduler.dispatch(lane, now)
        elif before.limit is not None:
            lane.waits.forgive()
            for watch in self._members(group):
                watch.set_ramp(now)
                self._scheduler.transfer(watch.route, watch.own_lane)
                self._scheduler.dispatch(watch.own_lane, now)

    def _show_queue(self, group: Group, now: float) -> None:
        """The log hears of it once, when it has led to refusals."""
        lane = group.lane
        if group.first_piece and not group.sightings.keys:
            late = {
                stats: samples
                for stats in group.members
                if stats.first_pieces
                and (samples := stats.first_pieces.overdue(reversed(stats.running), 1, now))
            }
            if count_of(late) > (group.seen.waiting if group.seen and not group.logged else 0):
                self._name_queue(group, late, "a first piece", None)
        lane.by_looks = group.in_sight and not group.first_piece
        lane.bottleneck = group.seen if group.in_sight or group.sightings.do_wait(group.members) else None
        if lane.bottleneck is not None and lane.refused and not group.logged:
            group.logged = True
            self._scheduler.outbox.append(replace(lane.bottleneck, limit=lane.limit.value))

    def _report(self, group: Group, before: Step, step: Step) -> None:
        if step.mistaken and self._scheduler.recorder is not None:
            self._scheduler.recorder.lanes[self._name].false["experiment"] += group.lane.refused
        if step.mistaken or (before.state is State.DIP and step.state is not State.DIP):
            group.lane.refused = 0
        # The slot that is lent to a probe is no change of the limit.
        if (step.state, step.reason) != (before.state, before.reason) or step.state is State.DIP:
            self._announce(group, step)

    def _announce(self, group: Group, step: Step) -> None:
        if step.limit != group.announced:
            routes = [watch.route for watch in self._members(group)]
            old = group.announced or sum(sum(route.running) for route in routes)
            self._scheduler.outbox.append(
                LimitChanged(tuple(each.name for each in routes), old, step.limit, step.reason)
            )
            group.announced = step.limit

    def _new_lane(self) -> Lane:
        lane = Lane(self._name, Limit(RAMP_FLOOR, Basis.UNPROVEN), self._max_wait)
        lane.delay, lane.crowded_delay = COLD_DELAY, COLD_WAIT
        return lane


class RouteWatch:
    """Hears of one route's requests, and sets the ramp of its own lane."""

    def __init__(self, learner: Learner, route: Route, own_lane: Lane) -> None:
        self.route = route
        self.own_lane = own_lane
        self.stats = RouteStats()
        self.group: Group | None = None
        self.apart_from: Group | None = None
        self.last_served = 0.0  # kept while it is in a group
        self.beside: tuple[Group, Mark] | None = (
            None  # a limit that it is not under, with its counts back then
        )
        self.quick = False
        self.look_interval = 0.0  # it doubles with each look that finds none of this route waiting
        self._looked, self._load_then = -inf, 0
        self._learner = learner
        self._next_review = -inf

    def offered(self, now: float) -> None:
        if now >= self._next_review:
            self.review(now)
        self.stats.offered += 1

    def begin(self, permit: Permit, now: float) -> None:
        kind = permit.request.tenant, permit.request.criticality
        sample = permit.sample = self.stats.begin(now - permit.worked, kind, not permit.worked)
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
        if self.group is not None:
            self.group.end(stats, sample, now)
            self.last_served = now if outcome is SERVED else self.last_served
        if now >= self._next_review:
            self.review(now)
        elif self.own_lane.queue.size:
            self.set_ramp(now)

    def review(self, now: float) -> None:
        if now < self._next_review:
            return
        baseline = self.stats.baseline
        self.stats.review(now, self.own_lane.queue.size)
        self.quick = 0 < baseline.mean < QUICK
        # Reviewing quick work eight times in each service time would cost more than the work.
        leisurely = self.quick and self.group is None and not self.route.lane.queue.size
        self._next_review = now + max(baseline.latency / 8, 4 * QUICK if leisurely else QUICK / 4)
        self.set_ramp(now)
        if not self.quick:
            self._seek_a_queue(now)
        self._learner.review(self, now)

    def _seek_a_queue(self, now: float) -> None:
        stats, group = self.stats, self.group
        if stats.first_pieces is not None and (pieces := stats.streams(now)):
            self._next_review = min(self._next_review, now + pieces.usual / 2)
            if group is None or not group.limited:
                self._learner.see_streams(self, pieces, now)
        load, usual = len(stats.running) + self.own_lane.queue.size, stats.mark.long_run * stats.baseline.mean
        if group is None and load <= usual + 3 * sqrt(usual) + FEW:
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
        lane.limit.set(HARD_CAP if only_slower else min(HARD_CAP, int(stats.ramp)))
        if not stats.baseline.weight:
            return
        time = self.route.service_time = lane.service_time = stats.baseline.mean
        lane.rate = stats.mark.throughput
        lane.crowded_delay = YOUNG * time if now - (stats.born or 0.0) < YOUNG * time else 0.0
        overdue = lane.queue.size and stats.is_overdue(now)
        lane.delay = max(GAIN * time if overdue else 0.0, min(COLD_DELAY, lane.crowded_delay))


def _belongs(watch: RouteWatch, group: Group, now: float) -> bool:
    """Whether a route should come under a limit that already holds."""
    stats, tier = watch.stats, _top_tier(watch.route.running)
    if group is watch.apart_from and tier == _top_tier(group.lane.running):
        return False
    # A busy process slows even trivial work. But what ends in a tenth of the group's time met no queue.
    if stats.baseline.weight and stats.present_latency(now) < group.service_time / 10:
        return False
    if stats.evidence >= (PROOF if watch.group is None else PROOF / 2):
        # A pause of the process makes a quick route late for a moment.
        lasting = stats.baseline.mean > group.service_time / 4 or (
            stats.last_late - stats.late_since.at > STUCK * group.service_time and not stats.on_time
        )
        # Long, lesser work may be filling the pool for which it has needed a limit of its own.
        lasting |= watch.group is not None and watch.group.limited and tier > _top_tier(group.lane.running)
        # One that answers nothing while the others flow has a trouble of its own. So has one that is later
        # than the group's short wait can explain.
        explained = stats.baseline.latency < group.service_time * group.controller.unloaded
        if lasting and (group.overrun or (explained and stats.served > stats.late_since.served)):
            return True
    # A rare route cannot prove anything. One request that waits like the group's will do, if none is prompt.
    usual, oldest = LATE * stats.baseline.mean, next(iter(stats.running), None)
    waits = oldest is not None and now - oldest.started > usual + LATE * group.service_time
    none_prompt = stats.last_on_time < group.late_since - LATE * usual
    if group.overrun and waits and none_prompt and (usual or len(stats.running) < FEW):
        return True
    if group.overrun and stats.evidence > CHANCE and stats.last_on_time < group.late_since:
        return True
    # Long requests can fill a pool while only short ones show the wait. So a route whose demand has surged
    # is held too, if it is less critical or if the limit has not helped without it.
    if watch.beside is None or watch.beside[0] is not group:
        watch.beside = group, stats.mark._replace(at=now, offered=stats.offered)
    then = watch.beside[1]
    too_slow_to_tell = not 0 < LATE * stats.baseline.latency < (GAIN - 1) * group.service_time
    surged = beyond_chance(stats.offered - then.offered, SURGE * then.long_run * (now - then.at))
    return too_slow_to_tell and surged and (group.crowded_out or any(group.lane.running[tier + 1 :]))


def _stands_apart(watch: RouteWatch, group: Group, now: float) -> bool:
    """Whether it is hung, or on time although the group's wait would have made it late."""
    stats, time = watch.stats, group.service_time * group.controller.unloaded
    if stats.stuck > PROOF / 2 and now - watch.last_served > STUCK * max(stats.baseline.mean, time):
        return True
    quick = LATE * stats.baseline.latency < (GAIN - 1) * time
    return quick and stats.on_time > PROOF and now - stats.last_late > STUCK / 2 * time


def _top_tier(running: list[int]) -> int:
    return max((tier for tier, count in enumerate(running) if count), default=0)
