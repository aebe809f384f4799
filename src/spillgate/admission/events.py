"""What the gate tells the outside, besides its answers."""

from dataclasses import dataclass

from spillgate.terms import Criticality, Reason

MOST_NAMED = 3  # routes that a message names; the rest are only counted


@dataclass(frozen=True, slots=True)
class SheddingStarted:
    """Sent for each cause, so that a tenant over its quota cannot hide the start of an overload."""

    reason: Reason
    lane: str
    route: str
    limit: int | None  # None where shadow mode cannot know it
    in_flight: int
    queued: int


Ranking = tuple[tuple[str, int], ...]  # names with their refusals, the most refused first


@dataclass(frozen=True, slots=True)
class SheddingContinues:
    """What was refused since the last summary."""

    refused: int
    lasted: float
    routes: Ranking
    tenants: Ranking


@dataclass(frozen=True, slots=True)
class SheddingStopped:
    """`refused` and `lasted` cover the whole spell of refusals. The rankings are since the last summary."""

    refused: int
    lasted: float
    routes: Ranking
    tenants: Ranking


@dataclass(frozen=True, slots=True)
class Inputs:
    """What decided a learned limit, which is the gain times the knee or the floor, plus 0.7."""

    in_flight: int = 0
    queued: int = 0
    throughput: float = 0.0  # requests a second
    baseline: float = 0.0  # seconds with no queue
    latency: float = 0.0  # seconds at present
    knee: float = 0.0  # throughput times baseline; with a queue in sight, those in flight who are not in it
    gain: float = 0.0
    floor: float = 0.0

    def __str__(self) -> str:
        return (
            f"{self.in_flight} in flight and {self.queued} queued; {self.throughput:.3g} a second, which "
            f"take {self.latency:.3g} s on a baseline of {self.baseline:.3g} s; knee {self.knee:.1f}, "
            f"gain {self.gain:.2f}, floor {self.floor:.1f}"
        )


@dataclass(frozen=True, slots=True)
class LimitChanged:
    """A learned limit moved. `after` is None when the routes were found healthy and let go."""

    routes: tuple[str, ...]
    before: int
    after: int | None
    evidence: str
    inputs: Inputs | None = None  # None for the ceiling that a shared upstream sets


@dataclass(frozen=True, slots=True)
class QueueSeen:
    """Admitted requests were found waiting for one thing. Sent as an event when refusals begin."""

    routes: tuple[str, ...]  # the one with the most waiters first
    waiting: int
    kind: str  # what they wait for, such as "a SQLAlchemy pool"
    place: str | None  # in the service's own code, such as "db.py:41"
    limit: int | None = None  # set only when this is sent as an event

    def __str__(self) -> str:
        names = [repr(name)[1:-1] or "admit()" for name in self.routes[:MOST_NAMED]]
        others = f" and {len(self.routes) - MOST_NAMED} more" if self.routes[MOST_NAMED:] else ""
        noun, verb = ("request", "waits") if self.waiting == 1 else ("requests", "wait")
        place = f", at {self.place}" if self.place else ""
        return f"{self.waiting} {noun} of {', '.join(names)}{others} {verb} for {self.kind}{place}"


@dataclass(frozen=True, slots=True)
class Slowed:
    """These routes have become slower with no queue, as when a dependency has. No limit was needed."""

    routes: tuple[str, ...]
    before: float  # their baseline, in seconds
    after: float


@dataclass(slots=True)
class Explanation:
    """The moment of a refusal. Like ones share it for up to a second, and `count` says how many."""

    id: str
    at: float  # on the shedder's clock; `Shedder.explain` gives Unix time
    reason: Reason
    route: str
    criticality: Criticality
    tenant: str | None
    lane: str
    limit: int | None  # None if there was none
    in_flight: int
    queued: int
    bottleneck: QueueSeen | None
    count: int = 0


class LookWanted:
    """Concurrency has grown. The driver may look where admitted work waits, and tell `Gate.see`."""


Event = SheddingStarted | SheddingContinues | SheddingStopped | LimitChanged | QueueSeen | Slowed
