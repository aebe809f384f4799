"""Learns the limits of one named lane, by moving its routes in and out of bottlenecks.

Each route starts with a limit and a queue of its own. Congested routes share one bottleneck, except those
that have shown that they stand apart, which get one each.
"""

from spillgate.admission.events import LimitChanged
from spillgate.admission.lane import Lane
from spillgate.admission.learning.bottleneck import Bottleneck
from spillgate.admission.learning.grouping import (
    accomplices,
    is_bystander,
    is_congested,
    is_hung,
    may_be_a_pause,
    outranks,
    waits_with,
)
from spillgate.admission.learning.watch import Watch
from spillgate.admission.limit import HARD_CAP, Basis, Limit
from spillgate.admission.route import Route
from spillgate.admission.scheduler import Scheduler


class Learner:
    def __init__(self, name: str, scheduler: Scheduler, max_wait: float | None, *, experiments: bool) -> None:
        self._name = name
        self._scheduler = scheduler
        self._max_wait = max_wait
        self._experiments = experiments
        self._watches: list[Watch] = []
        self._shared: Bottleneck | None = None

    @property
    def experimenting(self) -> bool:
        return self._shared is not None and self._shared.lane.limit.basis is Basis.TESTING

    def new_route(self, name: str) -> Route:
        route = Route(name, self._new_lane(Basis.RAMP))
        self._watch(route)
        return route

    def adopt(self, route: Route) -> None:
        """Take over a route that had a fixed limit."""
        self._scheduler.transfer(route, self._new_lane(Basis.RAMP))
        self._watch(route)

    def _watch(self, route: Route) -> None:
        route.watch = Watch(self, route)
        self._watches.append(route.watch)

    def follow(self, max_wait: float | None, experiments: bool, now: float) -> None:
        self._max_wait, self._experiments = max_wait, experiments
        for watch in self._watches:
            if watch.bottleneck is not None and not experiments:
                self._dissolve(watch.bottleneck, 0, now)
            watch.own_lane.max_wait = watch.route.lane.max_wait = max_wait

    def review(self, watch: Watch, now: float) -> None:
        watch.review(now)
        if self._experiments:
            self._regroup(watch, now)
        bottleneck = watch.bottleneck
        if bottleneck is not None and now >= bottleneck.next_review:
            before = bottleneck.lane.limit.value
            bottleneck.review(now)
            self._report(bottleneck, before)
            if (needless := bottleneck.take_needless_refusals()) and self._scheduler.recorder is not None:
                self._scheduler.recorder.lanes[self._name].false["experiment"] += needless
            if bottleneck.allowance is not None:
                self._dissolve(bottleneck, bottleneck.allowance, now)
        if watch.route.lane.queue.size:
            self._scheduler.dispatch(watch.route.lane, now)

    def _regroup(self, watch: Watch, now: float) -> None:
        bottleneck = watch.bottleneck
        if bottleneck is None:
            shared = None if watch.apart else self._shared
            if shared and may_be_a_pause(watch, shared.lane, now):
                return
            if is_congested(watch, self._watches, now) or (shared and waits_with(watch, shared.members)):
                if self._shared and outranks(watch, self._shared.lane):
                    watch.apart, watch.tied = False, watch.apart or watch.tied
                self._join(watch, now)
        elif (hung := is_hung(watch, bottleneck.members)) or is_bystander(watch, bottleneck.members):
            self._leave(watch, bottleneck)
            watch.apart = True
            if hung:
                self._join(watch, now)
            self._scheduler.dispatch(bottleneck.lane, now)

    def _recruit(self, bottleneck: Bottleneck, now: float) -> bool:
        found = accomplices(bottleneck.lane.running, self._watches) if bottleneck is self._shared else []
        for watch in found:
            watch.apart = False
            self._join(watch, now)
        return bool(found)

    def _join(self, watch: Watch, now: float) -> None:
        bottleneck = None if watch.apart else self._shared
        before = (watch.route.lane if bottleneck is None else bottleneck.lane).limit.value
        if bottleneck is None:
            bottleneck = Bottleneck(self._new_lane(Basis.TESTING), self._recruit)
            self._shared = self._shared if watch.apart else bottleneck
        self._scheduler.transfer(watch.route, bottleneck.lane)
        watch.bottleneck = bottleneck
        bottleneck.add(watch, now)
        self._report(bottleneck, before)

    def _leave(self, watch: Watch, bottleneck: Bottleneck) -> None:
        bottleneck.members.remove(watch)
        watch.bottleneck = None
        self._scheduler.transfer(watch.route, watch.own_lane)

    def _dissolve(self, bottleneck: Bottleneck, allowance: float, now: float) -> None:
        if bottleneck is self._shared:
            self._shared = None
            for watch in self._watches:
                watch.apart = watch.apart and watch.bottleneck is not None
        for watch in list(bottleneck.members):
            self._leave(watch, bottleneck)
            watch.apart, watch.tied = self._shared is not None, False
            watch.acquit(allowance, now)
            self._scheduler.dispatch(watch.own_lane, now)

    def _new_lane(self, basis: Basis) -> Lane:
        return Lane(self._name, Limit(HARD_CAP, basis), self._max_wait)

    def _report(self, bottleneck: Bottleneck, before: int) -> None:
        after = bottleneck.lane.limit.value if bottleneck.allowance is None else None
        if after != before:
            routes = tuple(watch.route.name for watch in bottleneck.members)
            self._scheduler.outbox.append(LimitChanged(routes, before, after, bottleneck.evidence))
