"""A shedder's state and counters at one moment."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from spillgate.admission.events import LimitChanged, QueueSeen
from spillgate.admission.in_force import Basis
from spillgate.admission.lane import Route
from spillgate.admission.limit.watch import RouteWatch
from spillgate.admission.request import EVENT_LOOP, IDLE_LANES, STALLED, SUBSCRIPTIONS
from spillgate.admission.stats.demand import name_of
from spillgate.admission.stats.recorder import Totals
from spillgate.config.options import Mode
from spillgate.memory.capacity import demand_of
from spillgate.memory.recall import Remembered
from spillgate.runtime.driver import Driver
from spillgate.terms import Criticality, Reason


@dataclass(frozen=True, slots=True)
class LaneSnapshot:
    name: str
    routes: tuple[str, ...]
    limit: int | None  # None while its routes are healthy, and where shadow mode cannot know it
    in_flight: int
    queued: int
    ramp: int | None  # while there is no limit: how many may run before newcomers are briefly delayed
    stuck: int  # requests in flight that later ones have overtaken; they are added to the limit
    bottleneck: QueueSeen | None  # what its admitted requests are seen to wait for; `str()` words it


@dataclass(frozen=True, slots=True)
class RouteSnapshot:
    """Rates are a second, over the last few."""

    name: str
    offered: float  # calls: a retry is not counted again
    retries: float
    goodput: float
    served: float  # in time or not
    refused: float
    latency: float | None  # the mean seconds of those served, with their wait
    baseline: float | None  # the same with no queue; None until it is known, and under a fixed limit
    demand: float | None  # over the capacity of its bottleneck; None until that is known


@dataclass(frozen=True, slots=True)
class Snapshot:
    mode: Mode
    in_flight: int  # work that holds a slot
    queued: int
    subscriptions: int
    stalled: int
    admitted: int
    delayed: int  # of those admitted: the ones that waited for a slot first
    parked: int  # requests that were held back for a busy event loop, and then let go
    abandoned: int  # waiters that never ran, because their callers left
    refused: int
    would_refuse: int  # in shadow mode, where only draining refuses
    by_reason: dict[Reason, int]  # splits `would_refuse` in shadow mode, and otherwise `refused`
    by_criticality: dict[Criticality, int]
    malformed_headers: int
    lanes: tuple[LaneSnapshot, ...]
    routes: tuple[RouteSnapshot, ...]  # empty unless metrics or a status page are on
    draining: bool
    limit_changes: tuple[tuple[float, LimitChanged], ...]  # the latest, timed by the shedder's clock
    memory: tuple[Remembered, ...]  # of the routes that have had a request


def take_snapshot(driver: Driver, mode: Mode) -> Snapshot:
    gate = driver.gate
    lanes = []
    idle: Counter[str] = Counter()
    for lane, routes in gate.lanes().items():
        if lane.name in IDLE_LANES:
            idle[lane.name] = lane.in_flight
        else:
            limit, ramp = lane.limit.named, lane.limit.value if lane.limit.basis is Basis.UNPROVEN else None
            load = lane.in_flight, lane.queue.size
            lanes.append(
                LaneSnapshot(lane.name, tuple(routes), limit, *load, ramp, lane.stuck, lane.limit.bottleneck)
            )
    by_reason: Counter[Reason] = Counter()
    by_criticality: Counter[Criticality] = Counter()
    for tier, counts in zip(
        Criticality, gate.tally.would_refuse if mode == "shadow" else gate.tally.refused, strict=True
    ):
        by_reason += Counter(counts)
        by_criticality += Counter({tier: sum(counts.values())})
    return Snapshot(
        mode=mode,
        in_flight=sum(lane.in_flight for lane in lanes),
        queued=sum(lane.queued for lane in lanes) + sum(room.queue.size for room in gate.waiting_rooms),
        subscriptions=idle[SUBSCRIPTIONS],
        stalled=idle[STALLED],
        admitted=sum(gate.tally.admitted),
        delayed=gate.tally.delayed,
        parked=gate.tally.parked,
        abandoned=gate.tally.abandoned,
        refused=sum(sum(counts.values()) for counts in gate.tally.refused),
        would_refuse=sum(sum(counts.values()) for counts in gate.tally.would_refuse),
        by_reason=by_reason,
        by_criticality=by_criticality,
        malformed_headers=driver.malformed_headers,
        lanes=tuple(lanes),
        routes=routes_of(driver),
        draining=driver.unready,
        limit_changes=tuple(driver.limit_changes),
        memory=driver.keeper.remembered(),
    )


def routes_of(driver: Driver, demands: Mapping[str, float] | None = None) -> tuple[RouteSnapshot, ...]:
    """`demands` are those of the whole server, in place of this process's own. Call with the lock held."""
    if (recorder := driver.gate.recorder) is None:
        return ()
    demands = demands or demand_of([recorder.demand.loads()], driver.keeper.capacities())
    rates: defaultdict[str, list[Totals]] = defaultdict(list)
    for (in_shadow, lane, label), record in recorder.records.items():
        if in_shadow == recorder.shadow and lane != EVENT_LOOP:
            rates[label].append(record.recent)
    known = {
        recorder.labels[route.name]: (_baseline_of(route), demands.get(name_of(route)))
        for route in recorder.demand.flows
        if route.name in recorder.labels and route.lane.name not in IDLE_LANES
    }
    rows = []
    for label, parts in rates.items():
        offered, retries, good, served, seconds, refused = Totals.of(parts)
        latency = seconds / served if served else None
        rows.append(
            RouteSnapshot(
                label, offered, retries, good, served, refused, latency, *known.get(label, (None, None))
            )
        )
    return tuple(sorted(rows, key=lambda each: -each.offered))


def _baseline_of(route: Route) -> float | None:
    is_its_own = isinstance(route.watch, RouteWatch) and not route.watch.stats.borrowed
    return route.service_time or None if is_its_own and not route.lane.limit.is_guessed else None
