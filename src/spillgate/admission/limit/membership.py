"""Which routes share a limit whose queue is not in sight, as far as their latencies tell."""

from spillgate.admission.limit.group import Group
from spillgate.admission.limit.held import GAIN
from spillgate.admission.limit.readings import beyond_chance
from spillgate.admission.limit.route_stats import (
    CHANCE_EVIDENCE,
    FEW,
    LATE,
    MANY,
    SURE_EVIDENCE,
    SURGE,
)
from spillgate.admission.limit.route_watch import RouteWatch
from spillgate.admission.limit.timing import STUCK


def belongs(watch: RouteWatch, group: Group, now: float) -> bool:
    """Whether a route should come under a limit that already holds."""
    stats, tier = watch.stats, _top_tier(watch.route.running)
    if group is watch.apart_from and tier == _top_tier(group.lane.running):
        return False
    # A busy process slows even trivial work. But a route that takes under a tenth of the group's service time
    # cannot be waiting in the group's queue.
    if stats.baseline.weight and stats.present_latency(now) < group.service_time / 10:
        return False
    if stats.evidence >= (SURE_EVIDENCE if watch.group is None else SURE_EVIDENCE / 2):
        # A pause of the process makes a quick route late for a moment.
        lasting = stats.baseline.mean > group.service_time / 4 or (
            stats.last_late - stats.late_since.at > STUCK * group.service_time and not stats.on_time
        )
        # This route has a limit of its own, but the group's long, less critical work may be what fills its
        # pool.
        lasting |= watch.group is not None and watch.group.limited and tier > _top_tier(group.lane.running)
        # Unless the group is overrun, its wait is short. A route that then serves nothing, or whose baseline
        # is longer than the group's service time, is late for a reason of its own.
        explained = stats.baseline.latency < group.service_time * group.controller.unloaded
        if lasting and (group.overrun or (explained and stats.served > stats.late_since.served)):
            return True
    # A route with few requests cannot gather proof. One request that waits as long as the group's is enough,
    # if none has been on time since the group turned late.
    usual, oldest = LATE * stats.baseline.mean, next(iter(stats.running), None)
    waits = oldest is not None and now - oldest.started > usual + LATE * group.service_time
    none_prompt = stats.last_on_time < group.late_since - LATE * usual
    if group.overrun and waits and none_prompt and (usual or len(stats.running) < FEW):
        return True
    if group.overrun and stats.evidence > CHANCE_EVIDENCE and stats.last_on_time < group.late_since:
        return True
    # Long requests can fill a pool while only short ones show the wait. So a route whose demand has surged
    # is held too, if it is less critical or if the limit has not helped without it.
    if watch.beside is None or watch.beside[0] is not group:
        watch.beside = group, stats.mark._replace(at=now, offered=stats.offered)
    then = watch.beside[1]
    too_slow_to_tell = not 0 < LATE * stats.baseline.latency < (GAIN - 1) * group.service_time
    surged = beyond_chance(stats.offered - then.offered, SURGE * then.long_run * (now - then.at))
    return too_slow_to_tell and surged and (group.crowded_out or any(group.lane.running[tier + 1 :]))


def stands_apart(watch: RouteWatch, group: Group, now: float) -> bool:
    """Whether a route should leave its group: it is hung, or on time where the queue would delay it."""
    stats, time = watch.stats, group.service_time * group.controller.unloaded
    if stats.stuck > MANY / 2 and now - watch.last_served > STUCK * max(stats.baseline.mean, time):
        return True
    quick = LATE * stats.baseline.latency < (GAIN - 1) * time
    return quick and stats.on_time > MANY and now - stats.last_late > STUCK / 2 * time


def _top_tier(running: list[int]) -> int:
    return max((tier for tier, count in enumerate(running) if count), default=0)
