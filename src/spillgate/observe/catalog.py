"""Every metric, and how it is read from shedders and callers. Exporters only give these their own names."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Literal

from spillgate.admission.in_force import Basis
from spillgate.admission.request import EVENT_LOOP, IDLE_LANES, QUOTAS
from spillgate.admission.stats.histogram import Histogram
from spillgate.admission.stats.recorder import GOOD, LATE, RouteRecord
from spillgate.client.caller import CALLS, live_callers
from spillgate.config.checks import require
from spillgate.observe.board import board_of
from spillgate.runtime.shedder import Shedder
from spillgate.runtime.snapshot import routes_of
from spillgate.terms import Criticality, Outcome, Reason

Labels = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Metric:
    name: str  # OpenTelemetry's, after "spillgate."
    kind: Literal["counter", "histogram", "sum", "max", "min"]  # a gauge's kind is how its values combine
    labels: Labels
    help: str
    unit: str = "{request}"


_BY_TIER = "mode", "lane", "criticality"
_BY_LANE = "mode", "lane"
_BY_ROUTE = "mode", "route"
_ALERTED = GOOD, LATE, Outcome.ABANDONED, Outcome.FAILED, Outcome.UPSTREAM_OVERLOADED

METRICS = (
    Metric("requests.offered", "counter", _BY_TIER, "Requests that asked for a slot."),
    Metric("requests.admitted", "counter", _BY_TIER, "Requests that got one."),
    Metric("requests.refused", "counter", (*_BY_TIER, "reason"), "Refusals; in shadow mode, would-be ones."),
    Metric("requests.refused_by_route", "counter", (*_BY_ROUTE, "reason"), "The same refusals, by route."),
    Metric("route.offered", "counter", _BY_ROUTE, "Calls; a retry is not counted again."),
    Metric("route.good", "counter", _BY_ROUTE, "Goodput."),
    Metric("route.served", "counter", _BY_ROUTE, "Answers, in time or not."),
    Metric("route.latency", "counter", _BY_ROUTE, "The time that those took in all, with their wait.", "s"),
    Metric("route.baseline", "max", _BY_ROUTE, "The mean latency with no queue.", "s"),
    Metric("route.demand", "max", _BY_ROUTE, "Offered load over capacity, at the route's bottleneck.", ""),
    Metric("requests.abandoned", "counter", _BY_TIER, "Requests whose caller left while they waited."),
    Metric(
        "requests.finished", "counter", (*_BY_TIER, "outcome"), "Admitted work that ended; good is goodput."
    ),
    Metric("requests.retries", "counter", _BY_LANE, "Requests that said that they were retries."),
    Metric("requests.early_retries", "counter", _BY_LANE, "Retries that came before their hint, at least."),
    Metric("refusals.false", "counter", (*_BY_LANE, "evidence"), "Refusals known to have been needless."),
    Metric("queue.wait", "histogram", _BY_LANE, "Time that admitted requests waited.", "s"),
    Metric(
        "served.duration", "histogram", _BY_LANE, "Latency of served requests alone, with their wait.", "s"
    ),
    Metric("caller.timeout", "histogram", _BY_LANE, "The time left that callers stated.", "s"),
    Metric("limit", "sum", _BY_LANE, "The limit, where one can refuse."),
    Metric("ramp", "sum", _BY_LANE, "The ramps, which only delay, of routes that have waiters."),
    Metric("in_flight", "sum", _BY_LANE, "Work that holds a slot."),
    Metric("queued", "sum", _BY_LANE, "Requests that wait for one."),
    Metric("loop.lag", "max", ("mode",), "The event loop's longest turn in the last second of traffic.", "s"),
    Metric("demand", "sum", ("mode",), "Offered load over capacity; 0 while capacity is unknown.", ""),
    Metric("capacity_known", "sum", ("mode",), "Processes that know their capacity.", ""),
    Metric("processes", "sum", ("mode",), "Processes in this mode.", ""),
    Metric("draining", "sum", ("mode",), "Processes that are draining.", ""),
    Metric("client.attempts", "counter", ("destination", "attempt"), "Attempts sent: first, or retry."),
    Metric("client.local_refusals", "counter", ("destination", "cause"), "Calls that were not sent."),
    Metric("client.budget", "min", ("destination",), "Retries that can be paid for, at the least."),
    Metric(
        "client.throttle", "max", ("destination",), "The share of calls refused locally, at the most.", ""
    ),
    Metric("client.breaker_open", "max", ("destination",), "1 while a breaker is open.", ""),
    Metric("upstream.calls", "counter", ("upstream", "result"), "What the proxy's callers got."),
    Metric("upstream.in_flight", "sum", ("upstream",), "Calls and tasks that an upstream has."),
    Metric("upstream.up", "max", ("upstream",), "1 while it can be reached, and is not out for failing.", ""),
)
Readings = dict[str, dict[Labels, Any]]  # by name: a number, or a Histogram


class Source:
    """Reads all metrics of some shedders, combined as if they were one, and of this process's clients."""

    def __init__(self, shedders: Sequence[Shedder]) -> None:
        for shedder in shedders:
            require(isinstance(shedder, Shedder), "each argument", "a Shedder", shedder)
            board_of(shedder.driver)
        self.shedders = shedders

    def read(self) -> Readings:
        readings: Readings = {
            metric.name: defaultdict(Histogram if metric.kind == "histogram" else float) for metric in METRICS
        }
        for shedder in self.shedders:
            demands = board_of(shedder.driver).demands()
            with shedder.driver.lock:
                _read_shedder(shedder, demands, readings)
        _read_callers(readings)
        return readings


