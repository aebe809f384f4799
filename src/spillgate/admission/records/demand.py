"""Demand over capacity: a signal for autoscalers, which shedding does not hide as it hides CPU use.

While a lane is saturated, what it finishes is its capacity. That tells what share of the capacity one request
of each route takes, and the shares are remembered for when the overload has passed. Demand is then the
offered rate times those shares, for the fullest bottleneck. A fixed limit gives the shares without any
overload.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from math import expm1

from spillgate.admission.lane import Lane, Route
from spillgate.admission.limit.in_force import Basis
from spillgate.admission.request import IDLE_LANES

SMOOTHING = 3.0  # seconds, or service times if those are longer
BUSY = 0.8  # of a limit: with less in flight, as in a dip, it is not at capacity


@dataclass(slots=True)
class Flow:
    offered: int = 0  # since the last update
    finished: int = 0
    offered_rate: float = 0.0
    finished_rate: float = 0.0
    share: float | None = None  # of a second of capacity, that one request takes
    bottleneck: object = None


class Demand:
    def __init__(self) -> None:
        self.flows: defaultdict[Route, Flow] = defaultdict(Flow)
        self.ratio: float | None = None  # None while no capacity is known
        self._age = 0.0

    def update(self, elapsed: float, loop_is_full: bool, now: float) -> None:
        self._age += elapsed
        lanes: defaultdict[object, list[Route]] = defaultdict(list)
        for route, flow in self.flows.items():
            window = SMOOTHING * max(1.0, route.lane.service_time)
            weight = expm1(-elapsed / window) / expm1(-self._age / window)
            flow.offered_rate += (flow.offered / elapsed - flow.offered_rate) * weight
            flow.finished_rate += (flow.finished / elapsed - flow.finished_rate) * weight
            flow.offered = flow.finished = 0
            if route.lane.name not in IDLE_LANES:
                lanes[route.lane].append(route)
        for routes in lanes.values():
            self._learn(routes[0].lane, routes, loop_is_full, now)
        self.ratio = max(map(_fullness, self._by_bottleneck()), default=None)

    def _learn(self, lane: Lane, routes: list[Route], loop_is_full: bool, now: float) -> None:
        flows = [self.flows[route] for route in routes]
        times = [route.service_time if route.watch else lane.service_time for route in routes]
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

    def _by_bottleneck(self) -> Iterable[list[Flow]]:
        groups: defaultdict[object, list[Flow]] = defaultdict(list)
        for flow in self.flows.values():
            if flow.share is not None:
                groups[flow.bottleneck].append(flow)
        return groups.values()


def _fullness(flows: list[Flow]) -> float:
    """What has been finished was within capacity, however low that was once measured."""
    used = sum(flow.finished_rate * (flow.share or 0) for flow in flows)
    for flow in flows if used > 1 else ():
        flow.share = (flow.share or 0) / used
    return sum(flow.offered_rate * (flow.share or 0) for flow in flows)
