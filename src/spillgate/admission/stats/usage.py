"""Recent use and refusals by tier and tenant, for the busiest of them."""

from dataclasses import dataclass
from math import exp

from spillgate.admission.request import Request
from spillgate.terms import Criticality

MEMORY = 10.0  # seconds
MOST = 256  # pairs of tier and tenant; at this many, the less busy half is forgotten


@dataclass(slots=True)
class Use:
    """Sums that decay exponentially, with a time constant of MEMORY."""

    offered: float = 0.0
    refused: float = 0.0
    slot_seconds: float = 0.0


class Usage:
    def __init__(self) -> None:
        self.uses: dict[tuple[Criticality, str | None], Use] = {}

    def of(self, request: Request) -> Use:
        key = request.criticality, request.tenant
        if (use := self.uses.get(key)) is None:
            if len(self.uses) >= MOST:
                ranked = sorted(self.uses.items(), key=lambda item: item[1].offered + item[1].slot_seconds)
                self.uses = dict(ranked[MOST // 2 :])
            use = self.uses[key] = Use()
        return use

    def fade(self, elapsed: float) -> None:
        kept = exp(-elapsed / MEMORY)
        for use in self.uses.values():
            use.offered *= kept
            use.refused *= kept
            use.slot_seconds *= kept
        self.uses = {key: use for key, use in self.uses.items() if use.offered + use.slot_seconds > 0.05}
