"""What the gate tells the outside, besides its answers."""

from dataclasses import dataclass

from spillgate.terms import Reason


@dataclass(frozen=True, slots=True)
class SheddingStarted:
    reason: Reason
    lane: str
    route: str
    limit: int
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
    """The rankings are since the last summary."""

    refused: int
    lasted: float
    routes: Ranking
    tenants: Ranking


@dataclass(frozen=True, slots=True)
class LimitChanged:
    """A learned limit moved. `after` is None when the routes were found healthy and let go."""

    routes: tuple[str, ...]
    before: int
    after: int | None
    evidence: str


Event = SheddingStarted | SheddingContinues | SheddingStopped | LimitChanged
