"""Finds out that a route's first requests were only trials, such as the "hello" of a deploy's check.

Trials had all ended when the next four requests began, and those four took longer than any queue of their own
explains: one that found two others running can have waited for at most two.
"""

from collections.abc import Sequence

from spillgate.admission.limit.timing import Baseline, Sample
from spillgate.terms import SERVED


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
