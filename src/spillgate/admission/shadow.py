"""Shadow mode: every request starts at once, and a stand-in for it meets the scheduler that would enforce.

Each lane that has a limit gets a *twin*, with the same limit and wait policy, in which stand-ins run, queue
and are refused. They do no work, so real work frees their slots: a stand-in ends once the real service
has finished as much. A flooded service thus frees slots at its capacity, which need not be estimated, and one
that keeps up leaves no backlog. What a pile then wastes, by thrashing or on work that is cancelled, is added.
"""

from dataclasses import dataclass, field
from heapq import heappop, heappush
from math import inf
from weakref import WeakKeyDictionary

from spillgate.admission.in_force import Basis
from spillgate.admission.lane import Lane, Permit, Route
from spillgate.admission.policy import Policy
from spillgate.admission.request import FEW, IDLE_LANES, Request
from spillgate.admission.scheduler import Scheduler
from spillgate.terms import Reason, Refusal


@dataclass(slots=True)
class _Twin:
    route: Route  # the only one in the twin lane
    running: list[tuple[float, int, Permit]] = field(default_factory=list)  # a heap, by their earliest end
    finished: float = 0.0  # real work that no stand-in has been matched with
    served: int = 0
    wasted: float = 0.0  # the limit's, when it last caught up
    quickest: float = inf  # under a fixed limit: the lowest that the mean service time has been


class Shadow(Scheduler):
    def __init__(self, real: Scheduler, policy: Policy) -> None:
        super().__init__(policy, real.chance)
        self._real = real
        self._twins: WeakKeyDictionary[Lane, _Twin] = WeakKeyDictionary()  # by the real lane

    def admit(self, request: Request, route: Route, reason: Reason | None, now: float) -> Permit:
        lane, is_refused = route.lane, reason is not None
        if reason is not None:
            self._real.refuse(request, lane, reason, now)
        elif lane.limit.basis is not Basis.UNPROVEN and lane.name not in IDLE_LANES:
            twin = self._twins.get(lane) or self._new_twin(lane)
            self._catch_up(twin, lane, now)
            is_refused = isinstance(self.place(request, twin.route, now), Refusal)
        return self._real.grant(request, route, now, excused=is_refused)

    def leave(self, route: Route, has_failed: bool, now: float) -> None:
        """Call once a real request has left its slot."""
        if (twin := self._twins.get(lane := route.lane)) is None:
            return
        work = route.service_time or 1.0
        twin.finished = min(twin.finished + work * (not has_failed), lane.limit.value * work)
        twin.served += 1
        if route.watch is None and twin.served > FEW:  # the limit would have kept a pile from slowing it
            twin.quickest = min(twin.quickest if lane.in_flight else inf, lane.waits.service_time)
            lane.waits.service_time = min(lane.waits.service_time, 2 * twin.quickest)
        self._catch_up(twin, lane, now)

    def _new_twin(self, lane: Lane) -> _Twin:
        own = self.new_lane(lane.name, lane.limit, None)
        own.waits = lane.waits
        return self._twins.setdefault(lane, _Twin(Route("", own)))

    def _catch_up(self, twin: _Twin, real: Lane, now: float) -> None:
        self._running, lane = twin.running, twin.route.lane  # where stand-ins that start now are noted
        twin.finished, twin.wasted = twin.finished + real.limit.wasted - twin.wasted, real.limit.wasted
        # A fixed limit may serve less than the service can. A learned one never does.
        ended = now - real.waits.service_time if real.limit.basis is Basis.FIXED else inf
        while twin.running and twin.running[0][0] <= ended:
            if twin.finished <= 0 and real.in_flight >= lane.in_flight:
                break
            permit = heappop(twin.running)[2]
            twin.finished -= (self._time_of(permit) or 1.0) * (twin.finished > 0)
            self.unseat(permit, twin.route, now)
            self.dispatch(lane, now)
        while lane.queue.size and self.expire(lane.queue.oldest_of_worst(), now):
            pass
        self.outbox.clear()

    def _time_of(self, permit: Permit) -> float:
        return self._real.route_of(permit.request.lane, permit.request.route).service_time

    def seat(self, permit: Permit, route: Route, now: float) -> None:
        super().seat(permit, route, now)
        heappush(self._running, (now + self._time_of(permit), sum(self.tally.admitted), permit))

    def weight_of(self, tenant: str | None) -> float:
        return self._real.weight_of(tenant)

    def refuse(self, request: Request, lane: Lane, reason: Reason, now: float) -> Refusal:
        return self._real.refuse(request, lane, reason, now)

    def end(self, now: float) -> None:
        """Take the waiting stand-ins out of the real lanes' wait policies."""
        for twin in self._twins.values():
            for ticket in twin.route.lane.queue.tickets():
                self.remove(ticket, True, now)
