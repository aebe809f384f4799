"""What the status page shows: each worker's report, and all of them added up."""

import os
import socket
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from spillgate.admission.events import QueueSeen
from spillgate.admission.stats.recorder import HISTORY, INTERVAL, Moment
from spillgate.admission.stats.usage import MEMORY
from spillgate.admission.tenancy.plans import ANONYMOUS, plan_of
from spillgate.runtime.shedder import Shedder
from spillgate.runtime.snapshot import routes_of
from spillgate.terms import Criticality

MOST_ROWS = 10
MOST_REPORTED = 5 * MOST_ROWS  # tenants of one worker
CALLS = "in_flight", "served", "failed"
USE = "offered", "refused", "slots"
RATES = "offered", "retries", "goodput", "served", "refused", "seconds"
TIERS = [tier.label for tier in Criticality]
LINES = "offered", "retries", "good", "limit", "in_flight", *TIERS  # of the charts; a tier's are its refusals
FINE, COARSE = 60, 10  # seconds: the charts show the last minute second by second, and the rest in such steps

Report = dict[str, Any]


def report_of(shedder: Shedder, demands: dict[str, float] | None = None) -> Report:
    """One worker's figures. Times are in seconds relative to now, so they are negative."""
    snapshot, driver, plans = shedder.snapshot(), shedder.driver, shedder.policy.tenants
    with driver.lock:
        now = driver.clock()
        recorder = driver.gate.observe(now)
        moments, routes = list(recorder.history), routes_of(driver, demands)
        uses = [
            {
                "tier": tier.label,
                "rank": tier,
                "tenant": tenant or ANONYMOUS,
                "weight": plan_of(plans, tenant).weight,
                "offered": use.offered / MEMORY,
                "refused": use.refused / MEMORY,
                "slots": use.slot_seconds / MEMORY,
            }
            for (tier, tenant), use in recorder.usage.uses.items()
        ]
    return {
        "mode": snapshot.mode,
        "draining": snapshot.draining,
        "in_flight": snapshot.in_flight,
        "queued": snapshot.queued,
        "pid": os.getpid(),
        "history": _thinned(moments, now),
        "routes": [asdict(each) | {"seconds": each.served * (each.latency or 0)} for each in routes],
        "changes": [{"at": at - now, **asdict(each)} for at, each in snapshot.limit_changes[-MOST_ROWS:]],
        "queues": [
            {**asdict(lane.bottleneck), "limit": lane.limit} for lane in snapshot.lanes if lane.bottleneck
        ],
        "upstreams": [
            {"name": each.name, "state": each.state, **{key: getattr(each, key) for key in CALLS}}
            for each in (driver.balancer.servers if driver.balancer else ())
        ],
        "memory": [asdict(each) for each in snapshot.memory[:MOST_REPORTED]],
        "uses": sorted(uses, key=_busiest_first)[:MOST_REPORTED],
    }


def _thinned(moments: list[Moment], now: float) -> list[list[float]]:
    """Rows of a time and the `LINES`, in which the older samples are averaged."""
    rows = [(each.at - now, *each.totals[:3], each.limit, each.in_flight, *each.refused) for each in moments]
    older = rows[:-FINE]
    steps = [older[max(0, end - COARSE) : end] for end in range(len(older), 0, -COARSE)]
    means = [[each[-1][0], *map(fmean, list(zip(*each, strict=True))[1:])] for each in reversed(steps)]
    return [[round(value, 2) for value in row] for row in (*means, *rows[-FINE:])]


def combine(posts: Sequence[tuple[float, Report]]) -> Report:
    """Add up the workers' reports, given as pairs of an age in seconds and a report."""
    reports = [report for _, report in posts]
    uses = _added_up((use for each in reports for use in each["uses"]), ("rank", "tenant"), USE)
    changes = [{**change, "ago": age - change["at"]} for age, each in posts for change in each["changes"]]
    queues = _added_up(
        (queue for each in reports for queue in each["queues"]), ("kind", "place"), ("waiting", "limit")
    )
    rows = sorted((row for each in reports for row in each["routes"]), key=lambda row: not row["baseline"])
    routes = _added_up(rows, ("name",), RATES)
    memory = {(row["route"], row["what"]): row for each in reversed(reports) for row in each["memory"]}
    return {
        "host": socket.gethostname(),
        "workers": sorted(map(_worker, reports), key=lambda each: each["pid"]),
        "routes": sorted(routes, key=lambda row: -row["offered"]),
        "mode": reports[0]["mode"],
        "draining": any(each["draining"] for each in reports),
        "in_flight": sum(each["in_flight"] for each in reports),
        "queued": sum(each["queued"] for each in reports),
        "tiers": TIERS,
        "history": _history(posts),
        "changes": sorted(changes, key=lambda change: change["ago"])[:MOST_ROWS],
        "queues": [{"text": str(QueueSeen(**each)), "limit": each["limit"]} for each in queues[:MOST_ROWS]],
        "upstreams": _added_up((row for each in reports for row in each["upstreams"]), ("name",), CALLS),
        "memory": [memory[key] for key in sorted(memory)][:MOST_REPORTED],
        "tenants": sorted(_added_up(uses, ("tenant",), USE), key=_busiest_first)[:MOST_ROWS],
        "order": sorted(uses, key=lambda row: (row["rank"], -row["slots"] / row["weight"]))[:MOST_ROWS],
    }


def _worker(report: Report) -> Report:
    last = (
        dict(zip(LINES, report["history"][-1][1:], strict=True))
        if report["history"]
        else dict.fromkeys(LINES, 0)
    )
    return last | {key: report[key] for key in ("pid", "mode", "draining", "in_flight", "queued")}


def _busiest_first(use: Report) -> tuple[float, float]:
    return -use["slots"], -use["offered"]


def _added_up(rows: Iterable[Report], by: tuple[str, ...], amounts: tuple[str, ...]) -> list[Report]:
    totals: dict[tuple[Any, ...], Report] = {}
    for row in rows:
        total = totals.setdefault(tuple(row[key] for key in by), {**row, **dict.fromkeys(amounts, 0)})
        for key in amounts:
            total[key] += row[key] or 0
    return list(totals.values())


def _history(posts: Sequence[tuple[float, Report]]) -> list[Report]:
    """The workers' histories added up, at the same times for all.

    Workers sample at different times. Each sample covers the time before it, so the next one is used.
    """
    history = []
    for at in (*range(-HISTORY, -FINE, COARSE), *range(-FINE, 1)):
        rows = [
            own[min(len(own) - 1, bisect_left(own, at + age, key=lambda row: row[0]))][1:]
            for age, report in posts
            if (own := report["history"]) and at + age > own[0][0] - INTERVAL
        ]
        if rows:
            history.append({"at": at, **dict(zip(LINES, map(sum, zip(*rows, strict=True)), strict=True))})
    return history
