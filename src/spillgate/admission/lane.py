"""Work that shares one limit and one queue: who has room, who goes next and how long each may wait."""

from collections.abc import Callable
from math import inf

from spillgate.admission.headroom import Headroom
from spillgate.admission.limit import HARD_CAP, Basis, Limit
from spillgate.admission.lottery import WINDOW, Lottery
from spillgate.admission.mood import Mood
from spillgate.admission.queue import Queue
from spillgate.admission.request import EVENT_LOOP, Request, Ticket
from spillgate.terms import Criticality

PATIENCE = 1.0  # seconds, or two service times if that is longer
BRIEF = 0.04  # seconds that a strict queue keeps a waiter, where slots turn over faster than that
CROWD = 50  # waiters that chance alone can gather in front of a small, healthy service
UNPROVEN_PATIENCE = 100  # service times
LONGEST_TEST = 60.0  # seconds: a route may have become far more than a hundred times slower
LONGEST_WAIT = 300.0  # seconds, or a thousand service times, however distant the deadline
SMOOTHING = 1 / 16

_RAMP = Basis.RAMP
_BOTTLENECK = (Basis.TESTING, Basis.PROVEN)

# The share of a caller's time left that it may spend waiting.
DEADLINE_SHARE = {Basis.FIXED: 0.5, Basis.PROVEN: 0.75, Basis.TESTING: 0.9, Basis.RAMP: 0.25}


