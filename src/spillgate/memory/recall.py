"""One gate's memory: it hands what the records say to the gate's routes, and collects their findings.

It sets no limit. A remembered baseline is a prior, which `Baseline.start` takes if the process's own first
requests bear it out. If they are far slower, that is slower work or the queue of other processes. It is taken
for a queue only if one of those reports an overload after this process has begun.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Literal

from spillgate.admission.gate import Gate
from spillgate.admission.lane import Route
from spillgate.admission.limit.baseline import Baseline
from spillgate.admission.limit.measure import MARGIN
from spillgate.admission.limit.reading import YOUNG
from spillgate.admission.limit.watch import RouteWatch
from spillgate.admission.stats.demand import name_of
from spillgate.memory.capacity import Capacities
from spillgate.memory.record import Entry, Learned, key_of
from spillgate.memory.revise import EXCHANGE, Finding, finding_of

LIVE = 4  # exchanges, or service times, for which another process's report of an overload holds
TICK = 0.002  # seconds: a record's times are no finer


@dataclass(frozen=True, slots=True)
class Remembered:
    route: str
    what: Literal["baseline", "capacity"]
    value: float  # seconds; or requests a second, for a server with all of its workers
    source: str  # "this host", "the fleet", or the path of a check's file
    age: float  # seconds


@dataclass(slots=True)
class _Met:
    """A route that this process has had a request for."""

    route: Route
    reported: float  # when this process last reported an overload of it, or else met it, on the wall clock
    may_borrow: bool = True
    begun: int = 0  # requests, at its last finding
    share: float | None = None  # of the capacity that one request takes, as last reported


class Memory:
    def __init__(self, gate: Gate) -> None:
        self.known = Learned()  # what all sources say of the routes that have been met
        self.file, self.file_name = Learned(), ""  # a check's, whose routes have their names
        self._gate = gate
        self._shared: dict[str, Learned] = {}
        self._routes: dict[str, _Met] = {}
        self._sources: dict[tuple[str, str], str] = {}  # of what is known, by table and route

    def meet(self, route: Route, now: float, wall: float) -> None:
        self._routes[key := key_of(route.lane.name, route.name)] = _Met(route, wall)
        self._recall(key, now, wall)

    def recall(self, shared: dict[str, Learned], now: float, wall: float) -> None:
        """Go by these records. Each has the name of its source, and the most widely shared comes first."""
        changed, self._shared = _entries(self._shared) ^ _entries(shared), shared
        for key in sorted({key for _, key, _ in changed} & self._routes.keys()):
            self._recall(key, now, wall)

    def name_routes(self, route_of: Callable[[str, str], str | None]) -> list[str]:
        """Key the file's requests, such as "GET /orders/7", by their routes. Returns those with none."""
        file = self.file
        requests = (name.split(" ") for name in {*file.baselines, *file.overloads} if " /" in name)
        routes = {
            " ".join((method, path, *rest)): (route := route_of(method, path)) and " ".join((route, *rest))
            for method, path, *rest in requests
            if path[:1] == "/"
        }
        baselines = {routes.get(name) or name: each for name, each in file.baselines.items()}
        overloads = {routes.get(name) or name: each for name, each in file.overloads.items()}
        self.file = Learned(baselines, overloads)
        return [name for name, route in routes.items() if route is None]

    def _recall(self, key: str, now: float, wall: float) -> None:
        met, known, file = self._routes[key], self.known, self.file
        if not isinstance(watch := met.route.watch, RouteWatch):  # its limit is fixed
            return
        baselines = {source: each.baselines for source, each in self._shared.items()}
        overloads = {source: each.overloads for source, each in self._shared.items()}
        usual = self._choose("baseline", key, known.baselines, baselines, file.baselines)
        overload = self._choose("capacity", key, known.overloads, overloads, file.overloads)
        stats, own = watch.stats, watch.stats.baseline
        own.prior = Baseline().prior if usual is None else usual[:-1]
        if overload is not None and overload.at > met.reported + TICK:
            stats.crowded_until = now + overload.at - wall + LIVE * max(EXCHANGE, own.value)
            is_new = now - stats.known_since < max(YOUNG * own.value, LIVE * EXCHANGE)
            if usual and met.may_borrow and is_new and now < stats.crowded_until:
                met.may_borrow = False
                if not 0 < own.value < MARGIN * usual.seconds:
                    stats.borrow(usual.seconds, inf, now)
        if overload is not None and not stats.served:
            watch.own_lane.waits.lesson.grace = watch.own_lane.waits.lesson.grace or overload.burst

    def _choose(
        self,
        what: str,
        key: str,
        known: dict[str, Entry],
        shared: dict[str, dict[str, Entry]],
        named: dict[str, Entry],
    ) -> Entry | None:
        """Go by the first shared record that has this route, unless a check has measured it since."""
        found = [(table[key], source) for source, table in shared.items() if key in table][:1]
        if (checked := named.get(self._routes[key].route.name)) is not None:
            found.append((checked, self.file_name))
        known.pop(key, None)
        if found:
            known[key], self._sources[what, key] = max(found, key=lambda pair: pair[0].at)
        return known.get(key)

    def active(self) -> dict[str, RouteWatch]:
        """The routes that have begun requests since their last finding."""
        routes = ((key, met, met.route.watch) for key, met in self._routes.items())
        return {
            key: watch
            for key, met, watch in routes
            if isinstance(watch, RouteWatch) and watch.stats.begun > met.begun
        }

    def findings(self, now: float, wall: float) -> dict[str, Finding]:
        found, recorder = {}, self._gate.recorder
        bottlenecks: dict[object, str] = {}  # each is named after one of its routes
        for key, watch in sorted(self.active().items()):
            met, capacity, bottleneck = self._routes[key], 0.0, key
            flow = recorder and recorder.demand.flows.get(met.route)
            if flow and flow.share and flow.share != met.share:
                met.share, capacity = flow.share, 1 / flow.share
                bottleneck = bottlenecks.setdefault(flow.bottleneck, key)
            found[key] = finding_of(watch, capacity, bottleneck, now, wall)
            met.begun, met.reported = watch.stats.begun, wall if found[key].overload else met.reported
        return found

    def for_the_server(self, findings: dict[str, Finding], multiples: dict[str, float]) -> None:
        """Turn this worker's capacities into those of its whole server."""
        for key, (usual, overload) in findings.items():
            if overload is not None:
                capacity = overload.capacity * multiples.get(name_of(self._routes[key].route), 1.0)
                findings[key] = Finding(usual, overload._replace(capacity=capacity))

    def capacities(self) -> Capacities:
        known = ((self._routes[key].route, each) for key, each in self.known.overloads.items())
        return {name_of(route): (each.capacity, each.bottleneck) for route, each in known if each.capacity}

    def remembered(self, wall: float) -> tuple[Remembered, ...]:
        def row(key: str, what: Literal["baseline", "capacity"], value: float, at: float) -> Remembered:
            return Remembered(self._routes[key].route.name, what, value, self._sources[what, key], wall - at)

        rows = [row(key, "baseline", each.seconds, each.at) for key, each in self.known.baselines.items()]
        rows += [row(key, "capacity", each.capacity, each.at) for key, each in self.known.overloads.items()]
        return tuple(sorted((each for each in rows if each.value), key=lambda each: each.route))


def _entries(shared: dict[str, Learned]) -> set[tuple[str, str, object]]:
    tables = (
        (source, table) for source, each in shared.items() for table in (each.baselines, each.overloads)
    )
    return {(source, key, entry) for source, table in tables for key, entry in table.items()}
