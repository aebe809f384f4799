"""What a lane needs to know about its limit."""

from enum import Enum

from spillgate.admission.limit.ceiling import Ceiling

HARD_CAP = 20_000  # requests in any one lane, whatever has been learned


class Basis(Enum):
    """Why a limit is what it is, and so how much it may do to a waiter."""

    FIXED = "fixed"  # the operator's word
    PROVEN = "proven"  # there is evidence that more concurrency only adds latency
    UNPROVEN = "unproven"  # it may delay a request, but never loses one


class Limit:
    """`value` and `basis` are those in force: the lane's own, unless a ceiling is lower."""

    __slots__ = ("_own", "_own_basis", "basis", "ceiling", "value")

    def __init__(self, value: int, basis: Basis = Basis.FIXED) -> None:
        self.value = self._own = value
        self.basis = self._own_basis = basis
        self.ceiling: Ceiling | None = None

    def set(self, value: int | None = None, basis: Basis | None = None) -> None:
        self.value = self._own = value or self._own
        self.basis = self._own_basis = basis or self._own_basis
        if self.ceiling is not None and self.ceiling.value < self._own:
            self.value = self.ceiling.value
            self.basis = Basis.FIXED if self._own_basis is Basis.FIXED else Basis.PROVEN

    def push_back(self, started: float, in_flight: int, now: float) -> None:
        self.ceiling = self.ceiling or Ceiling()
        self.ceiling.push_back(started, in_flight, now)
        self.set()

    def review_ceiling(self, served: bool, service_time: float, now: float) -> None:
        assert self.ceiling is not None
        if served:
            self.ceiling.note_served()
        if self.ceiling.value > 2 * self._own or self.ceiling.lapsed(service_time, now):
            self.ceiling = None
        self.set()

    def gives_way(self, in_flight: int) -> bool:
        """Whether a waiter whose time is up is started rather than refused."""
        return self.basis is Basis.UNPROVEN and in_flight < HARD_CAP