class Lane:
    __slots__ = (
        "_prospects",
        "contenders",
        "headroom",
        "in_flight",
        "limit",
        "lotteries",
        "max_wait",
        "mood",
        "name",
        "queue",
        "refused",
        "running",
        "service_time",
    )

    def __init__(self, name: str, limit: Limit, max_wait: float | None) -> None:
        self.name = name
        self.limit = limit
        self.max_wait = max_wait
        self.in_flight = 0
        self.running = [0] * len(Criticality)
        self.contenders = 0  # requests that have found it full, or with a queue
        self.refused = 0  # for lack of room, since its limit was last put to the test
        self.service_time = 0.0  # how long a slot is held; 0 until known
        self.queue = Queue()
        self.mood = Mood()
        self._prospects = HARD_CAP  # as of the last review of a strict mood
        self.headroom = Headroom()
        self.lotteries: dict[int, Lottery] = {}  # by tier, while its requests name jobs

    def note_release(self, tier: int, held: float, crowd: int) -> None:
        """`crowd` were in flight when it began. Beyond the present limit, they only made it look long."""
        if self.limit.basis is Basis.FIXED:  # under a learned limit, the learner knows better
            known = self.service_time
            self.service_time = known + (held - known) * SMOOTHING if known else held
        if self.mood.strict_below or self.queue.size:
            self.headroom.note_release(tier, held / max(1.0, crowd / self.limit.value))

    @property
    def base_patience(self) -> float:
        return self.max_wait or max(PATIENCE, 2 * self.service_time)

    @property
    def patience(self) -> float:
        """How long a waiter without a deadline is kept while its tier is patient."""
        if self.max_wait is not None:
            return self.max_wait
        if self.limit.basis is Basis.FIXED:
            return self.base_patience
        if self.limit.basis is Basis.PROVEN:
            crowd_time = 2 * self.service_time * CROWD / self.limit.value
            return self.base_patience if self.queue.size > CROWD else max(self.base_patience, crowd_time)
        least = LONGEST_TEST if self.limit.basis is Basis.TESTING else PATIENCE
        return max(least, self.service_time * UNPROVEN_PATIENCE)

    @property
    def brief(self) -> float:
        """How long a waiter is kept while its tier is strict: time enough for a slot or two to free up."""
        if not self.service_time:
            return BRIEF
        if self.name == EVENT_LOOP:
            return self.service_time
        return min(self.service_time, max(BRIEF, 2 * self.service_time / self.limit.value))

    @property
    def prospects(self) -> int:
        """How many waiters can expect a slot within a brief wait."""
        if not self.service_time:
            return 1
        share = min(self.brief / self.service_time / 2, 1)
        if self.limit.basis in _BOTTLENECK and self.name != EVENT_LOOP:
            share = min(share, 1 / 4)  # the limit is past the knee, so the service has a line of its own
        return max(1, round(self.limit.value * share))

    @property
    def memory(self) -> float:
        """How long after an overload a new one counts as the same."""
        return max(PATIENCE, 10 * self.service_time)

    @property
    def backlog(self) -> float:
        """Seconds of work in hand."""
        return self.service_time * (self.in_flight + self.queue.size) / self.limit.value

    def shuts_out(self, request: Request, now: float) -> bool:
        """A quick test, for a full lane, that spares most of a flood the work of a whole decision."""
        if self.max_wait == 0:
            return self.limit.basis is not _RAMP and not self.limit.overdraft
        mood, tier = self.mood, request.criticality
        if tier >= mood.strict_below or now - mood.reviewed > BRIEF / 8 or self.limit.overdraft:
            return False
        if request.follow_up or request.luck is not None or self.lotteries:
            return False
        return self.queue.ahead_of(request) >= self._prospects and not self.owes(request, now)

    @property
    def deserted(self) -> bool:
        """Whether more waiters have hung up than chance explains."""
        return self.mood.hang_ups > CROWD + self.limit.value

    def owes(self, request: Request, now: float) -> bool:
        return self.queue.owes(request, self.limit.value, now)

    def draw(self, request: Request, chance: Callable[[], float], now: float) -> bool | None:
        """Whether the request wins its tier's lottery; None when there is none."""
        tier, luck = request.criticality, request.luck
        lottery = self.lotteries.get(tier)
        if lottery is not None and (lottery.jobless > WINDOW or now - lottery.last_arrival > self.memory):
            del self.lotteries[tier]
            lottery = None
        if request.follow_up or (lottery is None and luck is None):
            return None
        lottery = lottery or self.lotteries.setdefault(tier, Lottery())
        lottery.jobless = lottery.jobless + 1 if luck is None else 0
        return lottery.draw(
            chance() if luck is None else luck, self.in_flight + self.queue.favoured, self.limit.value, now
        )

    def free_slots(self, tier: int, now: float) -> int:
        if tier + 1 < self.mood.strict_below and 2 * self.in_flight >= self.limit.value:
            return 0  # better work than this is being refused
        free = self.limit.value - self.in_flight
        if self.limit.overdraft:
            free += min(self.limit.overdraft, sum(self.running[:tier]))
        if free > 0 and (
            tier < self.mood.strict_below or (self.queue.size and self.limit.basis in _BOTTLENECK)
        ):
            free -= self.headroom.slots(tier, self.limit.value, self.running, self.base_patience, now)
        return free

    @property
    def patient_use(self) -> float:
        """The slots wanted by the tiers that are not being refused, while others are."""
        return self.headroom.use_from(self.mood.strict_below) if self.mood.strict_below else 0.0

    def relax(self, now: float) -> None:
        """Credit the highest strict tier with the slots that it has left unused since the last call."""
        mood = self.mood
        elapsed, mood.reviewed = max(0.0, now - mood.reviewed), now
        self._prospects = self.prospects
        while mood.strict_below:
            tier = mood.strict_below - 1
            if self.queue.size and self.queue.best()[0].request.criticality >= tier:
                return
            unused = self.free_slots(tier, now) + sum(self.running[:tier])
            mood.repay(tier, max(0, unused) * elapsed / (self.service_time or self.base_patience))
            if mood.strict_below > tier:
                return

    def longest_wait(self, now: float) -> float:
        """Of the waiters that would be refused first."""
        return now - self.queue.worst()[0].since if self.queue.size else 0.0

    def under_pressure(self, now: float) -> bool:
        """Whether work is being refused, or is queueing for more than a moment."""
        if now - max(self.mood.last_loss) < self.memory:
            return True
        return bool(self.queue.size) and (self.in_flight > 0 or self.longest_wait(now) > BRIEF)

    def due(self, ticket: Ticket) -> float:
        """When this waiter's time is up."""
        if ticket.resumes is not None:
            return inf if ticket.firm and self.limit.basis is not _RAMP else ticket.since + self.base_patience
        request = ticket.request
        if request.deadline == inf:
            wait = self.patience
        else:
            wait = (request.deadline - ticket.since) * DEADLINE_SHARE[self.limit.basis]
            longest = max(LONGEST_WAIT, 1000 * self.service_time)
            wait = min(wait, longest if self.max_wait is None else self.max_wait)
        return ticket.since + (min(wait, self.brief) if ticket.brief else wait)

    def newest_first(self, tier: int, now: float) -> bool:
        mood = self.mood
        if tier < mood.strict_below or now < mood.rushed_until:
            return True
        return self.limit.basis in _BOTTLENECK and now - mood.last_loss[tier] < self.memory

    def next_up(self, now: float) -> Ticket:
        oldest, newest = self.queue.best()
        if (
            oldest.resumes is None
            and not oldest.favoured
            and self.newest_first(oldest.request.criticality, now)
        ):
            return newest
        return oldest

    def victim_for(self, newcomer: Ticket, now: float) -> Ticket | None:
        return self.queue.victim_for(
            newcomer, self.newest_first(self.queue.worst()[0].request.criticality, now)
        )
