"""Counts every decision by route and tier.

Each request that is offered ends admitted, refused or abandoned.
"""

from collections import Counter, defaultdict, deque
from math import exp, inf
from typing import NamedTuple

from spillgate.admission.lane import BRIEF, Lane, Permit, Route
from spillgate.admission.request import EVENT_LOOP, IDLE_LANES, OTHER_ROUTES, Request
from spillgate.admission.stats.demand import SMOOTHING, Demand
from spillgate.admission.stats.early_retries import EarlyRetries
from spillgate.admission.stats.histogram import Histogram
from spillgate.admission.stats.usage import Usage
from spillgate.terms import SERVED, Criticality, Outcome, Reason, Refusal

INTERVAL = 1.0  # seconds between moments
HISTORY = 900  # moments that are kept
GOOD, LATE = "good", "late"  # outcomes of served work: in time, or after its caller's deadline or hang-up
STOPPED = "stopped"  # a stream that its caller left after its first piece, which is no loss
MOST_ROUTES = 50  # counted by name, and as many again once they have a refusal; the rest are OTHER_ROUTES

_FOR_ROOM = (Reason.OVERLOAD, Reason.STALE)


class Totals(NamedTuple):
    offered: float = 0.0  # calls: a retry is not counted again
    retries: float = 0.0
    good: float = 0.0
    served: float = 0.0  # in time or not
    seconds: float = 0.0  # that those took, with their wait
    refused: float = 0.0

    @classmethod
    def of(cls, parts: list["Totals"]) -> "Totals":
        return cls(*map(sum, zip(*parts, strict=True)))


class RouteRecord:
    def __init__(self) -> None:
        self.offered = [0] * len(Criticality)
        self.admitted = [0] * len(Criticality)
        self.abandoned = [0] * len(Criticality)
        self.refused: Counter[tuple[Criticality, Reason]] = Counter()
        # By tier and outcome. These are quicker to add to than a Counter.
        self.finished: list[defaultdict[str, int]] = [defaultdict(int) for _ in Criticality]
        self.false: Counter[str] = Counter()
        self.retries = self.early = 0
        self.wait, self.latency, self.timeout = Histogram(), Histogram(), Histogram()
        self.sampled = self.recent = Totals()  # at the last sample; and a second, over the last few

    def totals(self) -> Totals:
        good, latency = sum(each.get(GOOD, 0) for each in self.finished), self.latency
        offered, refused = sum(self.offered) - self.retries, self.refused.total()
        return Totals(offered, self.retries, good, sum(latency.counts), latency.total, refused)


class Moment(NamedTuple):
    """One sample of the history. Rates are per second, since the sample before."""

    at: float
    totals: Totals
    refused: list[float]  # by tier
    limit: int  # 0 if there is none
    in_flight: int


