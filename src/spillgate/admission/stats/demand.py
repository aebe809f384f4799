"""Demand over capacity: a signal for autoscalers, which shedding does not hide as it hides CPU use.

While a lane is saturated, what it finishes is its capacity. That tells what share of the capacity one request
of each route takes, and the shares are remembered for when the overload has passed. Demand is then the
offered rate times those shares, for the fullest bottleneck. A fixed limit gives the shares without any
overload.

Workers that share a bottleneck get uneven parts of it, so their own ratios differ widely. The whole
service's ratio is the sum of what they are offered, over the sum of what they can serve.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import expm1
from typing import NamedTuple

from spillgate.admission.in_force import Basis
from spillgate.admission.lane import Lane, Route
from spillgate.admission.request import IDLE_LANES

SMOOTHING = 3.0  # seconds, or service times if those are longer
BUSY = 0.8  # of a limit: with less in flight, as in a dip, it is not at capacity


@dataclass(slots=True)
class Flow:
    offered: int = 0  # since the last update
    finished: int = 0
    offered_rate: float = 0.0
    finished_rate: float = 0.0
    # Seconds of the whole bottleneck that one request takes: 0.005 at 200 a second.
    share: float | None = None
    bottleneck: object = None


class Load(NamedTuple):
    """One route of one process, in requests a second."""

    route: str
    offered: float
    capacity: float  # at the present mix of routes; until that is known, the rate of finished requests
    bottleneck: int | None  # the same for routes that share one; None while the capacity is unknown


def name_of(route: Route) -> str:
    return f"{route.lane.name} {route.name}"


def ratios(processes: Sequence[Sequence[Load]]) -> dict[str, float]:
    """By route: demand over capacity at its bottleneck, across all processes, where that is known."""
    offered: defaultdict[str, float] = defaultdict(float)
    capacity: defaultdict[str, float] = defaultdict(float)
    bottlenecks: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
    for number, loads in enumerate(processes):
        for load in loads:
            offered[load.route] += load.offered
            capacity[load.route] += load.capacity
            if load.bottleneck is not None:
                bottlenecks[number, load.bottleneck].append(load.route)
    found: dict[str, float] = {}
    for routes in bottlenecks.values():
        ratio = sum(offered[each] for each in routes) / (sum(capacity[each] for each in routes) or 1.0)
        found |= {each: max(ratio, found.get(each, 0.0)) for each in routes}
    return found


class Demand:
    def __init__(self) -> None:
        self.flows: defaultdict[Route, Flow] = defaultdict(Flow)
        self._fullness: dict[object, float] = {}  # by bottleneck
        self._age = 0.0

    def update(self, elapsed: float, loop_is_full: bool, now: float) -> None:
        self._age += elapsed
        lanes: defaultdict[object, list[Route]] = defaultdict(list)
        for route, flow in self.flows.items():
            window = SMOOTHING * max(1.0, route.lane.waits.service_time)
            weight = expm1(-elapsed / window) / expm1(-self._age / window)
            flow.offered_rate += (flow.offered / elapsed - flow.offered_rate) * weight
            flow.finished_rate += (flow.finished / elapsed - flow.finished_rate) * weight
            flow.offered = flow.finished = 0
            if route.lane.name not in IDLE_LANES:
                lanes[route.lane].append(route)
        for routes in lanes.values():
            self._learn(routes[0].lane, routes, loop_is_full, now)
        groups: defaultdict[object, list[Flow]] = defaultdict(list)
        for flow in self.flows.values():
            groups[flow.bottleneck].append(flow)
        self._fullness = {key: _fullness(flows) for key, flows in groups.items() if key is not None}

    def loads(self) -> list[Load]:
        loads, numbers = [], {each: number for number, each in enumerate(self._fullness)}
        for route, flow in self.flows.items():
            fullness = self._fullness.get(flow.bottleneck)
            capacity = flow.offered_rate / fullness if fullness else flow.finished_rate
            if route.lane.name not in IDLE_LANES:
                loads.append(Load(name_of(route), flow.offered_rate, capacity, numbers.get(flow.bottleneck)))
        return loads

    def _learn(self, lane: Lane, routes: list[Route], loop_is_full: bool, now: float) -> None:
        flows = [self.flows[route] for route in routes]
        times = [route.service_time if route.watch else lane.waits.service_time for route in routes]
        work = sum(flow.finished_rate * time for flow, time in zip(flows, times, strict=True))
        full = lane.limit.basis is not Basis.UNPROVEN and lane.in_flight >= BUSY * lane.limit.value
        pressed = bool(lane.queue.size) or now - max(lane.waits.last_loss) < 1
        held_back = loop_is_full and any(flow.finished_rate < BUSY * flow.offered_rate for flow in flows)
        if not work:
            return
        if held_back or (full and pressed):
            slots = work
        elif lane.limit.basis is Basis.FIXED:
            slots = lane.limit.value
        else:
            return
        for flow, time in zip(flows, times, strict=True):
            flow.share, flow.bottleneck = time / slots, lane


def _fullness(flows: list[Flow]) -> float:
    """Demand over capacity for the flows of one bottleneck.

    If more was finished than the shares allow, capacity was measured too low, and they are scaled down first.
    """
    used = sum(flow.finished_rate * (flow.share or 0) for flow in flows)
    for flow in flows if used > 1 else ():
        flow.share = (flow.share or 0) / used
    return sum(flow.offered_rate * (flow.share or 0) for flow in flows)
