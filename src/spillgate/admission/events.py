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


@dataclass(frozen=True, slots=True)
class SheddingStopped:
    refused: int
    lasted: float


@dataclass(frozen=True, slots=True)
class LimitChanged:
    """A learned limit moved. `after` is None when the routes were found healthy and let go."""

    routes: tuple[str, ...]
    before: int
    after: int | None
    evidence: str


Event = SheddingStarted | SheddingStopped | LimitChanged
