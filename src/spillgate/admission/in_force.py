"""What a lane needs to know about its limit."""

from enum import Enum
from math import inf

from spillgate.admission.events import QueueSeen

LEAST_CUT, MOST_CUT = 0.08, 0.5  # bounds on a ceiling's cut, which is the share of work that upstream refused
GROWTH = 0.01  # the nth generation with no refusal since a cut raises a ceiling by n times this share
LAPSE = 60.0  # a ceiling ends this many seconds after its last cut, or service times if that is longer

HARD_CAP = 20_000  # requests in any one lane, whatever has been learned


class Ceiling:
    """A bound on a lane's limit, while a shared upstream is refusing the calls of its work.

    A generation is one turnover of the slots: 20 requests under a ceiling of 20. Only work that began after
    the last cut can cause another, since all earlier work would report the same overload. A cut is a guess,
    which that earlier work corrects as it ends: if 40 that were in flight at the cut are served with no
    refusal, the ceiling returns to just under 40. It grows on ever faster while the upstream accepts, and
    lapses after a long time with no cut.
    """

    def __init__(self) -> None:
        self._value = inf
        self._cut_at = -inf
        self._clean = 0  # generations since the cut
        self._served = self._refused = 0  # in this generation
        self._spared = 0  # of those in flight at the cut: served, and never refused

    @property
    def value(self) -> int:
        return int(self._value)

    def push_back(self, started: float, in_flight: int, now: float) -> None:
        """Work that began at `started` was refused upstream."""
        self._refused += 1
        if started > self._cut_at:  # on a coarse clock, earlier work can have the same time as the cut
            crowd = min(self._value, in_flight)
            cut = min(MOST_CUT, max(LEAST_CUT, (self._refused - 1) / crowd))
            self._value = max(1.0, crowd * (1 - cut))
            self._cut_at = now
            self._clean = self._served = self._refused = self._spared = 0

    def note_served(self, started: float, was_refused: bool) -> None:
        if started <= self._cut_at and not was_refused:
            self._spared += 1
            self._value = max(self._value, self._spared * (1 - LEAST_CUT))
        self._served += 1
        if self._served >= self._value:
            if not self._refused:
                self._clean += 1
                self._value *= 1 + GROWTH * self._clean
            self._served = self._refused = 0

    def lapsed(self, service_time: float, now: float) -> bool:
        return now - self._cut_at > LAPSE * max(1.0, service_time)


class Basis(Enum):
    """Why a limit is what it is, and so how much it may do to a waiter."""

    FIXED = "fixed"  # the operator's word
    PROVEN = "proven"  # there are signs that more concurrency only adds latency, so it may refuse
    UNPROVEN = "unproven"  # it may delay a request, but never loses one


class Limit:
    """`value` and `basis` are those in force: the lane's own, unless a ceiling is lower."""

    def __init__(self, value: int, basis: Basis = Basis.FIXED) -> None:
        self.value = self._own = value
        self.basis = self._own_basis = basis
        self.ceiling: Ceiling | None = None
        self.rate = 0.0  # the requests that can be served in a second; 0 until known
        self.refused = 0  # for lack of room
        # The rest is known of a learned limit only.
        self.knee = inf  # with fewer in flight, the bottleneck has room
        self.undipped = 0  # the limit as it is outside a dip
        self.bottleneck: QueueSeen | None = None  # what admitted requests are seen to wait for
        self.wasted = 0.0  # in shadow mode: slot-seconds that a pile has taken from what was being served
        self.is_guessed = False  # in shadow mode: it rests on a baseline that may include a queue

    @property
    def named(self) -> int | None:
        """The limit as operators are told it: None for a ramp, which cannot refuse, and for a guess."""
        return None if self.basis is Basis.UNPROVEN or self.is_guessed else self.value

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

    def review_ceiling(self, service_time: float, now: float) -> None:
        assert self.ceiling is not None
        if self.ceiling.value > 2 * self._own or self.ceiling.lapsed(service_time, now):
            self.ceiling = None
        self.set()

    def gives_way(self, in_flight: int) -> bool:
        """Whether a waiter whose time is up is started rather than refused."""
        return self.basis is Basis.UNPROVEN and in_flight < HARD_CAP
