"""Direct evidence: admitted requests that a look has found waiting for a pool in this process.

Waiters alone prove little. They may be behind one hot key, in a stall, or there by chance. So a queue starts
a limit only if it delays everybody and its waiters come faster than it can serve them. Under a limit, each
request that ends shows whether its route still waits there.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from math import expm1, inf

from spillgate.admission.lane import Permit
from spillgate.admission.limit.held import room_for
from spillgate.admission.limit.readings import Sight, beyond_chance
from spillgate.admission.limit.route_stats import FEW, SURGE, RouteStats
from spillgate.admission.limit.timing import Sample

MOST_PASSED = 0.25  # the most requests that may skip a queue, for each waiter, if it is to delay everybody
MOST_WAIT = 0.6  # the share of a route's requests that must wait, for it to stay under the limit
VOTES = 24  # the number of recent requests over which that share is measured
CROWD = 200  # this many waiters for one event count as most of a route, as a look may read only some
MOST_LOOKS = 32  # looks whose times a group remembers
MOST_KEYS = 8  # queues that a group remembers

EVENT = "an event"  # a kind of object that is no queue, as it wakes all of its waiters at once

Waiters = dict[RouteStats, set[Sample]]


@dataclass(slots=True)
class Sighting:
    """What a look has found in front of one object."""

    key: Hashable  # stands for the object
    kind: str  # such as "a SQLAlchemy pool"
    place: str | None = None  # in the service's own code
    permits: set[Permit] = field(default_factory=set)


def count_of(waiters: Waiters) -> int:
    return sum(map(len, waiters.values()))


def delays_everybody(waiters: Waiters) -> bool:
    """Whether the requests that began after the oldest waiter have mostly joined it."""
    passed = 0.0
    for stats, samples in waiters.items():
        oldest = min(each.number for each in samples)
        running = sum(each.number >= oldest for each in stats.running)
        # Later requests that have ended passed the queue by. One still at work counts for only a quarter, as
        # it may be between two waits, or not have reached the queue yet.
        passed += stats.begun - oldest + 1 - running + MOST_PASSED * (running - len(samples))
    return passed <= MOST_PASSED * (count_of(waiters) - FEW + 1)


def _is_flooded(waiters: Waiters, knee: int, held_back: int, now: float) -> bool:
    """Whether demand has passed the capacity. `held_back` more requests have arrived and wait at a ramp.

    A stall or an outage has waiters too, but no more arrivals than usual.
    """
    count = count_of(waiters)
    arrived, served, capacity, surge = held_back, 0, 0.0, 0.0
    for stats, samples in waiters.items():
        oldest = min(samples, key=lambda each: each.number)
        arrived += stats.begun - oldest.number + 1
        served += stats.served - oldest.mark.served
        surge += SURGE * oldest.mark.throughput * (now - oldest.started)
        capacity += knee * len(samples) / count * (now - oldest.started) / (stats.baseline.mean or 1e-9)
    # A line that moves at full speed, and is as long as all that is at work, has doubled the latency.
    stands = count >= max(knee, 3 * FEW) and 2 * served > capacity and arrived > capacity
    return knee > 0 and (stands or beyond_chance(arrived, min(capacity, surge)))


def starts_a_limit(waiters: Waiters, held_back: int, now: float) -> bool:
    """Whether these waiters justify a limit: they are many, delay everybody, and come of a flood."""
    count = count_of(waiters)
    knee = sum(len(stats.running) for stats in waiters) - count
    least = max(room_for(knee), FEW * (4 if any(stats.misjudged for stats in waiters) else 1))
    return count >= least and delays_everybody(waiters) and _is_flooded(waiters, knee, held_back, now)


def are_polls(stats: RouteStats, waiting: set[Sample], now: float) -> bool:
    """Whether most of a route's requests wait for one event and nothing else: meanwhile none has ended.

    To the learned limit, long polls that all go quiet together look like a flood that nothing gets through.
    """
    middle = sorted(waiting, key=lambda each: each.number)[len(waiting) // 2]
    quiet = stats.served == middle.mark.served and now - middle.started > stats.baseline.latency / 4
    return quiet and len(waiting) > max(2 * FEW, min(len(stats.running) / 2, CROWD))


def is_one_key(stats: RouteStats, waiting: set[Sample]) -> bool:
    """Whether most of a route's requests in flight wait for one hot key, which its others pass by.

    Only a route that is `misjudged`, and so has shown this before, can qualify.
    """
    most = stats.misjudged and len(waiting) > max(2 * FEW, len(stats.running) / 2)
    return most and not delays_everybody({stats: waiting})


class Sightings:
    """What the looks have shown of one group."""

    def __init__(self) -> None:
        self.keys: deque[Hashable] = deque(maxlen=MOST_KEYS)
        self.flooded = False  # the next reading is to start a limit
        self._waiting: int | None = None  # at the last look, until a reading has taken it
        # The share of requests in flight that were waiting, at the last look that found any.
        self._share = 0.0
        self._looks: deque[float] = deque(maxlen=MOST_LOOKS)  # when the latest were made
        self._since = inf  # when the present run of looks that found waiters began
        # By route: requests seen waiting, and how many would have been seen if all had waited.
        self._votes: dict[RouteStats, tuple[float, float]] = {}

    def note_look(self, waiters: Waiters, members: Iterable[RouteStats], dipping: bool, now: float) -> None:
        self._waiting = count_of(waiters)
        self._looks.append(now)
        for sample in chain.from_iterable(waiters.values()):
            sample.seen_waiting = True
        crowds = [stats for stats in members if len(stats.running) >= 2 * FEW]
        if dipping or (crowds and not waiters):  # a few slots often have no line, by chance
            self._since = inf
        elif waiters:
            self._since = min(self._since, now)
            self._share = self._waiting / max(1, sum(len(stats.running) for stats in waiters))
            for stats in crowds:
                if stats not in waiters and self._share * len(stats.running) > FEW:
                    self._vote(stats, False, FEW)  # vote now, as long requests would vote only when they end

    def note_served(self, stats: RouteStats, sample: Sample, now: float) -> None:
        if sample.started >= self._since:
            # Looks may miss a request that waits, so its vote weighs the chance that one of them would have
            # seen it.
            looks = len(self._looks) - bisect_right(self._looks, sample.started)
            self._vote(stats, sample.seen_waiting, -expm1(-self._share * looks))

    def _vote(self, stats: RouteStats, waited: bool, weight: float) -> None:
        seen, expected = self._votes.get(stats, (0.0, 0.0))
        kept = 1 - weight / VOTES
        self._votes[stats] = seen * kept + waited, expected * kept + weight

    def bystanders(self, in_sight: bool) -> list[RouteStats]:
        """The routes that do not wait in the queue. Unless `in_sight`, none unless another route does."""
        verdicts = {stats: self.do_wait([stats]) for stats in self._votes}
        return [
            stats
            for stats, waits in verdicts.items()
            if waits is False and (in_sight or any(verdicts.values()))
        ]

    def forget(self, stats: RouteStats) -> None:
        self._votes.pop(stats, None)

    def do_wait(self, routes: Iterable[RouteStats]) -> bool | None:
        """Whether most of their requests wait in a queue that is in sight. None until enough have ended."""
        votes = [self._votes[stats] for stats in routes if stats in self._votes]
        seen, expected = sum(each[0] for each in votes), sum(each[1] for each in votes)
        return None if expected < VOTES / 2 else seen > MOST_WAIT * expected

    def take(self, trusted: bool) -> Sight | None:
        """Return the last look as a `Sight`, once.

        None unless the look is `trusted`, shows a flood, or most of the group's requests are known to wait.
        """
        waiting, flooded, self._waiting, self.flooded = self._waiting, self.flooded, None, False
        if waiting is None or not (trusted or flooded or self.do_wait(self._votes)):
            return None
        return Sight(waiting, flooded)
