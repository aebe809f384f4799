"""Finds a route by its lane's name and its own. The table stays bounded, however many names it sees."""

from spillgate.admission.in_force import HARD_CAP, Limit
from spillgate.admission.lane import Lane, Route
from spillgate.admission.limit.learner import Learner
from spillgate.admission.policy import Policy, WallClock
from spillgate.admission.request import DEFAULT_LANE, IDLE_LANES, OTHER_ROUTES, READS
from spillgate.admission.scheduler import Scheduler

MAX_LANES = 64  # further names share the default lane
MAX_ROUTES = 1024  # in all lanes together; further routes count as one in each lane


class RouteTable:
    def __init__(self, policy: Policy, scheduler: Scheduler, wall: WallClock) -> None:
        self.routes: dict[tuple[str, str], Route] = {}
        self._wall = wall
        self._policy = policy
        self._scheduler = scheduler
        self._groups = {name: self._new_group(name) for name in IDLE_LANES}

    def find(self, lane: str, name: str) -> Route:
        if route := self.routes.get((lane, name)):
            return route
        if lane not in self._groups:
            if len(self._groups) >= MAX_LANES and lane != DEFAULT_LANE and lane not in self._policy.lanes:
                return self.find(DEFAULT_LANE, name)
            self._groups[lane] = self._new_group(lane)
        if len(self.routes) >= MAX_ROUTES and name != OTHER_ROUTES:
            return self.find(lane, OTHER_ROUTES)
        group = self._groups[lane]
        route = self.routes[lane, name] = Route(name, group if isinstance(group, Lane) else group.new_lane())
        if isinstance(group, Learner):
            group.adopt(route)
        self._scheduler.outbox.append(route)
        return route

    def learners(self) -> list[Learner]:
        return [group for group in self._groups.values() if isinstance(group, Learner)]

    def follow(self, policy: Policy, now: float) -> None:
        """Work in flight keeps its slots, and a limit that is still learned keeps what it has learned."""
        self._policy = policy
        for name, group in self._groups.items():
            limit = self._limit_of(name)
            if isinstance(group, Learner) and limit is None:
                group.follow(policy, now)
            elif isinstance(group, Lane) and limit is not None:
                group.limit.set(limit)
                group.waits.max_wait = 0 if name in IDLE_LANES else policy.max_wait
            else:
                self._rehouse(name, self._new_group(name))

    def _rehouse(self, name: str, group: Lane | Learner) -> None:
        """Move a lane's routes to `group`, when its limit changes from fixed to learned or back."""
        self._groups[name] = group
        for route in (each for each in self.routes.values() if each.lane.name == name):
            if isinstance(group, Lane):
                route.watch, route.quick = None, False
                self._scheduler.transfer(route, group)
            else:
                group.adopt(route)

    def _limit_of(self, name: str) -> int | None:
        usual = HARD_CAP if name in IDLE_LANES else None if name == READS else self._policy.limit
        return self._policy.lanes.get(name, usual)

    def _new_group(self, name: str) -> Lane | Learner:
        policy = self._policy
        if limit := self._limit_of(name):
            return self._scheduler.new_lane(name, Limit(limit), 0 if name in IDLE_LANES else policy.max_wait)
        return Learner(name, self._scheduler, self._wall, policy)
