"""How latency is measured: one request, a cohort of requests, and the baseline of a kind of work.

Latency here is the squared mean of square roots. A plain mean is too noisy under a long tail, and a median
misses a slow minority. No request counts for more than four times the result, so a few hung ones do not
move it, and a measurement need not wait for them.

Requests are taken in the order in which they began. In the order in which they end, the quick ones would
come first and make any change look smaller than it is.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import exp, expm1, inf, sqrt
from operator import itemgetter
from typing import NamedTuple

from spillgate.terms import SERVED, Outcome

CLIP = 2.0  # a request's root counts for at most this many times the mean root, so its latency for 4 times
# The root of a microsecond: a floor, since a coarse clock gives 0 and baselines are divisors.
LEAST_ROOT = 1e-3
MEMORY = 200  # requests that a baseline remembers, or 30 service times' worth if that is more
UNSURE = 16  # requests: a baseline that rests on fewer may be far too low
RANGE = 6  # work of one kind takes up to this many times more or less than usual; more if widely spread
STUCK = 10  # a request is stuck once one that began this many service times later is served on time
RELAX = 1.0002  # the factor by which the ceiling on a baseline's root may rise in each service time


class Baseline:
    """How long a kind of work takes when nothing delays it."""

    __slots__ = (
        *("latency", "root", "mean", "loss", "weight", "shortest", "quick", "range"),
        *("_ceiling", "_memory", "_raw_mean", "_raw_root", "_variance"),
    )

    def __init__(self) -> None:
        self.latency = self.root = 0.0  # the baseline in seconds, and its square root
        self.mean = 0.0  # the plain mean, which Little's law needs
        self.loss = 0.0  # the share of requests that fail, or whose callers leave
        self.weight = 0  # how many requests it rests on
        self.shortest = 0.0  # seconds: a request that ends sooner, such as a cache hit, has skipped any queue
        self.quick = 0.0  # seconds: a request that ends sooner is prompt, as about half usually are
        self.range = inf  # a request this many times slower than the quick ones is another kind of work
        self._ceiling = inf  # the most that `root` may be; see `review`
        self._memory = MEMORY
        self._raw_root = self._raw_mean = 0.0  # as measured, without the ceiling
        self.forget_spread()

    def forget_spread(self) -> None:
        self._variance = 0.16  # of the roots over their mean: a guess, until it is measured

    @property
    def spread(self) -> float:
        """About the standard deviation of the logarithm of one request's latency."""
        return 2 * sqrt(self._variance) * (1 + self._variance)

    def start(self, latency: float) -> None:
        self.weight, self._ceiling = 1, inf
        self.latency = self.mean = self._raw_mean = max(latency, LEAST_ROOT**2)
        self.root = self._raw_root = sqrt(self.latency)

    def learn(self, latency: float) -> None:
        """Average in one latency. It may be the age of a running request, if that is past the clip."""
        weight = self.weight = self.weight + 1 if self.weight < self._memory else self._memory
        ratio = sqrt(latency) / self.root
        change = (ratio if ratio < CLIP else CLIP) - 1
        if latency < self.latency * self.range:
            self._variance += (change * change - self._variance) / (weight + 1)
        raw = self._raw_root + (self.root * (1 + change) - self._raw_root) / weight
        raw = self._raw_root = raw if raw > LEAST_ROOT else LEAST_ROOT
        root = self.root = raw if raw < self._ceiling else self._ceiling
        self.latency = root * root

    def learn_mean(self, latency: float) -> None:
        """Average one latency into the plain mean. Call it as requests end, so that the long tail counts."""
        if latency < 5 * self.range * self.latency:
            self._raw_mean += (latency - self._raw_mean) / self.weight

    def review(self, elapsed: float, throughput: float) -> None:
        """Update the thresholds that derive from the baseline, and the ceiling on its root.

        The ceiling lies just above the lowest well-measured root, and rises only very slowly. It keeps a
        queue that grows slowly from being taken for the baseline.
        """
        spread = self.spread
        self.mean = max(self.latency, self._raw_mean * (self.root / (self._raw_root or 1.0)) ** 2)
        self.range = RANGE * exp(spread)
        self.shortest = max(self.latency / self.range, self.mean / RANGE / 2)
        self.quick = 10 * self.latency / self.range if CLIP**2 * self.latency > self.mean else 2 * self.mean
        if self.weight < UNSURE:  # its spread may come of slower work that it has not learned yet
            self.quick = max(self.quick, 1.25 * self.latency)
        self._memory = max(MEMORY, int(30 * throughput * self.mean))
        surely_below = (
            self.root * (1 + max(0.05, 1.5 * spread / sqrt(self.weight))) if self.weight > 30 else inf
        )
        self._ceiling = min(self._ceiling * RELAX ** min(elapsed / self.latency, 1e4), surely_below)

    def scale(self, factor: float) -> None:
        """The work has been found to take this many times as long as it did."""
        mean = self.mean
        self.start(self.latency * factor)
        self.weight = MEMORY // 10
        self._raw_mean = mean * factor
        self.review(0.0, 0.0)


