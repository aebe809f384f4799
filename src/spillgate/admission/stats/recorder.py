"""Counts every decision by lane and tier.

Each request that is offered ends admitted, refused or abandoned.
"""

from collections import Counter, defaultdict, deque
from math import inf
from typing import NamedTuple

from spillgate.admission.lane import Lane, Permit, Route, Ticket
from spillgate.admission.request import EVENT_LOOP, IDLE_LANES, OTHER_ROUTES, Request
from spillgate.admission.stats.demand import Demand
from spillgate.admission.stats.early_retries import EarlyRetries
from spillgate.admission.stats.histogram import Histogram
from spillgate.admission.stats.usage import Usage
from spillgate.terms import SERVED, Criticality, Outcome, Reason, Refusal

INTERVAL = 1.0  # seconds between moments
HISTORY = 180  # moments that are kept
GOOD, LATE = "good", "late"  # outcomes of served work: in time, or after its caller's deadline or hang-up
STOPPED = "stopped"  # a stream that its caller left after its first piece, which is no loss
MOST_ROUTES = 50  # routes whose refusals are counted by name; the rest count as OTHER_ROUTES

_FOR_ROOM = (Reason.OVERLOAD, Reason.STALE)


class LaneRecord:
    __slots__ = (
        "abandoned",
        "admitted",
        "early",
        "false",
        "finished",
        "latency",
        "offered",
        "refused",
        "retries",
        "timeout",
        "wait",
    )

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


class Moment(NamedTuple):
    """One sample of the history. Rates are per second, since the sample before."""

    at: float
    offered: float
    good: float
    refused: list[float]  # by tier
    limit: int | None
    in_flight: int


class Recorder:
    def __init__(self, shadow: bool, now: float) -> None:
        self.shadow = shadow
        self._by_mode: dict[bool, defaultdict[str, LaneRecord]] = {
            each: defaultdict(LaneRecord) for each in (False, True)
        }
        self.lanes = self._by_mode[shadow]
        self.refused_by_route: Counter[tuple[bool, str, Reason]] = Counter()  # by shadow mode, route, reason
        self._named: dict[str, str] = {}
        self.demand = Demand()
        self.usage = Usage()
        self.history: deque[Moment] = deque(maxlen=HISTORY)
        self.due = now + INTERVAL
        self.loop_lag = self.longest_turn = 0.0  # in the last interval, and in this one
        self._early_retries = EarlyRetries()
        self._totals = [0] * (2 + len(Criticality))

    @property
    def records(self) -> dict[tuple[bool, str], LaneRecord]:
        """By whether they were made in shadow mode, and by lane."""
        return {
            (shadow, name): each for shadow, lanes in self._by_mode.items() for name, each in lanes.items()
        }

    def switch(self, shadow: bool) -> None:
        self.shadow, self.lanes = shadow, self._by_mode[shadow]

    def offered(self, request: Request, route: Route, now: float) -> None:
        record = self.lanes[route.lane.name]
        record.offered[request.criticality] += 1
        self.usage.of(request).offered += 1
        if request.deadline != inf:
            record.timeout.add(max(0.0, request.deadline - now + request.age))
        if request.attempt > 1:
            record.retries += 1
            record.early += self._early_retries.is_early(request, now)
        else:
            self.demand.flows[route].offered += 1

    def admitted(self, permit: Permit, lane: Lane, waited: float, now: float) -> None:
        record = self.lanes[lane.name]
        record.admitted[permit.request.criticality] += 1
        if waited:
            record.wait.add(waited)
        else:
            record.wait.counts[0] += 1
        permit.arrived = now - waited

    def unparked(self, ticket: Ticket, now: float) -> None:
        self.lanes[EVENT_LOOP].wait.add(now - ticket.since)

    def abandoned(self, request: Request, route: Route) -> None:
        self.lanes[route.lane.name].abandoned[request.criticality] += 1

    def refused(self, request: Request, route: Route, by: Lane, refusal: Refusal, now: float) -> None:
        """`by` is the lane that had no room, which may be the event loop's."""
        record, reason = self.lanes[route.lane.name], refusal.reason
        record.refused[request.criticality, reason] += 1
        self.usage.of(request).refused += 1
        if route.name not in self._named and len(self._named) < MOST_ROUTES:
            self._named[route.name] = route.name[:200].encode(errors="replace").decode()
        self.refused_by_route[self.shadow, self._named.get(route.name, OTHER_ROUTES), reason] += 1
        if reason is Reason.QUOTA and request.attempt <= 1:  # no capacity would serve it
            self.demand.flows[route].offered -= 1
        if self.shadow:
            return
        if (
            reason in _FOR_ROOM
            and not request.age
            and by.name != EVENT_LOOP
            and by.in_flight < by.limit.value
        ):
            record.false["slot_free"] += 1
        if refusal.retry_after is not None:
            self._early_retries.refused(request, now + refusal.retry_after, now)

    def ended(self, permit: Permit, route: Route, now: float) -> None:
        request, outcome, lane = permit.request, permit.outcome, route.lane.name
        record = self.lanes[lane]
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
        usual, record = done[0][0], self.lanes[route.lane.name]
        plain = usual.deadline == inf and usual.attempt == 1
        times = [ended - started for request, started, ended in done if plain and request is usual]
        for request, started, ended in done if len(times) < len(done) else ():
            if not (plain and request is usual):
                self.offered(request, route, started)
                self.admitted(permit := Permit(request, route, started), route.lane, 0.0, started)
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

    def sample(self, limit: int | None, in_flight: int, loop_is_full: bool, now: float) -> None:
        elapsed, self.due = now - self.due + INTERVAL, now + INTERVAL
        self.demand.update(elapsed, loop_is_full, now)
        self.usage.fade(elapsed)
        self.loop_lag, self.longest_turn = self.longest_turn, 0.0
        records = self.records.values()
        totals = [
            sum(sum(each.offered) for each in records),
            sum(tier.get(GOOD, 0) for each in records for tier in each.finished),
        ]
        totals += [
            sum(count for each in records for key, count in each.refused.items() if key[0] == tier)
            for tier in Criticality
        ]
        offered, good, *refused = (
            (new - old) / elapsed for new, old in zip(totals, self._totals, strict=True)
        )
        self._totals = totals
        self.history.append(Moment(now, offered, good, refused, limit, in_flight))
