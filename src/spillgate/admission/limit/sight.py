"""Direct evidence: admitted requests that a look has found waiting for a pool in this process.

Those in flight, less those who wait, are the knee. But waiters alone prove little, as they may be behind one
hot key or in a stall. So a line counts as a queue only if it delays everybody, and is moving.
"""

from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from spillgate.admission.events import QueueSeen
from spillgate.admission.lane import Permit
from spillgate.admission.limit.baseline import MEMORY, SHORTEST
from spillgate.admission.limit.measure import SLIGHT, SPAN, Sample, blend
from spillgate.admission.limit.route_stats import RouteStats
from spillgate.admission.request import FEW

MOST_PASSED = 0.25  # the most requests that may skip a line, for each waiter, if it is to delay everybody

EVENT = "an event"  # a kind of object that is no queue, as it wakes all of its waiters at once

Waiters = dict[RouteStats, list[Sample]]


@dataclass(slots=True)
class Sighting:
    """What a look has found in front of one object."""

    key: Hashable  # stands for the object
    kind: str  # such as "a SQLAlchemy pool"
    place: str | None = None  # in the service's own code
    permits: set[Permit] = field(default_factory=set)


class SeenLine:
    """What has been seen of one group's queue."""

    def __init__(self) -> None:
        self.keys: deque[Hashable] = deque(maxlen=FEW)  # of the objects for which they have been seen to wait
        self.seen: QueueSeen | None = None  # the longest line that was found last
        self.knee: float | None = None  # the requests in flight that are not in it
        self.passed_by = 0.0  # the share of recent looks at which other requests were passing it
        self.first_piece = 0.0  # if late first pieces show it, their usual time
        self.service_time = self._looked = self._last_line = 0.0

    def count(self, waiting: int, routes: Iterable[RouteStats], now: float) -> None:
        """A look, or late first pieces, has found this many of the routes' requests waiting."""
        at_work = sum(len(stats.running) for stats in routes) - waiting
        elapsed, self._looked = now - self._looked, now
        turn = max(self.first_piece, self.service_time / max(self.knee or 1, 1), SHORTEST)
        if waiting:
            span, self._last_line = SPAN * turn, now
            self.knee = blend(self.knee or at_work, at_work, min(elapsed, span), span)
        elif self.knee is not None:  # the knee is at least that, and after a long time with no line, higher
            at_least = at_work * (SLIGHT if now - self._last_line > FEW * turn else 1)
            self.knee = max(self.knee, blend(self.knee, at_least, min(elapsed, turn), turn))


def count_of(waiters: Waiters) -> int:
    return sum(map(len, waiters.values()))


def delays_everybody(stats: RouteStats, waiting: list[Sample]) -> bool:
    """Whether the route's requests that began after the oldest waiter have mostly joined it."""
    oldest = min(each.number for each in waiting)
    running = sum(each.number >= oldest for each in stats.running)
    # Later requests that have ended passed the line by. One still at work counts for less, as it may be
    # between two waits, or not have reached the line yet.
    passed = stats.begun - oldest + 1 - running + MOST_PASSED * (running - len(waiting))
    return passed <= MOST_PASSED * len(waiting)


def is_a_bottleneck(waiters: Waiters) -> bool:
    """Whether a line is reason enough for a limit: half as long as all that is at work, and moving.

    On a new route nothing may have ended yet.
    """
    count = count_of(waiters)
    at_work = sum(len(stats.running) for stats in waiters) - count
    served = sum(stats.served - min(each.mark.served for each in own) for stats, own in waiters.items())
    is_new = not any(stats.baseline.value for stats in waiters)
    return at_work > 0 and 2 * count >= max(at_work, FEW) and (served > 0 or is_new)


def are_polls(stats: RouteStats, waiting: list[Sample]) -> bool:
    """Whether most of a route's requests wait for one event and nothing else: meanwhile none has ended.

    To the learned limit, long polls that all go quiet together look like a flood that nothing gets through.
    """
    # `MEMORY` waiters count as most of a route, as a look may read only some.
    quiet = stats.served == sorted(each.mark.served for each in waiting)[len(waiting) // 2]
    return quiet and len(waiting) > max(FEW, min(len(stats.running) / 2, MEMORY))
