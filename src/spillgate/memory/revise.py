"""Takes what one process has measured into a record that many share.

A baseline that has a queue in it would be handed to each new process, which would keep a longer queue, and so
on. So a process offers only a baseline that it has reason to think is free of one, and while any process is
overloaded, the record's can only fall.
"""

from math import sqrt
from typing import NamedTuple

from spillgate.admission.limit.baseline import MEMORY
from spillgate.admission.limit.measure import ALARM, LATE, MARGIN, SLIGHT
from spillgate.admission.limit.reading import YOUNG
from spillgate.admission.limit.watch import RouteWatch
from spillgate.admission.request import FEW
from spillgate.memory.record import Learned, Overload, Usual

EXCHANGE = 1.0  # seconds between a process's exchanges with a record
SMOOTHING = 1 / 3  # the weight of one report in a capacity
QUIET = 30.0  # an overload is over after this many seconds, or service times if that is longer
REFRESH = 60.0  # seconds after which an entry that still holds is written again


class Finding(NamedTuple):
    """What one process has measured of a route since it last said so."""

    usual: Usual | None
    overload: Overload | None  # None unless the route is overloaded now


def finding_of(watch: RouteWatch, capacity: float, bottleneck: str, now: float, wall: float) -> Finding:
    """`capacity` is 0 unless it has just been measured."""
    stats, own = watch.stats, watch.stats.baseline
    is_calm = watch.group is None and stats.lateness.evidence < ALARM / 2
    # A process that is born into a flood seems calm at first.
    is_settled = own.count > 2 * FEW and now - stats.known_since > YOUNG * own.value
    is_limited = watch.group is not None and watch.group.limited and watch.group.controller.proven
    is_sure = own.value > 0 and ((is_calm and is_settled) or (is_limited and own.least == 1))
    return Finding(
        Usual(own.value, max(1.0, own.count), own.variance, own.least, wall) if is_sure else None,
        Overload(capacity, bottleneck, watch.own_lane.waits.lesson.grace, wall)
        if is_limited or capacity
        else None,
    )


def revised(stored: Learned, known: Learned, findings: dict[str, Finding]) -> Learned:
    """The `stored` record with these findings. `known` is what all of the process's sources say."""
    baselines, overloads = dict(stored.baselines), dict(stored.overloads)
    for key, (usual, overload) in findings.items():
        if overload is not None:
            overloads[key] = _blended(overloads.get(key), overload)
        old, last = baselines.get(key), overloads.get(key)
        if usual is None or (usual := _successor(usual, old, known.baselines.get(key), last)) is None:
            continue
        baselines[key] = usual
        if old and last and not 1 / LATE < usual.seconds / old.seconds < LATE:  # the work has changed
            overloads[key] = last._replace(capacity=0.0)
    return Learned(baselines, overloads)


def _successor(new: Usual, old: Usual | None, known: Usual | None, last: Overload | None) -> Usual | None:
    """What takes the place of `old`, if anything does."""
    is_calm = last is None or new.at - last.at > QUIET * max(1.0, new.seconds)
    if (before := old or known) is not None and new.seconds > MARGIN * before.seconds:
        return new if is_calm and new.requests >= min(MEMORY, 2 * before.requests) else None
    if old is None:
        return new if is_calm or new.least == 1 else None
    # No queue makes work quicker. But the lowest of many processes' dips is low by chance.
    at_most = new.seconds * max(MARGIN, 1 + 2 * sqrt(new.variance / new.requests))
    if not is_calm:
        return new._replace(seconds=at_most) if SLIGHT * at_most < old.seconds else None
    is_news = at_most < old.seconds or new.requests >= 2 * old.requests or new.at - old.at > REFRESH
    return new if is_news else None


def _blended(old: Overload | None, new: Overload) -> Overload:
    """The capacity is a moving mean, as one report may fall into a dip."""
    if old is None or not old.capacity:
        return new
    if not new.capacity:
        return old._replace(burst=new.burst, at=new.at)
    return new._replace(capacity=old.capacity + (new.capacity - old.capacity) * SMOOTHING)
