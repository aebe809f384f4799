"""What a look does to a lane's groups: routes that wait for one object share a limit, and others do not."""

from collections import defaultdict

from spillgate.admission.limit.group import Group
from spillgate.admission.limit.learner import Learner
from spillgate.admission.limit.route_stats import MANY, RouteStats
from spillgate.admission.limit.route_watch import RAREST_LOOK, RouteWatch
from spillgate.admission.limit.sight import (
    EVENT,
    Sighting,
    Waiters,
    are_polls,
    count_of,
    delays_everybody,
    is_one_key,
    starts_a_limit,
)
from spillgate.admission.limit.timing import STUCK

SHARES_THE_WAIT = 0.2  # a queue delays a route if over this share of its requests in flight wait there
PASSED_BY = "most requests do not wait in that queue"


def see(learner: Learner, sightings: list[Sighting], now: float) -> None:
    """Act on one look: excuse long polls and hot keys, group routes by queue, and steer the groups."""
    found: defaultdict[Group, Waiters] = defaultdict(dict)
    for sighting in sightings:
        waiters = _waiters_of(learner, sighting)
        for stats, samples in list(waiters.items()):
            group = learner.watches[stats].group
            in_sight = group is not None and group.in_sight and len(group.members) == 1
            if sighting.kind == EVENT and not in_sight and are_polls(stats, samples, now):
                _excuse(learner, stats, "its requests wait for an event", now)
            elif sighting.kind != EVENT and is_one_key(stats, samples):
                _excuse(learner, stats, PASSED_BY, now)
                del waiters[stats]
        if waiters and sighting.kind != EVENT and (group := _group_for(learner, sighting, waiters, now)):
            members = {stats: samples for stats, samples in waiters.items() if stats in group.members}
            if count_of(members) > count_of(found[group]):
                learner.name_queue(group, members, sighting.kind, sighting.place)
            for stats, samples in members.items():
                found[group].setdefault(stats, set()).update(samples)
    for group in list(learner.groups):
        group.note_look({stats: each for stats, each in found[group].items() if stats in group.members}, now)
        if group.sightings.flooded or group.in_sight or (group.limited and found[group]):
            learner.steer(group, now)
        if group.limited and not group.first_piece:
            _free_bystanders(learner, group, found[group], now)


def _free_bystanders(learner: Learner, group: Group, waiters: Waiters, now: float) -> None:
    """Free from the group's limit the routes whose requests mostly do not wait in its queue."""
    for stats in group.sightings.bystanders(group.in_sight):
        if stats in waiters and delays_everybody({stats: waiters[stats]}):
            continue  # this look shows it waiting, and freeing a flood's backlog would be costly
        stats.misjudged, learner.watches[stats].apart_from = True, group
        learner.set_free(learner.watches[stats], group, now, PASSED_BY)


def _waiters_of(learner: Learner, sighting: Sighting) -> Waiters:
    """The sighting's waiters by route, leaving out other lanes' requests and stuck or resumed ones."""
    waiters: Waiters = {}
    for permit in sighting.permits:
        watch, sample = permit.route and permit.route.watch, permit.sample
        if not (isinstance(watch, RouteWatch) and watch.stats in learner.watches):
            continue
        if sample is not None and sample.number and sample in watch.stats.running:
            waiters.setdefault(watch.stats, set()).add(sample)
    return waiters


def _excuse(learner: Learner, stats: RouteStats, reason: str, now: float) -> None:
    """Lift a route's limit and ramp for a while, as no limit would shorten what its requests wait for."""
    watch = learner.watches[stats]
    lasting = RAREST_LOOK + (STUCK * stats.baseline.mean or stats.time_so_far(now))
    watch.excused_until, watch.look_interval = now + lasting, 0.0
    if watch.group is not None:
        learner.set_free(watch, watch.group, now, reason)


def _group_for(learner: Learner, sighting: Sighting, waiters: Waiters, now: float) -> Group | None:
    """Return the group for this queue, starting one if the queue is flooded, or else None.

    If the group's limit goes by sight, the routes that the queue delays join the group.
    """
    limited = [each for each in learner.groups if each.limited or each.sightings.flooded]
    group = next((each for each in limited if sighting.key in each.sightings.keys), None)
    if group is None and count_of(waiters) < 2:  # a request's own semaphore
        return None
    delayed = {
        stats: own for stats, own in waiters.items() if len(own) > SHARES_THE_WAIT * len(stats.running)
    }
    watches = [learner.watches[stats] for stats in delayed]
    for watch in watches:
        watch.look_interval = 0.0
    group = group or next((each for each in limited if any(watch.group is each for watch in watches)), None)
    if group is None:
        held_back = sum(each.own_lane.queue.size for each in watches)
        if not (delayed and starts_a_limit(delayed, held_back, now)):
            return None
        group = learner.new_group(now)
        group.flooded_since(delayed)
    if sighting.key not in group.sightings.keys:
        group.sightings.keys.append(sighting.key)
    for watch in watches if group.in_sight or group.sightings.flooded else ():
        if watch.group is not group and (group is not watch.apart_from or count_of(delayed) > MANY):
            if watch.group is not None:
                learner.leave(watch, watch.group)
            learner.join(watch, group, now)
    return group
