"""Finds a request's route by the names of its lane and route. However many names there are, it is bounded."""

from spillgate.admission.lane import Lane
from spillgate.admission.learning.learner import Learner
from spillgate.admission.limit import HARD_CAP, Limit
from spillgate.admission.policy import Policy
from spillgate.admission.request import DEFAULT_LANE, IDLE_LANES, READS
from spillgate.admission.route import Route
from spillgate.admission.scheduler import Scheduler

MAX_LANES = 64  # further names share the default lane
MAX_ROUTES = 1024  # further routes of a lane count as one
OTHER_ROUTES = "(other)"


class Directory:
    def __init__(self, policy: Policy, scheduler: Scheduler) -> None:
        self.routes: dict[tuple[str, str], Route] = {}
        self._policy = policy
        self._scheduler = scheduler
        self._groups: dict[str, Lane | Learner] = {
            name: Lane(name, Limit(policy.lanes.get(name, HARD_CAP)), max_wait=0) for name in IDLE_LANES
        }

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
        route = Route(name, group) if isinstance(group, Lane) else group.new_route(name)
        self.routes[lane, name] = route
        return route

    def _new_group(self, name: str) -> Lane | Learner:
        policy = self._policy
        if limit := policy.lanes.get(name, None if name == READS else policy.limit):
            return Lane(name, Limit(limit), policy.max_wait)
        return Learner(name, self._scheduler, policy.max_wait, experiments=not policy.shadow)
