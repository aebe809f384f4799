"""Finds a service's unloaded latency and its capacity, by doubling the load until answers fall behind it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import sqrt
from statistics import fmean, mean
from typing import NamedTuple

from spillgate.lab.plan import LoadError, Step
from spillgate.lab.records import Fate, Run, Summary

FIRST_RATE = 8.0
LEAST_STEP, STEP_IN_LATENCIES = 2.0, 8  # a step lasts 2 s or 8 unloaded latencies, whichever is longer
LEAST_TIMEOUT, TIMEOUT_IN_LATENCIES = 2.0, 10  # likewise for the default timeout
SLOWEST = 5.0  # seconds of unloaded latency: a slower service would take too long to check
LONGEST_REST = 60.0  # seconds
SLIGHT = 1.25  # capacity is measured under a slight overload: this many times its first estimate

Offer = Callable[[Sequence[Step], float], Run]  # sends load, given its steps and the timeout


class Point(NamedTuple):
    offered: float
    throughput: float  # successes a second, by when they were answered
    summary: Summary


@dataclass(slots=True)
class Survey:
    latency: float  # the mean, unloaded
    p95: float  # of the slowest request of the mix
    timeout: float
    latencies: dict[str, float] = field(default_factory=dict)  # the same mean, for each request of the mix
    points: list[Point] = field(default_factory=list)
    capacity: float | None = None
    obstacle: str = ""  # why the check could not overload the service, if it could not

    @property
    def step(self) -> float:
        return max(LEAST_STEP, STEP_IN_LATENCIES * self.latency)

    @property
    def knee(self) -> float | None:
        """The requests in flight that just fill the service: capacity times latency, by Little's law."""
        return self.capacity and self.capacity * self.latency


def survey(offer: Offer, found: Survey, max_rate: float) -> Survey:
    """`found` is what `unloaded` has returned."""
    rate = min(FIRST_RATE, 1 / found.latency, max_rate)
    while True:
        run = offer([Step(rate, found.step)], found.timeout)
        point, behind = _measure(run)
        found.points.append(point)
        if run.lagged:
            found.obstacle = f"the tester could not keep up at {rate:,.0f}/s"
            return found
        if behind:
            break
        if rate >= max_rate:
            found.obstacle = f"it kept up with {rate:,.0f}/s, the most that --max-rate allows"
            return found
        rate = min(max_rate, rate * (4 if point.summary.requests < 50 else 2))
    estimate = max(each.throughput for each in found.points)
    if not estimate:
        raise LoadError(f"the service stopped serving at {rate:,.2g}/s; does it limit each caller's rate?")
    _rest(offer, found, max_rate)
    point, behind = _measure(offer([Step(min(max_rate, SLIGHT * estimate), 2 * found.step)], found.timeout))
    found.points.append(point)
    found.capacity = (
        point.throughput
        if behind and point.throughput > estimate / SLIGHT
        else max(estimate, point.throughput)
    )
    _rest(offer, found, max_rate)
    return found


def _gentle(latency: float, max_rate: float, requests: int) -> list[Step]:
    """A load that even a service with one slot can bear."""
    rate = min(FIRST_RATE, 0.3 / latency, max_rate)
    return [Step(rate, max(requests / rate, 1.0))]


def unloaded(
    alone: Mapping[str, Offer], shares: Sequence[float], max_rate: float, timeout: float | None
) -> Survey:
    """Time each request of a mix by itself, so that a rare one is not missed."""
    times = {
        name: _time(offer, name if len(alone) > 1 else "the service", max_rate, timeout)
        for name, offer in alone.items()
    }
    means = {name: mean(own) for name, own in times.items()}
    return Survey(
        fmean(means.values(), shares),
        max(own[int(0.95 * len(own))] for own in times.values()),
        timeout or max(LEAST_TIMEOUT, TIMEOUT_IN_LATENCIES * max(means.values())),
        means,
    )


def _time(offer: Offer, name: str, max_rate: float, timeout: float | None) -> list[float]:
    patience = timeout or SLOWEST * TIMEOUT_IN_LATENCIES
    run = offer([Step(min(4, max_rate), 1.0)], patience)
    if 0 < (fastest := min((each.latency for each in run.records), default=0)) < min(SLOWEST, patience):
        run = offer(_gentle(fastest, max_rate, 10), patience)
    served = [record.latency for record in run.records if record.fate is Fate.SERVED]
    if not served or len(served) < len(run.records) / 2:
        cause = next(iter(run.errors), "refused, or no answer")
        raise LoadError(f"{name} fails with no load on it: {cause}")
    served.sort()
    if served[0] > SLOWEST:
        raise LoadError(f"a request takes {served[0]:.1f} s; the check is for those under {SLOWEST:g} s")
    return served


def _measure(run: Run) -> tuple[Point, bool]:
    """Measure the last two thirds of a run, and say whether the answers fell behind the requests.

    They fell behind if the shortfall is more than 3% plus a margin for chance. Of 400 requests, that is more
    than 12 + 30.
    """
    start, end = run.seconds / 3, run.seconds
    sent = sum(start <= record.at for record in run.records)
    done = sum(
        record.fate is Fate.SERVED and start <= record.at + record.latency < end for record in run.records
    )
    point = Point(sent / (end - start), done / (end - start), run.summary(start))
    return point, sent - done > 0.03 * sent + 1.5 * sqrt(sent)


def _rest(offer: Offer, found: Survey, max_rate: float) -> None:
    """Wait for the backlog of an overload to clear."""
    for _ in range(round(LONGEST_REST / (1 + found.timeout))):
        summary = offer(_gentle(found.latency, max_rate, 4), found.timeout).summary()
        if summary.served == 1 and (summary.p99 or 0) < 2 * found.p95 + 0.05:
            return