def _read_shedder(shedder: Shedder, demands: dict[str, float], readings: Readings) -> None:
    gate, mode = shedder.driver.gate, shedder.mode
    recorder = gate.observe(shedder.driver.clock())
    for (in_shadow, name, route), record in recorder.records.items():
        _read_lane(record, (then := "shadow" if in_shadow else "enforce", name), readings)
        if name != EVENT_LOOP:
            _read_route(record, (then, route), readings)
    for row in routes_of(shedder.driver, demands):
        for name in ("baseline", "demand"):
            if (value := getattr(row, name)) is not None:
                readings[f"route.{name}"][mode, row.name] = value
    for lane in (*gate.lanes(), *gate.waiting_rooms):
        key = mode, lane.name
        readings["in_flight"][key] += lane.in_flight
        readings["queued"][key] += lane.queue.size
        if lane.limit.named is not None and lane.name not in (EVENT_LOOP, QUOTAS, *IDLE_LANES):
            readings["limit"][key] += lane.limit.named
        elif lane.limit.basis is Basis.UNPROVEN:
            readings["ramp"][key] += lane.limit.value if lane.queue.size else 0
    for each in shedder.driver.balancer.servers if shedder.driver.balancer else ():
        readings["upstream.calls"] |= {(each.name, "served"): each.served, (each.name, "failed"): each.failed}
        readings["upstream.in_flight"][each.name,] = each.in_flight
        readings["upstream.up"][each.name,] = float(each.is_up)
    for name, value in (
        ("loop.lag", recorder.loop_lag),
        ("demand", max(demands.values(), default=0.0)),
        ("capacity_known", bool(demands)),
        ("processes", 1),
        ("draining", shedder.driver.unready),
    ):
        readings[name][mode,] = float(max(readings[name][mode,], value))


def _read_route(record: RouteRecord, key: Labels, readings: Readings) -> None:
    totals = record.totals()
    for name in ("offered", "good", "served"):
        readings[f"route.{name}"][key] += getattr(totals, name)
    readings["route.latency"][key] += totals.seconds
    for (_, reason), count in record.refused.items():
        readings["requests.refused_by_route"][*key, reason.value] += count


def _read_lane(record: RouteRecord, key: Labels, readings: Readings) -> None:
    """Add one route's counts to those of its lane.

    Series that alerts need start at 0, since a rate does not see a counter's first value.
    """
    for tier in Criticality:
        if record.offered[tier]:
            for name in ("offered", "admitted", "abandoned"):
                readings[f"requests.{name}"][*key, tier.label] += getattr(record, name)[tier]
            for reason in Reason:
                readings["requests.refused"][*key, tier.label, reason.value] += record.refused[tier, reason]
        for outcome in {*record.finished[tier], *(_ALERTED if record.offered[tier] else ())}:
            readings["requests.finished"][*key, tier.label, str(outcome)] += record.finished[tier][outcome]
    for name, histogram in (
        ("queue.wait", record.wait),
        ("served.duration", record.latency),
        ("caller.timeout", record.timeout),
    ):
        if any(histogram.counts):
            readings[name][key].absorb(histogram)
    if key[1] == EVENT_LOOP:
        return
    for evidence in ("slot_free", "experiment"):
        readings["refusals.false"][*key, evidence] += record.false[evidence]
    readings["requests.retries"][key] += record.retries
    readings["requests.early_retries"][key] += record.early


def _read_callers(readings: Readings) -> None:
    for (destination, what), count in CALLS.copy().items():
        name = "client.attempts" if what in ("first", "retry") else "client.local_refusals"
        readings[name][destination, what] = count
    for caller in live_callers():
        with caller.lock:
            now = caller.clock()
            for channel in caller.channels:
                label, budget = (CALLS.label(channel.destination),), channel.budget(now)
                throttle = 1 - min(channel.share(scope, now) for scope in channel.scopes)
                is_open = any(channel.open_until(scope) > -inf for scope in channel.scopes)
                readings["client.budget"][label] = min(readings["client.budget"].get(label, budget), budget)
                for name, value in (("client.throttle", throttle), ("client.breaker_open", is_open)):
                    readings[name][label] = float(max(readings[name][label], value))
