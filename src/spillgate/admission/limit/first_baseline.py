"""A route's first baseline: a guess from its first requests, and whether those were only trials.

A trial is a request such as the "hello" of a deploy's check. Trials had all ended when the next four requests
began, and those four took longer than any queue of their own explains: one that found two others running can
have waited for at most two.
"""

from collections.abc import Sequence
from typing import NamedTuple

from spillgate.admission.limit.timing import CLIP, STUCK, Baseline, Sample, measure
from spillgate.terms import SERVED


class Guess(NamedTuple):
    latency: float
    prompt_gap: float | None = None  # if only some were served: one in how many


def first_guess(first: Sequence[Sample], leaving: float, now: float) -> Guess | None:
    """Guess the baseline from a route's `first` requests; None until enough is known of them.

    `leaving` is the share of the route's latest requests that were lost.
    """
    whole, served = measure(first, now), [each.time(now) for each in first if each.outcome is SERVED]
    others = min((each.time(now) for each in first if each.outcome is not SERVED), default=0.0)
    if served and whole.complete and not whole.loss:
        return Guess(whole.slowdown)
    if served and (whole.complete or others > max(1.0, (CLIP**2 if served[1:] else STUCK) * max(served))):
        return Guess(max(served), len(first) / len(served))  # the others are hung, crowded out, or other work
    if whole.complete and whole.count and leaving > 0.5:
        # Most callers give up. They would not do so before a usual latency, so guess a quarter of their wait.
        return Guess(whole.slowdown / CLIP**2)
    return None


def first_real_request(
    earliest: Sequence[Sample], baseline: Baseline, count: int, factor: float, now: float
) -> int | None:
    """Return the index of the first request after the trials, or None if there were no trials.

    That request found no other running, and it starts a run of `count` that each took over `factor` times as
    long as any before.
    """
    slowest = 0.0
    for index, sample in enumerate(earliest[: 1 - count]):
        later = earliest[index : index + count]
        if slowest and not sample.crowd and all(each.outcome is SERVED for each in later):
            times = [each.time(now) for each in later]
            own_work = sum(each.time(now) / (each.crowd + 1) for each in later) / count
            if min(own_work, *times) > factor * slowest and baseline.latency < min(times):
                return index
        slowest = max(slowest, sample.time(now))
    return None
