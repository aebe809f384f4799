"""Decides which routes share a limit.

Each route starts in a lane of its own. Routes that slow down together most likely wait for the same thing,
and under separate limits each would find itself innocent; so they join one bottleneck. A member leaves when
it is healthy while the others are not, or far slower than they are, and is kept apart from then on.
"""

from statistics import median

from spillgate.admission.events import LimitChanged
from spillgate.admission.lane import Lane, Route
from spillgate.admission.learning.bottleneck import Bottleneck
from spillgate.admission.learning.watch import SLOW, SURE, Watch, usual_most
from spillgate.admission.limit import HARD_CAP, Basis, Limit
from spillgate.admission.scheduler import Scheduler

FEWEST = 5  # in flight: below this there is nothing to limit
SLOWISH = 1.3
ALIKE = 3  # the factor within which two routes' delays suggest one cause
APART = 5  # the factor between two routes' delays that shows separate causes


class Learner:
    def __init__(self, name: str, scheduler: Scheduler, max_wait: float | None, *, experiments: bool) -> None:
        self._name = name
        self._scheduler = scheduler
        self._max_wait = max_wait
        self._experiments = experiments
        self._watches: list[Watch] = []
        self._shared: Bottleneck | None = None

    def new_route(self, name: str) -> Route:
        route = Route(name, self._new_lane(Basis.RAMP))
        route.watch = Watch(self, route)
        self._watches.append(route.watch)
        return route

    def _new_lane(self, basis: Basis) -> Lane:
        return Lane(self._name, Limit(HARD_CAP, basis), self._max_wait)

    def review(self, watch: Watch, now: float) -> None:
        watch.review(now)
        if watch.bottleneck is not None:
            self._review_member(watch, watch.bottleneck, now)
        elif self._experiments and self._congested(watch):
            self._join(watch, now)
        bottleneck = watch.bottleneck
        if bottleneck is not None and now >= bottleneck.next_review:
            before = bottleneck.lane.limit.value
            bottleneck.review(now)
            self._report(bottleneck, before)
            if bottleneck.allowance is not None:
                self._dissolve(bottleneck, bottleneck.allowance, now)
        if watch.route.lane.queue.size:
            self._scheduler.dispatch(watch.route.lane, now)

    def _congested(self, watch: Watch) -> bool:
        if watch.swamped or (watch.lossy and watch.route.lane.in_flight >= FEWEST):
            return True
        if self._shared is not None and not watch.apart and watch.slowdown > SLOWISH:
            # Beside a known bottleneck, it is enough to be delayed by about as long as its routes are.
            delay = median(member.excess for member in self._shared.members)
            visible = watch.baseline.mean < ALIKE * delay
            if watch.excess > delay / ALIKE > 0 and watch.surprise > (1.5 if visible else SURE):
                return True
        if not watch.suspect:
            return False
        # A cohort is a small sample. Real congestion also shows as more in flight than the throughput explains.
        slow = [other for other in self._watches if other.slowdown > SLOW and other.bottleneck is None]
        crowd = sum(other.route.lane.in_flight for other in slow)
        return crowd >= max(FEWEST, usual_most(1.3 * sum(other.busy for other in slow)))

    def _join(self, watch: Watch, now: float) -> None:
        bottleneck = None if watch.apart else self._shared
        if bottleneck is None:
            bottleneck = Bottleneck(self._new_lane(Basis.TESTING), self._recruit)
            if not watch.apart:
                self._shared = bottleneck
        before = bottleneck.lane.limit.value if bottleneck.members else watch.route.lane.limit.value
        self._scheduler.transfer(watch.route, bottleneck.lane)
        watch.bottleneck = bottleneck
        bottleneck.add(watch, now)
        self._report(bottleneck, before)

    def _recruit(self, bottleneck: Bottleneck, now: float) -> bool:
        """A cut did not help. Before its routes are acquitted, try it with any others that have grown crowded.

        Long requests can fill a pool while only the short ones show the wait.
        """
        top = max((tier for tier, count in enumerate(bottleneck.lane.running) if count), default=0)
        outside = [watch for watch in self._watches if watch.bottleneck is None and watch.baseline.weight]
        crowded = [watch for watch in outside if watch.crowded or any(watch.route.running[:top])]
        if bottleneck is not self._shared:
            return False
        for watch in crowded:
            watch.apart = False
            self._join(watch, now)
        return bool(crowded)

    def _review_member(self, watch: Watch, bottleneck: Bottleneck, now: float) -> None:
        if len(bottleneck.members) < 2:
            return
        fellows = [other for other in bottleneck.members if other is not watch]
        others = [other for other in fellows if other.surprise]
        if not others or not watch.surprise:
            return
        slowest = max(1.0, *(other.slowdown for other in others))
        hung = watch.suspect and watch.slowdown > APART * slowest
        hung = hung and watch.excess > APART * max(other.excess + other.baseline.mean for other in fellows)
        # A slow route hides a short wait, so only a quick one can show that it is not waiting with the others.
        delay = median(other.excess for other in others)
        healthy = watch.healthy_cohorts >= 3 and watch.baseline.mean < delay and slowest > SLOWISH
        if hung or healthy:
            self._leave(watch, bottleneck, now)
            watch.apart = True
            if hung:
                self._join(watch, now)
            self._scheduler.dispatch(bottleneck.lane, now)

    def _leave(self, watch: Watch, bottleneck: Bottleneck, now: float) -> None:
        bottleneck.members.remove(watch)
        watch.bottleneck = None
        self._scheduler.transfer(watch.route, watch.own_lane)

    def _dissolve(self, bottleneck: Bottleneck, allowance: float, now: float) -> None:
        if bottleneck is self._shared:
            self._shared = None
        for watch in list(bottleneck.members):
            self._leave(watch, bottleneck, now)
            watch.apart = False
            watch.acquit(allowance, now)
            self._scheduler.dispatch(watch.own_lane, now)

    def _report(self, bottleneck: Bottleneck, before: int) -> None:
        after = bottleneck.lane.limit.value if bottleneck.allowance is None else None
        if after != before:
            routes = tuple(watch.route.name for watch in bottleneck.members)
            self._scheduler.outbox.append(LimitChanged(routes, before, after, bottleneck.evidence))
