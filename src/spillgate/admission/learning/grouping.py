"""Which routes belong under one limit.

Routes that slow down together most likely wait for the same thing, and under separate limits each would
find itself innocent. A route that is healthy among them, or far slower than they are, has its own fate.
"""

from collections.abc import Sequence
from statistics import median

from spillgate.admission.lane import Lane
from spillgate.admission.learning.estimate import MOST_SAMPLES, usual_most
from spillgate.admission.learning.watch import SLOW, SURE, Watch

FEWEST = 5  # in flight: below this there is nothing to limit
SLOWISH = 1.3  # times the baseline
ALIKE = 3  # delays within this factor suggest one cause
APART = 5  # delays beyond this factor show separate causes
HEALTHY_COHORTS = 3
LASTING = 5  # of a bottleneck's service times
LONGEST_PAUSES = 1.0  # seconds


def is_congested(watch: Watch, routes: Sequence[Watch], now: float) -> bool:
    """Whether a route outside any bottleneck calls for an experiment."""
    lane = watch.route.lane
    # A route that starts into overload shows no healthy latency to compare with, only a backlog.
    young = watch.baseline.weight and not watch.baseline.known and not watch.tried
    if young and lane.queue.size > lane.in_flight / 2 and lane.longest_wait(now) > lane.service_time:
        return True
    if not watch.suspect:
        return False
    if watch.lossy:
        return lane.in_flight >= FEWEST
    # A cohort is a small sample. Real congestion also puts more in flight than the throughput explains.
    slow = [other for other in routes if other.slowdown > SLOW and other.bottleneck is None]
    crowd = sum(other.route.lane.in_flight for other in slow)
    return crowd >= max(FEWEST, usual_most(SLOWISH * sum(other.busy for other in slow)))


def waits_with(watch: Watch, members: Sequence[Watch]) -> bool:
    """Beside a known bottleneck, it is enough to be delayed by about as long as its routes are."""
    if watch.slowdown < SLOWISH:
        return False
    delay = median(member.excess for member in members)
    # A rare route has few samples to show, while a frequent one would soon look slow by chance.
    lenient = watch.baseline.mean < ALIKE * delay and watch.baseline.weight < MOST_SAMPLES
    return watch.excess > delay / ALIKE > 0 and watch.surprise > (SURE / 2 if lenient else SURE)


def may_be_a_pause(watch: Watch, lane: Lane, now: float) -> bool:
    """Whether it is too soon to put the route in `lane`, where it would be refused for the others' flood.

    A pause of the whole process makes a quick route's cohort look slow, but not the ones after it.
    """
    return not watch.lossy and now - watch.slow_since < min(LASTING * lane.service_time, LONGEST_PAUSES)


def accomplices(running: Sequence[int], routes: Sequence[Watch]) -> list[Watch]:
    """Routes that may be the cause, when a cut to the work `running` by tier did not help.

    Long requests can fill a pool while only the short ones show the wait. Any that are more crowded than
    they used to be are suspects, and so is all less critical work.
    """
    top = _top_tier(running)
    return [
        watch
        for watch in routes
        if watch.bottleneck is None
        and watch.baseline.weight
        and (
            any(watch.route.running[:top])
            or (watch.born_congested and sum(watch.route.running) > sum(running))
            or sum(watch.route.running) > usual_most(SLOWISH * watch.baseline.crowd)
        )
    ]


def outranks(watch: Watch, lane: Lane) -> bool:
    """Whether the lane runs less critical work, which only a shared limit can keep out of its way."""
    return any(lane.running[: _top_tier(watch.route.running)])


def _top_tier(running: Sequence[int]) -> int:
    return max((tier for tier, count in enumerate(running) if count), default=0)


def is_hung(watch: Watch, members: Sequence[Watch]) -> bool:
    """Whether it waits far longer than any queue shared with the others could make it."""
    if not watch.suspect or not (others := _read_lately(watch, members)):
        return False
    longest = max(other.excess + other.baseline.mean for other in members if other is not watch)
    return watch.slowdown > APART * max(1.0, *(o.slowdown for o in others)) and watch.excess > APART * longest


def is_bystander(watch: Watch, members: Sequence[Watch]) -> bool:
    """A slow route hides a short wait, so only a quick one can show that it does not wait with the others."""
    if watch.tied or watch.healthy_cohorts < HEALTHY_COHORTS or not (others := _read_lately(watch, members)):
        return False
    delay = median(other.excess for other in others)
    return watch.baseline.mean < delay and any(other.slowdown > SLOWISH for other in others)


def _read_lately(watch: Watch, members: Sequence[Watch]) -> list[Watch]:
    return [other for other in members if other is not watch and other.surprise]
