"""The operator's settings, as one value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from spillgate.admission.tenancy.plans import Plan

MAX_QUEUE = 20_000

MOST_IDLE = 20_000  # tenants, and accounts, that are remembered while they have no work

WallClock = Callable[[float], float]  # gives the time that all processes share, from the gate's own


@dataclass(frozen=True, slots=True)
class Policy:
    limit: int | None = None  # None: learn it
    lanes: Mapping[str, int] = field(default_factory=dict)
    max_wait: float | None = None
    max_queue: int = MAX_QUEUE
    shadow: bool = False
    tenants: Mapping[str, Plan] = field(default_factory=dict)
    off: bool = False  # adapters offer nothing, and whatever was waiting runs