class Recorder:
    def __init__(self, shadow: bool, now: float) -> None:
        self.shadow = shadow
        # By whether they were made in shadow mode, by lane and by route.
        self.records: defaultdict[tuple[bool, str, str], RouteRecord] = defaultdict(RouteRecord)
        self._of: dict[Route, RouteRecord] = {}
        self.labels: dict[str, str] = {}  # of the routes that are counted by name
        self.demand = Demand()
        self.usage = Usage()
        self.history: deque[Moment] = deque(maxlen=HISTORY)
        self.due = now + INTERVAL
        self.loop_lag = self.longest_turn = 0.0  # in the last interval, and in this one
        self._early_retries = EarlyRetries()
        self._refused = [0] * len(Criticality)  # since the last sample

    def switch(self, shadow: bool) -> None:
        self.shadow, self._of = shadow, {}

    def of(self, route: Route) -> RouteRecord:
        if (record := self._of.get(route)) is None:
            if len(self.labels) < MOST_ROUTES:
                self._name(route)
            label = self.labels.get(route.name, OTHER_ROUTES)
            record = self._of[route] = self.records[self.shadow, route.lane.name, label]
        return record

    def _name(self, route: Route) -> None:
        self.labels[route.name] = route.name[:200].encode(errors="replace").decode()
        self._of.pop(route, None)

    def offered(self, request: Request, route: Route, now: float) -> None:
        record = self.of(route)
        record.offered[request.criticality] += 1
        self.usage.of(request).offered += 1
        if request.deadline != inf:
            record.timeout.add(max(0.0, request.deadline - now + request.age))
        if request.attempt > 1:
            record.retries += 1
            record.early += self._early_retries.is_early(request, now)
        else:
            self.demand.flows[route].offered += 1

    def admitted(self, permit: Permit, route: Route, waited: float, now: float) -> None:
        record = self.of(route)
        record.admitted[permit.request.criticality] += 1
        if waited:
            record.wait.add(waited)
        else:
            record.wait.counts[0] += 1
        permit.arrived = now - waited
        # An answer to a caller who has left is no goodput. Nobody leaves in an instant, and listening costs.
        is_instant = 0 < (route.service_time or route.lane.waits.service_time) < BRIEF - waited
        permit.watched |= not is_instant or route.lane.in_flight > route.lane.limit.value

    def refused(self, request: Request, route: Route, by: Lane, refusal: Refusal, now: float) -> None:
        """`by` is the lane that had no room, which may be the event loop's."""
        if route.name not in self.labels and len(self.labels) < 2 * MOST_ROUTES:
            self._name(route)
        record, reason = self.of(route), refusal.reason
        record.refused[request.criticality, reason] += 1
        self._refused[request.criticality] += 1
        self.usage.of(request).refused += 1
        if reason is Reason.QUOTA and request.attempt <= 1:  # no capacity would serve it
            self.demand.flows[route].offered -= 1
        if self.shadow:
            return
        has_room = by.name != EVENT_LOOP and by.in_flight < by.limit.value
        if has_room and reason in _FOR_ROOM and not request.age:
            record.false["slot_free"] += 1
        if refusal.retry_after is not None:
            self._early_retries.refused(request, now + refusal.retry_after, now)

    def ended(self, permit: Permit, route: Route, now: float) -> None:
        request, outcome, lane = permit.request, permit.outcome, route.lane.name
        record = self.of(route)
        finished = record.finished[request.criticality]
        if outcome is not SERVED:
            finished[STOPPED if permit.streaming and outcome is Outcome.ABANDONED else outcome] += 1
        elif permit.hung_up or (now > request.deadline and not request.detached):
            finished[LATE] += 1
        else:
            finished[GOOD] += 1
        if lane not in IDLE_LANES:
            self.demand.flows[route].finished += 1
            self.usage.of(request).slot_seconds += now - permit.started
            if outcome is SERVED:
                record.latency.add(now - (permit.started if permit.arrived is None else permit.arrived))

    def served_on_passes(self, route: Route, done: list[tuple[Request, float, float]]) -> None:
        """Count requests that ran on a calm route's passes, given as (request, start, end).

        Most share one `Request` object, and those are counted in bulk.
        """
        usual, record = done[0][0], self.of(route)
        plain = usual.deadline == inf and usual.attempt == 1
        times = [ended - started for request, started, ended in done if plain and request is usual]
        for request, started, ended in done if len(times) < len(done) else ():
            if not (plain and request is usual):
                self.offered(request, route, started)
                self.admitted(permit := Permit(request, route, started), route, 0.0, started)
                self.ended(permit, route, ended)
        count, flow, use = len(times), self.demand.flows[route], self.usage.of(usual)
        record.offered[usual.criticality] += count
        record.admitted[usual.criticality] += count
        record.finished[usual.criticality][GOOD] += count
        record.wait.counts[0] += count
        record.latency.add_all(times)
        flow.offered += count
        flow.finished += count
        use.offered += count
        use.slot_seconds += sum(times)

    def sample(self, limit: int, in_flight: int, loop_is_full: bool, now: float) -> None:
        elapsed, self.due = now - self.due + INTERVAL, now + INTERVAL
        self.demand.update(elapsed, loop_is_full, now)
        self.usage.fade(elapsed)
        self.loop_lag, self.longest_turn = self.longest_turn, 0.0
        whole, kept = list[Totals](), exp(-elapsed / SMOOTHING)
        for record in self.records.values():
            before, record.sampled = record.sampled, record.totals()
            whole.append(
                Totals(*((new - old) / elapsed for new, old in zip(record.sampled, before, strict=True)))
            )
            pairs = zip(whole[-1], record.recent, strict=True)
            record.recent = Totals(*(new + (old - new) * kept for new, old in pairs))
        refused, self._refused = [each / elapsed for each in self._refused], [0] * len(Criticality)
        self.history.append(Moment(now, Totals.of(whole), refused, limit, in_flight))