class Mark(NamedTuple):
    """A route's counts at some moment."""

    at: float = 0.0
    offered: int = 0
    served: int = 0
    throughput: float = 0.0  # lately
    long_run: float = 0.0  # the same, over forty times as long
    demand: float = 0.0  # requests offered a second, lately; it starts from nothing

    def next(self, now: float, offered: int, served: int, service_time: float, age: float) -> "Mark":
        """The mark that follows this one, from the counts at `now`. The route has been known for `age`."""
        elapsed, offered = now - self.at, max(self.offered, offered)
        rate, demand = (served - self.served) / elapsed, (offered - self.offered) / elapsed
        # Throughput is averaged over five service times, or thirty requests where that is longer.
        window = max(5 * service_time, 30 * age / (served + 1))
        lately, long_run = (expm1(-elapsed / each) / expm1(-age / each) for each in (window, 40 * window))
        return Mark(
            now,
            offered,
            served,
            self.throughput + (rate - self.throughput) * lately,
            self.long_run + (rate - self.long_run) * long_run,
            self.demand - (demand - self.demand) * expm1(-elapsed / window / 2),
        )


@dataclass(slots=True, eq=False)
class Sample:
    """One request's time in a slot."""

    started: float
    baseline: Baseline
    kind: Hashable  # its tenant and tier
    crowd: int  # how many of its route's requests were in flight when it began
    mark: Mark  # its route's counts at the last review before it began
    number: int = 0  # in the order in which its route's requests began; 0 if it has run before
    seen_waiting: bool = False  # a look has found it waiting for a pool
    latency: float | None = None  # None while it runs
    outcome: Outcome | None = None  # None, once it has ended, if its time says nothing
    missed: bool = False  # its caller gave up, or its deadline passed

    def time(self, now: float) -> float:
        """Its latency, or its age while it runs."""
        return max(0.0, now - self.started) if self.latency is None else self.latency

    @property
    def timed(self) -> bool:
        """Whether its time is the work's, or a telling lower bound of that.

        An error may come at any moment, and so may the end of a caller's patience.
        """
        if self.outcome is SERVED or self.latency is None:
            return True
        return self.outcome is Outcome.ABANDONED and self.latency > self.baseline.latency

    @property
    def prompt(self) -> bool:
        """Whether it was served as quickly as its kind often is, though not so quickly as to do no work."""
        return self.outcome is SERVED and self.baseline.shortest < (self.latency or 0.0) < self.baseline.quick

    @property
    def lost(self) -> bool:
        return self.missed or self.outcome is Outcome.FAILED or self.outcome is Outcome.UPSTREAM_OVERLOADED


@dataclass(frozen=True, slots=True)
class Measure:
    """What a cohort of requests has shown so far. A slowdown is a latency over its baseline."""

    slowdown: float = 0.0  # a lower bound, until the cohort is complete
    complete: bool = False
    quick_end: float = 0.0  # the slowdown that a fifth of them beat; a lower bound, until it is known
    quick_end_known: bool = False
    count: int = 0  # the requests that these rest on
    served: int = 0
    left_out: float = 0.0  # the share that took so much longer than the quick end as to be other work
    loss: float = 0.0


def measure(cohort: Sequence[Sample], now: float, longest: float = 0.0) -> Measure:
    """Return what a cohort shows so far. Requests that still run count at their present age.

    Requests far slower than the quick end are left out as other work, unless they may have waited behind long
    work: `longest` is that work's service time. For work that has no baseline yet, a slowdown is a latency in
    seconds.
    """
    loss = sum(each.lost for each in cohort) / max(1, len(cohort))
    rows = [(each.time(now) / (each.baseline.latency or 1.0), each) for each in cohort if each.timed]
    if not rows:
        return Measure(complete=True, quick_end_known=True, loss=loss)
    rows.sort(key=itemgetter(0))
    hits = sum(each.latency is not None and each.latency < each.baseline.shortest for _, each in rows)
    rank = min(len(rows) - 1, hits + (len(rows) - hits) // 5)
    quick_end, known = rows[rank][0], all(each.latency is not None for _, each in rows[: rank + 1])
    kept = [
        (ratio, each)
        for ratio, each in rows
        if not known or ratio <= max(quick_end, 0.5) * each.baseline.range or each.time(now) < CLIP * longest
    ]
    usual = [each.baseline.root or 1.0 for _, each in kept]
    roots, total = [sqrt(ratio) * own for (ratio, _), own in zip(kept, usual, strict=True)], sum(usual)
    mean, before = sum(roots) / total, inf
    while mean < 0.99 * before:  # clipping lowers the mean, which lowers the clip
        before, mean = mean, sum(map(min, roots, [CLIP * mean * each for each in usual])) / total
    complete = all(each.latency is not None or ratio > (CLIP * mean) ** 2 for ratio, each in kept)
    served = sum(each.outcome is SERVED for _, each in kept)
    return Measure(mean**2, complete, quick_end, known, len(kept), served, 1 - len(kept) / len(rows), loss)
