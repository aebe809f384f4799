"""All that the controller is told, and what it asks to have measured next."""

from dataclasses import dataclass
from math import inf, sqrt
from typing import NamedTuple

from spillgate.admission.limit.timing import Measure


class Usual(NamedTuple):
    """What the routes were like before they turned late."""

    service_time: float
    spread: float  # of one request's latency; see `Baseline.spread`
    weight: float  # how many requests the baselines rest on
    age: float  # how long the oldest route had been known, in service times
    loss: float  # the share of requests that failed, or whose callers left
    busy: float  # throughput times service time: the slots that were in use


class Sight(NamedTuple):
    """Direct evidence of a queue."""

    waiting: float  # how many of the requests in flight wait in the queue
    flooded: bool  # the queue is reason enough to start a limit
    # For streams, whose users feel every wait before the first piece:
    room: float | None = None  # how many may wait
    pace: float | None = None  # the seconds over which the limit should follow
    refuted: bool = False  # the limit has not helped, or first pieces say nothing any more


@dataclass(slots=True)
class Reading:
    now: float
    wall: float  # the same moment, on the clock that all processes share
    usual: Usual
    cohort: Measure  # of the requests in the controller's `window`
    in_flight: int  # without stuck work
    busy: float  # recent throughput times the baselines: the slots that are doing useful work
    last_start: float  # when a request last began,
    last_end: float  # and when one last ended
    last_served: float = -inf  # and when one was last served
    hits_outweigh: bool = False  # a limit would refuse more cache hits than it would save of the rest
    sight: Sight | None = None  # when there is news of a queue
    # Without a limit:
    late: bool = True  # most recent requests are late
    demand_rose: bool = False  # by more than chance explains, over the long run
    surged: bool = False  # demand has nearly doubled, just now
    all_late: bool = False  # on the routes that surged, no fresh request keeps its usual pace
    leaving: float = 0.0  # the share of the latest requests that failed, or whose callers left
    served: int = 0  # since the routes were found late
    # Under a limit:
    routes: int = 1  # how many share the limit
    queued: int = 0
    pressed: bool = False  # the backlog is growing, or requests are being refused
    shedding: bool = False  # a tier is being refused on arrival
    # The slowdown just before the limit; inf unless the baseline is unsure and few were lost then.
    pile_slowdown: float = inf
    overtaken: bool = False  # fresh requests keep their usual pace while most others are long overdue
    most_wait: bool = False  # looks have shown that most of these routes' requests wait in a queue
    longest: float = 0.0  # the usual service time of the work that has been in its slots longest


class Window(NamedTuple):
    """The requests to measure: those that begin in this time, and later ones until there are `fewest`."""

    start: float
    end: float
    fewest: int


NOTHING = Window(inf, inf, 0)
ALREADY_LATE = Window(-inf, -inf, 1)  # the late requests that are running now


def enough(spread: float, least: int, most: int) -> int:
    """How many requests give a standard error of 25% at this `spread`, kept from `least` to `most`."""
    return min(most, max(least, round((4 * spread) ** 2)))


def beyond_chance(count: float, expected: float) -> bool:
    """Whether `count` is over `expected` by two Poisson deviations plus 2: over 122, if 100 are expected."""
    return count > expected + 2 * sqrt(max(0.0, expected)) + 2
