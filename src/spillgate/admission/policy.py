"""The operator's settings, as one value."""

from collections.abc import Mapping
from dataclasses import dataclass, field

MAX_QUEUE = 20_000


@dataclass(frozen=True, slots=True)
class Policy:
    limit: int | None = None  # None: learn it
    lanes: Mapping[str, int] = field(default_factory=dict)
    max_wait: float | None = None
    max_queue: int = MAX_QUEUE
    shadow: bool = False
