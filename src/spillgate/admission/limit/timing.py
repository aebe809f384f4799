"""How latency is measured: one request, a cohort of requests, and the baseline of a kind of work.

Latency here is the squared mean of square roots. A plain mean is too noisy under a long tail, and a median
misses a slow minority. No request counts for more than four times the result, so a few hung ones do not
move it, and a measurement need not wait for them.

Requests are taken in the order in which they began. In the order in which they end, the quick ones would
come first and make any change look smaller than it is.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import exp, inf, sqrt
from operator import itemgetter
from typing import NamedTuple

from spillgate.terms import SERVED, Outcome

CLIP = 2.0  # times the mean root: the most that one request's root counts for
LEAST_ROOT = 1e-3  # of a microsecond: a coarse clock gives latencies of 0, and baselines are divided by
MEMORY = 200  # requests that a baseline remembers, or 30 service times' worth if that is more
UNSURE = 16  # requests: a baseline that rests on fewer may be far too low
RANGE = 6  # times longer or shorter than usual that work of one kind takes, and more if it is widely spread
RELAX = 1.0002  # for each service time: how a baseline's root may rise past the lowest that it surely was


class Baseline:
    """How long a kind of work takes when nothing delays it."""

    __slots__ = (
        *("latency", "root", "mean", "loss", "weight", "shortest", "quick", "range"),
        *("_ceiling", "_memory", "_raw_mean", "_raw_root", "_variance"),
    )

    def __init__(self) -> None:
        self.latency = self.root = 0.0
        self.mean = 0.0  # the plain mean, which Little's law needs
        self.loss = 0.0  # the share of requests that fail, or whose callers leave
        self.weight = 0  # how many requests it rests on
        self.shortest = 0.0  # what ends sooner, as a cache hit does, has passed any queue by
        self.quick = 0.0  # what ends sooner is prompt, as about half of its requests are
        self.range = inf  # what takes this many times longer than quick requests do is other work
        self._ceiling = inf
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
        """`latency` may be the age of a request that is still running, if it is past the clip."""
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
        """The long tail matters here, so this takes requests as they end."""
        if latency < 5 * self.range * self.latency:
            self._raw_mean += (latency - self._raw_mean) / self.weight

    def review(self, elapsed: float, throughput: float) -> None:
        """The ceiling keeps a queue that grows slowly from being taken for the baseline."""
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


@dataclass(slots=True, eq=False)
class Sample:
    """One request's time in a slot."""

    started: float
    baseline: Baseline
    kind: Hashable  # its tenant and tier
    crowd: int  # of its route in flight, when it began
    mark: Mark
    number: int = 0  # in the order in which its route's requests began; 0 if it has run before
    seen_waiting: bool = False  # for a pool, by a look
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
    """`longest` is the length of the longest work that they may have waited for.

    For work that has no baseline yet, a slowdown is a latency in seconds.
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
