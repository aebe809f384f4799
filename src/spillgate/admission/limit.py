"""What a lane needs to know about its limit."""

from dataclasses import dataclass
from enum import Enum

HARD_CAP = 20_000  # requests in any one lane, whatever has been learned


class Basis(Enum):
    """Why a limit is what it is, and so how much it may do to a waiter."""

    FIXED = "fixed"  # the operator's word
    PROVEN = "proven"  # an experiment showed that more concurrency only adds latency
    TESTING = "testing"  # an experiment is under way: waiters are kept until its verdict
    RAMP = "ramp"  # no evidence at all: it may delay a request, but never refuses one


@dataclass(slots=True)
class Limit:
    value: int
    basis: Basis = Basis.FIXED
    overdraft: int = 0  # further slots for a tier while lower ones hold some: they pay for an experiment

    def gives_way(self, in_flight: int) -> bool:
        """Whether a waiter whose time is up is started rather than refused."""
        return self.basis is Basis.RAMP and in_flight < HARD_CAP
